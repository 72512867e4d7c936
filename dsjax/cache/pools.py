"""The cache's arrays. History lives in pages, and recent state in one ring for each request slot."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from dsjax.cache.size import PAGE_TOKENS, REWIND, CacheSize, pages_for
from dsjax.ops.formats import CACHE_GROUP, Rows, storage_dtype

Pools = dict[str, Rows]


@dataclass(frozen=True)
class Pages:
    """A layer keeps one row for every `ratio` tokens."""

    width: int
    ratio: int = 1
    rotary: int = 0  # trailing numbers that an FP8 cache keeps in bf16


@dataclass(frozen=True)
class Ring:
    """A layer reads the rows of a request's last `span` tokens."""

    width: int
    span: int
    rotary: int = 0
    dtype: DTypeLike | None = None  # the cache's own, unless the layer needs another


Needs = Mapping[str, Pages | Ring]


class Cache(NamedTuple):
    """Every array's first axis is split over the ranks, and page numbers are a rank's own."""

    layers: tuple[Pools, ...]
    page_table: Array  # [S, pages of a request]
    lengths: Array  # [S] tokens that each slot holds

    @property
    def capacity(self) -> int:
        """The most tokens that one slot can hold."""
        return self.page_table.shape[1] * PAGE_TOKENS


def cache_shapes(layers: Sequence[Needs], size: CacheSize, dtype: DTypeLike) -> Cache:
    """One rank's cache, as shapes."""

    def like(*shape: int, dtype: DTypeLike = jnp.int32) -> Any:
        return jax.ShapeDtypeStruct(shape, storage_dtype(dtype))

    def pool(need: Pages | Ring) -> Rows:
        if isinstance(need, Pages):
            rows, kind = (size.pages, PAGE_TOKENS // need.ratio), dtype
        else:
            rows, kind = (size.slots + size.snapshots, need.span + REWIND), need.dtype or dtype
        if kind != jnp.float8_e4m3fn:
            return Rows(like(*rows, need.width, dtype=kind))
        codes = need.width - need.rotary
        groups = -(-codes // CACHE_GROUP)
        return Rows(
            like(*rows, need.rotary, dtype=jnp.bfloat16),
            like(*rows, codes, dtype="i1"),
            like(*rows, groups, dtype="u1"),
        )

    pools = tuple({name: pool(need) for name, need in needs.items()} for needs in layers)
    return Cache(pools, like(size.slots, pages_for(size.max_context)), like(size.slots))


def empty_cache(layers: Sequence[Needs], size: CacheSize, dtype: DTypeLike) -> Cache:
    """One rank's cache. Its page table gives each slot a run of pages, as far as the pages go."""
    cache = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), cache_shapes(layers, size, dtype))
    table = jnp.minimum(jnp.arange(cache.page_table.size, dtype=jnp.int32), size.pages - 1)
    return cache._replace(page_table=table.reshape(cache.page_table.shape))


def copy_state(layers: Sequence[Needs], cache: Cache, ring: Array, page: Array) -> Cache:
    """Copies one slot's rings and one page, in every layer. Each is a pair (from, to), or (0, 0) for no copy."""

    def copy(rows: Rows, pair: Array) -> Rows:
        return rows.map(lambda part: part.at[pair[1]].set(part[pair[0]]))

    pools = tuple(
        {name: copy(rows, page if isinstance(needs[name], Pages) else ring) for name, rows in pools.items()}
        for needs, pools in zip(layers, cache.layers, strict=True)
    )
    return cache._replace(layers=pools)
