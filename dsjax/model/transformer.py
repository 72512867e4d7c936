"""What the families share: the embedding, the stack of blocks, the head, and the way onto the mesh."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self, TypeVar

import jax
from flax import nnx
from jax import Array, lax

from dsjax.cache.batch import Addresses, Batch
from dsjax.cache.pools import Cache, Needs, Pools
from dsjax.config import Config
from dsjax.model.layers import Embedding, Linear, Notes, RMSNorm, Setup

Result = TypeVar("Result")
Choose = Callable[[Array, Array], Array]  # tokens, from logits and the positions that those follow


class Block(nnx.Module):
    ffn: nnx.Module

    def cache_needs(self) -> Needs:
        raise NotImplementedError

    def __call__(self, state: Any, pools: Pools, at: Addresses, notes: Notes) -> tuple[Any, Pools]:
        raise NotImplementedError


@jax.jit
def _run_block(block: Block, state: Any, pools: Pools, at: Addresses) -> tuple[Any, Pools, Notes]:
    """Jitted so that blocks of the same kind are traced once.

    Without the barrier a GPU puts off every layer's cache writes to the end, and holds their operands until then.
    """
    notes: Notes = {}
    state, pools = lax.optimization_barrier(block(state, pools, at, notes))
    return state, pools, notes


class Outputs(NamedTuple):
    hidden: Array  # [T, D]: the final states, which `Model.logits` takes
    layers: list[Notes]


class Drafter(nnx.Module):
    """Its stages' pools follow the main layers' in the cache."""

    stages: Any

    def observe(self, model: "Model", cache: Cache, batch: Batch, outputs: Outputs) -> tuple[Any, Cache]:
        """Takes in a step. `batch` has the token that follows each of the step's. Returns what it saw of each."""
        raise NotImplementedError

    def propose(
        self, model: "Model", cache: Cache, last: Batch, seen: Any, ends: Array, choose: Choose
    ) -> tuple[Any, Cache]:
        """Drafts after some rows of that batch, given what was `seen` of them. It caches nothing from `ends` on.

        Returns the drafts [drafts, rows] with their logits, and the cache.
        """
        raise NotImplementedError


class Model(nnx.Module):
    """A family says what its blocks are, and what state passes from one to the next."""

    def __init__(self, config: Config, setup: Setup, block: Callable[..., Block], kinds: Iterable[Any]) -> None:
        """Each layer is `block(config, setup, *kind)`."""
        make: Callable[..., Block] = functools.partial(block, config, setup)
        if not setup.layout.devices:  # the model is only measured, so one block stands for all of its kind
            make = functools.cache(make)
        self.embed = Embedding(setup, config.vocab, config.hidden)
        self.layers = nnx.List([make(*kind) for kind in itertools.islice(kinds, config.layers)])
        self.norm = RMSNorm(config.hidden, config.norm_eps)
        self.head = Linear(setup, (config.vocab, config.hidden), ("vocab",))
        self.drafter: Drafter | None = nnx.data(None)
        self.config, self.setup = config, setup

    def enter(self, embeddings: Array) -> Any:
        raise NotImplementedError

    def residual(self, state: Any) -> Array:
        raise NotImplementedError

    def leave(self, state: Any) -> Array:
        return self.residual(state)

    def cache_needs(self) -> list[Needs]:
        return [block.cache_needs() for block in (*self.layers, *(self.drafter.stages if self.drafter else ()))]

    def run(self, cache: Cache, batch: Batch) -> tuple[Outputs, Cache]:
        """One step on one rank: the tokens' final states and the layers' notes, and the cache with the tokens in it."""
        at, layers, notes = Addresses.of(batch, cache), list(cache.layers), []
        state = self.enter(self.embed(at.tokens))
        for index, block in enumerate(self.layers):
            state, layers[index], noted = _run_block(block, state, layers[index], at)
            notes.append(noted | {"residual": self.residual(state)})
        hidden = self.norm(self.leave(state)).astype(self.setup.dtype)
        return Outputs(hidden, notes), Cache(tuple(layers), cache.page_table, at.lengths(cache.lengths))

    def logits(self, hidden: Array) -> Array:
        """Float32 [rows, V]. Apart from the step, since most tokens of a prompt need none."""
        return self.setup.layout.gather(self.head(hidden), "vocab", axis=1)

    def replace_setup(self, **changes: Any) -> Self:
        """Returns a copy that shares the parameters, with these fields of its `Setup` changed."""
        model, setup = jax.tree.map(lambda x: x, self), dataclasses.replace(self.setup, **changes)
        for _, module in nnx.iter_modules(model):
            if isinstance(getattr(module, "setup", None), Setup):
                module.setup = setup  # type: ignore[attr-defined]
        return model

    def map_parameters(self, function: Callable[[Any, tuple[str | None, ...]], Any]) -> Self:
        """A copy with `function(value, logical dimensions)` in place of each parameter's value."""

        def replace(parameter: nnx.Param[Any]) -> nnx.Param[Any]:
            return jax.tree.map(lambda value: function(value, parameter.dimensions), parameter)

        return jax.tree.map(replace, self, is_leaf=lambda node: isinstance(node, nnx.Param))

    def on_ranks(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Runs `function(model, *arguments)` on every device, inside `jit`.

        The first axis of each argument and result is split over the ranks.
        """
        layout = self.setup.layout
        by_rank = layout.partition("requests")
        specs = self.map_parameters(lambda _, dimensions: layout.partition(*dimensions))
        with layout.active():
            in_specs = (specs, *(by_rank for _ in arguments))
            mapped = jax.shard_map(function, mesh=layout.mesh, in_specs=in_specs, out_specs=by_rank, check_vma=False)
            return mapped(self, *jax.reshard(arguments, layout.sharding("requests")))
