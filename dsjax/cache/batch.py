"""The packed tokens of one step, and where each of them reads and writes the cache."""

from dataclasses import dataclass, field
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from dsjax.cache.pools import Cache, Pools
from dsjax.cache.size import PAGE_TOKENS
from dsjax.ops.cache_write import EntryWrite, write_entries
from dsjax.ops.dispatch import Backend
from dsjax.ops.formats import Rows
from dsjax.ops.rows import History, Recent


class Batch(NamedTuple):
    """Tokens of any number of requests, end to end. Those of one request are adjacent and in order."""

    tokens: Array  # [T]
    positions: Array  # [T] within the request
    slots: Array  # [T] the request's slot, or -1 for padding


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Addresses:
    """A batch as the layers see it."""

    tokens: Array  # [T], -1 for padding
    positions: Array  # [T]
    slots: Array  # [T]
    start: Array  # [T] the position of the request's first token in this step
    end: Array  # [T] the request's length after this step
    page_table: Array

    @classmethod
    def of(cls, batch: Batch, cache: Cache, **subclass_fields: int) -> Self:
        live, count = batch.slots >= 0, len(cache.lengths)
        owner, slots = jnp.where(live, batch.slots, count), jnp.maximum(batch.slots, 0)
        start = jnp.full(count, cache.capacity).at[owner].min(batch.positions, mode="drop")
        end = jnp.zeros(count, jnp.int32).at[owner].max(batch.positions + 1, mode="drop")
        tokens, positions = jnp.where(live, batch.tokens, -1), jnp.where(live, batch.positions, 0)
        return cls(tokens, positions, slots, start[slots], end[slots], cache.page_table, **subclass_fields)

    @property
    def live(self) -> Array:
        return self.tokens >= 0

    def lengths(self, before: Array) -> Array:
        return before.at[jnp.where(self.live, self.slots, len(before))].set(self.end, mode="drop")

    def history(self, pool: Rows) -> History:
        """Each token sees the rows that are complete at its position."""
        count = jnp.where(self.live, (self.positions + 1) // _ratio(pool), 0)
        return History(pool, self.page_table, self.slots, count)

    def group_ends(self, ratio: int) -> Array:
        """The tokens that complete a group of `ratio`, then -1."""
        most = min(len(self.tokens), len(self.tokens) // ratio + len(self.page_table))
        return jnp.nonzero(self.live & (self.positions % ratio == ratio - 1), size=most, fill_value=-1)[0]

    def get_page_indices(self, pool: Rows, tokens: Array | None = None) -> Array:
        """Returns the index in `pool` of the entry that each of `tokens` (by default, all) completes, or -1."""
        tokens = jnp.where(self.live, jnp.arange(len(self.tokens)), -1) if tokens is None else tokens
        page, offset = jnp.divmod(self.positions[tokens], PAGE_TOKENS)
        indices = self.page_table[self.slots[tokens], page] * pool.plain.shape[1] + offset // _ratio(pool)
        return jnp.where(tokens >= 0, indices, -1)

    def recent(self, ring: Rows, rows: Rows, span: int) -> Recent:
        """Each token's last `span` rows, from the ring as it was before this step and from the step's own `rows`."""
        slots, size, _ = ring.plain.shape
        back = jnp.arange(span - 1, -1, -1, dtype=jnp.int32)
        wanted = self.positions[:, None] - back
        old = self.slots[:, None] * size + wanted % size
        new = slots * size + jnp.arange(len(self.tokens), dtype=jnp.int32)[:, None] - back
        index = jnp.where(wanted >= self.start[:, None], new, old)
        return Recent(ring.flat(), rows, jnp.where(self.live[:, None] & (wanted >= 0), index, -1))

    def get_ring_indices(self, ring: Rows) -> Array:
        """Returns each token's index in `ring`, or -1 for padding and for a token that a later one would overwrite."""
        size = ring.plain.shape[1]
        return jnp.where(self.live & (self.positions >= self.end - size), self.slots * size + self.positions % size, -1)

    def write_rings(self, pools: Pools, entries: Pools, *, after: Array, backend: Backend) -> Pools:
        """Stores the step's `entries` in the rings of the same names, once `after` is computed from the old ones."""
        writes = (EntryWrite(pools[name], self.get_ring_indices(pools[name]), new) for name, new in entries.items())
        return pools | dict(zip(entries, write_entries(*writes, after=after, backend=backend), strict=True))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class BlockAddresses(Addresses):
    """Blocks of tokens that follow their requests. Each sees the window before its block, and all of its block."""

    block: int = field(metadata={"static": True})  # tokens

    @classmethod
    def after(cls, last: Batch, cache: Cache, size: int, filler: int) -> Self:
        """A block starts with `last.tokens`, which follow `last.positions`."""
        tokens = jnp.where(jnp.arange(size) == 0, last.tokens[:, None], filler)
        positions = last.positions[:, None] + 1 + jnp.arange(size, dtype=jnp.int32)
        return cls.of(Batch(tokens.ravel(), positions.ravel(), last.slots.repeat(size)), cache, block=size)

    def recent(self, ring: Rows, rows: Rows, span: int) -> Recent:
        slots, size, _ = ring.plain.shape
        wanted, block = self.start[:, None] + jnp.arange(-span, 0, dtype=jnp.int32), self.block
        old = jnp.where(wanted >= 0, self.slots[:, None] * size + wanted % size, -1)
        new = slots * size + jnp.arange(len(self.tokens), dtype=jnp.int32)[:, None] // block * block + jnp.arange(block)
        return Recent(ring.flat(), rows, jnp.where(self.live[:, None], jnp.hstack([old, new]), -1))

    def write_rings(self, pools: Pools, entries: Pools, *, after: Array, backend: Backend) -> Pools:
        return pools


def _ratio(pool: Rows) -> int:
    return PAGE_TOKENS // pool.plain.shape[1]
