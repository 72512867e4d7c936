"""The step function, and `prefill` and `decode` around it, for loops that users write themselves."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from dsjax.cache.batch import Batch
from dsjax.cache.pools import Cache, empty_cache
from dsjax.cache.size import CacheSize, pages_for
from dsjax.errors import InputError, require_count
from dsjax.model.transformer import Model


def step(model: Model, cache: Cache, batch: Batch) -> tuple[Array, Cache]:
    """Runs packed tokens on one rank. Returns their final states, which `model.logits` takes, and the new cache."""
    outputs, cache = model.run(cache, batch)
    return outputs.hidden, cache


def make_cache(model: Model, batch: int, max_context: int) -> Cache:
    """An empty cache for `batch` requests of `max_context` tokens each, rounded up to whole pages."""
    require_model(model)
    require_count("batch", batch)
    require_count("max_context", max_context, most=model.config.max_positions)
    return _make_cache(model, -(-batch // model.setup.layout.spec.ranks), max_context)


@functools.partial(jax.jit, static_argnames=("slots", "max_context"))
def _make_cache(model: Model, slots: int, max_context: int) -> Cache:
    return model.on_ranks(functools.partial(rank_cache, slots=slots, max_context=max_context))


def prefill(model: Model, cache: Cache, tokens: ArrayLike, lengths: ArrayLike | None = None) -> tuple[Array, Cache]:
    """Appends right-padded `tokens` [batch, length] to the cache's requests, in chunks. The cache is donated.

    Returns each request's next logits [batch, V]. They are NaN for a request that is left as it was, because
    it has no new token, an id outside the vocabulary, or no room.
    """
    require_model(model)
    return _prefill(model, cache, *as_prompts(tokens, lengths))


@functools.partial(jax.jit, donate_argnames="cache")
def _prefill(model: Model, cache: Cache, tokens: Array, lengths: Array) -> tuple[Array, Cache]:
    if len(tokens) > len(cache.lengths):
        raise InputError(f"the batch has {len(tokens)} requests, but the cache was made for {len(cache.lengths)}")
    if [set(pools) for pools in cache.layers] != [set(needs) for needs in model.cache_needs()]:
        raise InputError("the cache was made for another model")
    logits, cache = model.on_ranks(rank_prefill, cache, *pad_rows(model, (tokens, lengths), len(cache.lengths)))
    return first_rows(model, logits, len(tokens)), cache


def decode(model: Model, cache: Cache, tokens: ArrayLike) -> tuple[Array, Cache]:
    """Appends one token [batch] to each request: `prefill` with a length of one. A negative token skips its request."""
    require_model(model)
    if (tokens := _integers("tokens", tokens)).ndim != 1:
        raise InputError(f"tokens must have the shape [batch], not {list(tokens.shape)}")
    return _decode(model, cache, tokens)


@functools.partial(jax.jit, donate_argnames="cache")
def _decode(model: Model, cache: Cache, tokens: Array) -> tuple[Array, Cache]:
    return prefill(model, cache, tokens[:, None])


def require_model(model: object) -> None:
    if not isinstance(model, Model):
        raise InputError(f"the first argument must be a model, such as llm.model, not {type(model).__name__}")


def as_prompts(tokens: ArrayLike, lengths: ArrayLike | None) -> tuple[Array, Array]:
    tokens = _integers("tokens", tokens)
    if tokens.ndim != 2 or not tokens.size:
        raise InputError(f"tokens must have the shape [batch, length], not {list(tokens.shape)}")
    lengths = _integers("lengths", np.full(len(tokens), tokens.shape[1]) if lengths is None else lengths)
    if lengths.shape != (len(tokens),):
        raise InputError(f"lengths must have the shape [{len(tokens)}], not {list(lengths.shape)}")
    return tokens, lengths


def _integers(name: str, value: Any) -> Array:
    """As int32. Numbers that are too large stay out of range, where they would otherwise wrap into it."""
    try:
        array = jnp.asarray(value) if any(isinstance(x, Array) for x in jax.tree.leaves(value)) else np.asarray(value)
    except (TypeError, ValueError):
        raise InputError(f"{name} must be integers in rows of one length") from None
    if not np.issubdtype(array.dtype, np.integer):
        raise InputError(f"{name} must be integers, not {array.dtype}")
    return jnp.asarray(
        array.clip(max(-1, np.iinfo(array.dtype).min), 2**31 - 1) if array.itemsize > 4 else array, jnp.int32
    )


def pad_rows(model: Model, arrays: Any, rows: int) -> Any:
    """Adds rows of zeros, so that the ranks get equal shares."""
    layout = model.setup.layout
    with layout.active():
        whole = jax.reshard(arrays, layout.sharding())
        return jax.tree.map(lambda x: jnp.pad(x, [(0, rows - len(x))] + [(0, 0)] * (x.ndim - 1)), whole)


def first_rows(model: Model, arrays: Any, rows: int) -> Any:
    """Undoes `pad_rows`, leaving a whole copy on every device."""
    layout = model.setup.layout
    with layout.active():
        return jax.tree.map(lambda x: x[:rows], jax.reshard(arrays, layout.sharding()))


# The rest runs on one rank, where row i of an array belongs to slot i.


def rank_cache(model: Model, slots: int, max_context: int, dtype: DTypeLike | None = None) -> Cache:
    size = CacheSize(slots, slots * pages_for(max_context), max_context)
    return empty_cache(model.cache_needs(), size, dtype or model.setup.cache_dtype)


def is_valid(model: Model, cache: Cache, tokens: Array, lengths: Array) -> Array:
    known = (tokens >= 0) & (tokens < model.config.vocab) | (jnp.arange(tokens.shape[1]) >= lengths[:, None])
    return (
        known.all(axis=1) & (lengths > 0) & (lengths <= tokens.shape[1]) & (cache.lengths + lengths <= cache.capacity)
    )


def rank_prefill(
    model: Model, cache: Cache, tokens: Array, lengths: Array, drafts: bool = False
) -> tuple[Array, Cache]:
    """Packs the requests' tokens end to end, and steps through them a chunk at a time.

    For `drafts` the drafter observes them, and each row of `tokens` must go on for one more than its length.
    """
    (rows, width), valid = tokens.shape, is_valid(model, cache, tokens, lengths)
    lengths, before = jnp.where(valid, lengths, 0), cache.lengths
    ends, chunk = jnp.cumsum(lengths), rows if width == 1 else min(model.setup.prefill_chunk, tokens.size)

    def run_chunk(number: Array | int, carry: tuple[Array, Cache]) -> tuple[Array, Cache]:
        index = number * chunk + jnp.arange(chunk, dtype=jnp.int32)
        slots = jnp.minimum((index[:, None] >= ends).sum(axis=1, dtype=jnp.int32), rows - 1)
        offsets = index - (ends - lengths)[slots]
        batch = Batch(tokens[slots, offsets], before[slots] + offsets, jnp.where(index < ends[-1], slots, -1))
        outputs, cache = model.run(carry[1], batch)
        if drafts and model.drafter:
            _, cache = model.drafter.observe(model, cache, batch._replace(tokens=tokens[slots, offsets + 1]), outputs)
        last = ends - 1 - number * chunk  # where in this chunk each request ends, if it does
        return jnp.where((valid & (last >= 0) & (last < chunk))[:, None], outputs.hidden[last], carry[0]), cache

    start = jnp.zeros((rows, model.config.hidden), model.setup.dtype), cache
    if chunk == tokens.size:
        hidden, cache = run_chunk(0, start)
    else:
        hidden, cache = lax.fori_loop(0, model.setup.layout.most(-(-ends[-1] // chunk)), run_chunk, start)
    return jnp.where(valid[:, None], model.logits(hidden), jnp.nan), cache
