"""The cached rows that each token of a step may read."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from dsjax.ops.formats import Rows, contract


def _take(rows: Rows, index: Array, valid: Array) -> Rows:
    """Rows that are not valid read as zero: a free page may hold NaN, which a weight of zero would not cancel."""
    return rows.map(lambda part: jnp.where(valid[..., None], part.at[index].get(mode="clip"), 0))


class Recent(NamedTuple):
    """Each token's last few positions, oldest first. Some are in a ring, and some are new in this step."""

    ring: Rows  # [rows, D], all slots' rings end to end
    fresh: Rows  # [T, D]
    sources: Array  # [T, N] into ring and then fresh; -1 before the request's start

    def gather(self, dtype: DTypeLike) -> tuple[Array, Array]:
        """The rows [T, N, D], and which of them exist."""
        index, size = self.sources, len(self.ring.plain)
        old, new = (
            _take(self.ring, index, (index >= 0) & (index < size)),
            _take(self.fresh, index - size, index >= size),
        )
        return old.map(jnp.add, new).widen(dtype), index >= 0


class History(NamedTuple):
    """The rows in a request's pages that each token sees: the first `seen`, or the first `seen` of its `picks`."""

    pool: Rows  # [pages, rows, D]
    page_table: Array  # [S, pages of a request]
    slots: Array  # [T]
    seen: Array  # [T]
    picks: Array | None = None  # [T, K] row numbers within the request
    mask: Array | None = None  # [T, K] in place of picks: the only rows that count, among the first `seen`

    @property
    def capacity(self) -> int:
        """The most rows that one token can see."""
        return self.page_table.shape[1] * self.pool.plain.shape[1] if self.picks is None else self.picks.shape[1]

    def narrowed(self, picks: Array) -> "History":
        return self._replace(seen=jnp.minimum(self.seen, picks.shape[1]), picks=picks)

    def masked(self) -> "History":
        """The same rows for each token, as a run from the request's start with gaps in it."""
        if self.picks is None:
            return self
        mask = jnp.where(jnp.arange(self.capacity) < self.seen[:, None], self.picks, -1)
        return self._replace(seen=mask.max(axis=1) + 1, picks=None, mask=mask)

    @property
    def is_one_request(self) -> Array:
        return jnp.all((self.slots == self.slots[0]) | (self.seen == 0))

    def gather(self, start: Array | int, count: int, dtype: DTypeLike, shared: bool = False) -> tuple[Array, Array]:
        """A run of each token's rows [T, count, D], and which of them it sees [T, count].

        If the tokens are one request's, their rows can be `shared`, as [count, D].
        """
        rows = start + jnp.arange(count)
        valid = rows < self.seen[:, None]
        if self.mask is not None:
            places = jnp.arange(len(valid))[:, None], self.mask - start
            valid = jnp.zeros_like(valid).at[places].set(True, mode="drop", wrap_negative_indices=False)
        if self.picks is not None:
            padded = jnp.pad(self.picks, ((0, 0), (0, -self.capacity % count)))
            rows = lax.dynamic_slice_in_dim(padded, start, count, axis=1)
        per_page, slots = self.pool.plain.shape[1], self.slots[0] if shared else self.slots[:, None]
        index = self.page_table.at[slots, rows // per_page].get(mode="clip") * per_page + rows % per_page
        return _take(self.pool.flat(), index, valid.any(axis=0) if shared else valid).widen(dtype), valid

    @property
    def by_token(self) -> tuple[Any, ...]:
        return self[2:]

    def for_tile(self, by_token: tuple[Any, ...], compute: Callable[["History", bool], Array], reach: int = 0) -> Array:
        """`compute(history, shared)` for a tile of `by_token`. It asks only in a step that must hold a prompt.

        Picks are shared as a mask, if they are all among the first `reach` rows.
        """
        tile = History(*self[:2], *by_token)
        if len(self.slots) <= len(self.page_table):
            return compute(tile, False)
        run = tile.masked()
        shared = tile.is_one_request & (tile.picks is None or run.seen.max() <= reach)
        return lax.cond(shared, lambda: compute(run, True), lambda: compute(tile, False))


def products(queries: Array, rows: Array) -> Array:
    """Of `queries` [T, H, D] with each token's rows or with shared ones, as [T, H, N]."""
    return contract("thd,tnd->thn" if rows.ndim == 3 else "thd,nd->thn", queries, rows)
