import functools

from jax import Array, lax

from dsjax.ops.compressor import reference
from dsjax.ops.control_flow import count_active_rows, map_tiles
from dsjax.ops.rows import Recent

_CPU_TILE_ENTRIES, _TILE_ENTRIES = 128, 1 << 14


def _pool_active_groups(recent: Recent, group_ends: Array, bias: Array) -> Array:
    def pool_in_tiles(tile_entries: int) -> Array:
        tile_size, active_count = max(1, tile_entries // recent.sources.shape[1]), count_active_rows(group_ends >= 0)
        return map_tiles(lambda ends: reference.pool_groups(recent, ends, bias), [group_ends], tile_size, active_count)

    return lax.platform_dependent(
        cpu=lambda: pool_in_tiles(_CPU_TILE_ENTRIES), default=lambda: pool_in_tiles(_TILE_ENTRIES)
    )


compress_entries = functools.partial(reference.compress_entries, pool_groups=_pool_active_groups)
