"""Loops and conditionals that skip padding, and avoid host synchronization on a GPU."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


def count_active_rows(mask: Array) -> Array:
    """Returns one more than the index of the last true element of `mask`, or 0."""
    return jnp.max(jnp.where(mask, jnp.arange(1, len(mask) + 1), 0))


def map_tiles(compute: Callable[..., Array], arrays: Sequence[Any], tile_size: int, active_count: Array) -> Array:
    """Applies `compute` to `tile_size` rows of `arrays` at a time. Rows from `active_count` on may be left as zeros."""
    row_count = len(jax.tree.leaves(arrays)[0])

    @jax.jit  # so that it is traced once
    def compute_tile(start: Array) -> Array:
        return compute(*jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, min(tile_size, row_count)), arrays))

    def write_tile(index: Array, output: Array) -> Array:
        start = jnp.minimum(index * tile_size, row_count - tile_size)
        return lax.dynamic_update_slice_in_dim(output, compute_tile(start), start, 0)

    tile_type = jax.eval_shape(compute_tile, jnp.int32(0))
    zeros = jnp.zeros((row_count, *tile_type.shape[1:]), tile_type.dtype)
    if row_count > tile_size:
        return lax.fori_loop(0, -(-active_count // tile_size), write_tile, zeros)
    return run_if_needed(active_count > 0, lambda: compute_tile(jnp.int32(0)), lambda: zeros)


def run_if_needed(is_needed: Array, compute: Callable[[], Array], skip: Callable[[], Array]) -> Array:
    """Calls `skip` in place of `compute` on a CPU, unless `is_needed`. On an accelerator the branch would cost more."""
    compute = jax.jit(compute)  # so that it is traced once
    return lax.platform_dependent(cpu=lambda: lax.cond(is_needed, compute, skip), default=compute)


def scan_without_sync(body: Callable[[Any, Any], tuple[Any, Any]], initial: Any, inputs: Any) -> tuple[Any, Any]:
    """A short `lax.scan` that is unrolled for a GPU, where a loop cannot be part of a CUDA graph."""
    scan = functools.partial(lax.scan, jax.jit(body), initial, inputs)
    return lax.platform_dependent(cuda=functools.partial(scan, unroll=True), default=scan)
