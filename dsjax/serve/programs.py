"""The engine's programs, as they run on one rank."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from dsjax.cache.batch import Batch
from dsjax.cache.pools import Cache, copy_state, empty_cache
from dsjax.cache.size import CacheSize
from dsjax.model.transformer import Model, Outputs
from dsjax.serve import verify
from dsjax.serve.sampling import NO_TOKEN, Adjustments, Samples, Settings, describe, draw, sample

# In a batch this stands for the token that the slot sampled last, which the host has not seen yet. NEWEST - j stands
# for the slot's j-th draft. The device knows their positions too.
NEWEST = -1


class Row(NamedTuple):
    """A token of a step, or with arrays for fields, all of them. The defaults make padding."""

    token: Any = 0
    position: Any = 0
    slot: Any = -1
    sampled: Any = False  # whether a token is sampled after it
    following: Any = 0  # if not, the next one


class State(NamedTuple):
    """What stays on the device between steps."""

    cache: Cache
    pending: Array  # [S, 1 + drafts]: the newest token and the drafts after it, or NO_TOKEN
    adjustments: Adjustments  # [S, V]


def initial_state(model: Model, size: CacheSize) -> State:
    pending = jnp.full((size.slots, 1 + model.setup.speculate), NO_TOKEN, "i4")
    cache = empty_cache(model.cache_needs(), size, model.setup.cache_dtype)
    return State(cache, pending, jax.tree.map(jnp.zeros_like, Adjustments.shapes(size.slots, model.config.vocab)))


def _take(arrays: Any, index: Array, fill: int = 0) -> Any:
    """An index of -1 gives zeros, which ask for nothing."""
    return jax.tree.map(lambda x: x.at[index].get(mode="fill", fill_value=fill, wrap_negative_indices=False), arrays)


def _put(array: Array, index: Array, values: Any) -> Array:
    """An index of -1 changes nothing."""
    return array.at[index].set(values, mode="drop", wrap_negative_indices=False)


def run_step(model: Model, state: State, rows: Array, settings: Settings) -> tuple[State, Samples, Array]:
    """`rows` has a `Row` for each token, and `settings` is by slot.

    Returns the samples in the order of the rows that ask for one, and every token's final state.
    """
    tokens, positions, slots, sampled, following = rows.T
    waiting, depths = tokens <= NEWEST, jnp.maximum(NEWEST - tokens, 0)
    tokens = jnp.where(waiting, state.pending[slots, depths], tokens)
    positions = jnp.where(waiting, state.cache.lengths[slots] + depths, positions)
    batch = Batch(tokens, positions, jnp.where(tokens == NO_TOKEN, -1, slots))
    outputs, cache = model.run(state.cache, batch)

    [chosen] = jnp.nonzero(sampled, size=min(len(rows), state.pending.size), fill_value=-1)
    owners = _take(batch.slots, chosen, -1)
    runs = verify.Runs(owners, tokens[chosen], depths[chosen], model.setup.speculate)
    logits = model.logits(_take(outputs.hidden, chosen))
    samples = sample(
        logits,
        positions[chosen],
        _take(settings, owners),
        lambda: runs.counting(_take(state.adjustments, owners)),
        model.setup.backend,
    )
    if not model.drafter:
        pending = _put(state.pending, owners, samples.tokens[:, None])
        return State(cache, pending, state.adjustments.record(owners, samples.tokens)), samples, outputs.hidden

    verdicts, last = runs.judge(samples.tokens)
    [newest] = jnp.nonzero(last, size=min(len(rows), len(state.pending)), fill_value=-1)
    state = State(cache, _put(state.pending, batch.slots, NO_TOKEN), state.adjustments.record(owners, verdicts))
    observed = batch._replace(tokens=_put(following, chosen, samples.tokens))
    state = _draft(model, state, observed, outputs, _take(chosen, newest, -1), settings)
    return state, samples._replace(tokens=verdicts), outputs.hidden


def _draft(model: Model, state: State, batch: Batch, outputs: Outputs, newest: Array, settings: Settings) -> State:
    """`batch` has the token that follows each of the step's. The rows `newest` are followed by their slots' newest."""
    assert model.drafter
    seen, cache = model.drafter.observe(model, state.cache, batch, outputs)
    last = Batch(batch.tokens[newest], batch.positions[newest], _take(batch.slots, newest, -1))
    own = _take(settings, last.slots)

    def choose(logits: Array, positions: Array) -> Array:
        return draw(logits, positions, own, lambda: _take(state.adjustments, last.slots), model.setup.backend)

    (drafts, _), cache = model.drafter.propose(model, cache, last, _take(seen, newest), own.limit, choose)
    pending = jnp.vstack([last.tokens, drafts]).T
    pending = jnp.where(jnp.cumsum(pending == NO_TOKEN, axis=1) > 0, NO_TOKEN, pending)
    # Rejecting a draft only moves a length: whatever it wrote is written over before it is read.
    cache = cache._replace(lengths=_put(cache.lengths, last.slots, last.positions + 1))
    return State(cache, _put(state.pending, last.slots, pending), state.adjustments)


def run_copy(model: Model, state: State, pairs: Array) -> State:
    return state._replace(cache=copy_state(model.cache_needs(), state.cache, *pairs))


def run_adjust(model: Model, state: State, slot: Array, row: Adjustments) -> State:
    """Replaces one slot's counts and biases, or with a slot of -1, none."""
    old = state.adjustments
    return state._replace(
        adjustments=old._replace(seen=_put(old.seen, slot, row.seen), bias=_put(old.bias, slot, row.bias))
    )


def run_logits(model: Model, hidden: Array) -> Array:
    return model.logits(hidden)


def run_scores(model: Model, hidden: Array, targets: Array) -> Samples:
    """`targets` [T, 2] has the token to score after each, and whether the likeliest ones are wanted too."""
    return describe(model.logits(hidden), targets[:, 0], targets[:, 1].any())
