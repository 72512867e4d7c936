"""Looking inside a model: a step that returns its intermediates, and that can be differentiated."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from dsjax.cache.batch import Batch
from dsjax.errors import InputError
from dsjax.model.build import named_parameters
from dsjax.model.layers import Matrix
from dsjax.model.transformer import Model
from dsjax.ops.formats import Weight
from dsjax.serve.steps import as_prompts, first_rows, is_valid, pad_rows, rank_cache, require_model

NAMES = ("logits", "residual", "selected", "experts", "expert_weights")


def capture(
    model: Model, tokens: ArrayLike, lengths: ArrayLike | None = None, names: str | Sequence[str] = NAMES
) -> dict[str, Any]:
    """Runs right-padded `tokens` [batch, length] in one step, and returns what `names` asks for.

    "logits" is [batch, length, V]. Each of the others maps the layers that have it to an array [batch, length, ...]:
    the "residual" after the layer, the rows that its indexer "selected", and its "experts" and "expert_weights".
    Padding is -1 in integers and 0 in floats. A row with an id outside the vocabulary has NaN for those zeros.
    """
    require_model(model)
    names = tuple(names) if isinstance(names, list | tuple) else (names,)  # type: ignore[assignment]
    if unknown := [name for name in names if name not in NAMES]:
        raise InputError(f"cannot capture {unknown[0]!r}; the names are {', '.join(NAMES)}")
    tokens, lengths = as_prompts(tokens, lengths)
    if tokens.shape[1] > model.config.max_positions:
        raise InputError(
            f"the prompts have {tokens.shape[1]} tokens; the model's limit is {model.config.max_positions}"
        )
    return _capture(model, tokens, lengths, names)


@functools.partial(jax.jit, static_argnames="names")
def _capture(model: Model, tokens: Array, lengths: Array, names: tuple[str, ...]) -> dict[str, Any]:
    def run(cache_dtype: DTypeLike, model: Model, *prompts: Array) -> dict[str, Any]:
        padded = pad_rows(model, prompts, len(tokens) + -len(tokens) % model.setup.layout.spec.ranks)
        on_rank = functools.partial(_rank_capture, names=names, cache_dtype=cache_dtype)
        return first_rows(model, model.on_ranks(on_rank, *padded), len(tokens))

    rounded = jax.custom_jvp(functools.partial(run, model.setup.cache_dtype))
    rounded.defjvp(functools.partial(_jvp, functools.partial(run, jnp.float32)), symbolic_zeros=True)
    return rounded(model, tokens, lengths)


def _jvp(function: Any, primals: Any, tangents: Any) -> Any:
    """Through a float32 cache, and only in the parameters that change, since others may be too large to widen."""
    (leaves, tree), changes = jax.tree.flatten(primals), jax.tree.leaves(tangents)
    moving = {i: t for i, t in enumerate(changes) if not isinstance(t, jax.custom_derivatives.SymbolicZero)}

    def of_moving(values: dict[int, Array]) -> Any:
        return function(*jax.tree.unflatten(tree, [values.get(i, leaf) for i, leaf in enumerate(leaves)]))

    return jax.jvp(of_moving, ({i: leaves[i] for i in moving},), (moving,))


def _rank_capture(
    model: Model, tokens: Array, lengths: Array, *, names: tuple[str, ...], cache_dtype: DTypeLike
) -> dict[str, Any]:
    cache = rank_cache(model, len(tokens), tokens.shape[1], cache_dtype)
    slots, positions = jnp.indices(tokens.shape, jnp.int32)
    valid = is_valid(model, cache, tokens, lengths)
    live = valid[:, None] & (positions < lengths[:, None])
    outputs, _ = model.run(cache, Batch(tokens.ravel(), positions.ravel(), jnp.where(live, slots, -1).ravel()))

    def by_row(x: Array) -> Array:
        floats = jnp.issubdtype(x.dtype, jnp.floating)
        filler = jnp.where(valid | (lengths == 0), 0, jnp.nan).reshape(-1, *[1] * x.ndim) if floats else -1
        return jnp.where(live.reshape(*live.shape, *[1] * (x.ndim - 1)), x.reshape(*live.shape, *x.shape[1:]), filler)

    found = {name: {n: notes[name] for n, notes in enumerate(outputs.layers) if name in notes} for name in names}
    return jax.tree.map(by_row, found | ({"logits": model.logits(outputs.hidden)} if "logits" in names else {}))


def widen(model: Model) -> Model:
    """A copy whose matrices are float32, so that they have gradients too. FP4 grows eightfold.

    It shares no buffer with `model`, so it can be donated.
    """
    require_model(model)
    layout, copy = model.setup.layout, jax.tree.map(lambda x: x, model)
    for _, owner, parameter in named_parameters(copy):
        if isinstance(owner, Matrix) and parameter is owner.weight:
            parameter.set_value(_widen(owner.packed, layout.mesh, layout.partition(*owner.dimensions)))
            owner.scale = nnx.data(None)
        else:
            parameter.set_value(jnp.copy(parameter.get_value()))
    return copy


@functools.partial(jax.jit, static_argnums=(1, 2))
def _widen(weight: Weight, mesh: Any, spec: Any) -> Array:
    return jax.shard_map(lambda shard: shard.widen(jnp.float32), mesh=mesh, in_specs=(spec,), out_specs=spec)(weight)
