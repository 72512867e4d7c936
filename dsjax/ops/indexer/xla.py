import functools

import jax.numpy as jnp
from jax import Array, lax

from dsjax.ops.control_flow import count_active_rows, map_tiles
from dsjax.ops.formats import from_bits, to_bits
from dsjax.ops.indexer.reference import compute_scores, find_top_k, make_dense_indices
from dsjax.ops.rows import History

_QUERIES, _KEYS, _PAIRS = 64, 1 << 15, 1 << 16  # the most in a tile


def select_top_k_indices(queries: Array, weights: Array, keys: History, *, top_k: int) -> Array:
    """Merges tiles of keys into the best so far. `top_k` is stable, so the earliest of equals stays ahead."""
    step = max(top_k, min(_KEYS, _PAIRS // min(len(queries), _QUERIES), keys.capacity))

    def choose(queries: Array, weights: Array, keys: History, shared: bool) -> Array:
        def scored(index: Array | int) -> Array:
            return compute_scores(queries, weights, *keys.gather(index * step, step, queries.dtype, shared))

        def merge(index: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
            scores, kept = find_top_k(jnp.concatenate([best[0], scored(index)], axis=1), top_k)
            earlier = jnp.take_along_axis(best[1], kept, axis=1, mode="clip")
            return scores, jnp.where(kept < top_k, earlier, kept - top_k + index * step)

        exceeds_top_k, shape = keys.seen.max() > top_k, (len(queries), top_k)
        nothing = jnp.full(shape, -jnp.inf, jnp.float32), jnp.full(shape, -1, jnp.int32)
        if step >= keys.capacity:
            return lax.cond(exceeds_top_k, lambda: find_top_k(scored(0), top_k)[1], lambda: nothing[1])
        return lax.fori_loop(0, jnp.where(exceeds_top_k, -(-keys.seen.max() // step), 0), merge, nothing)[1]

    def choose_tile(bits: Array, weights: Array, by_token: tuple[Array, ...]) -> Array:
        return keys.for_tile(by_token, functools.partial(choose, from_bits(bits), weights))

    exceeds_top_k = keys.seen > top_k
    picks = map_tiles(
        choose_tile, (to_bits(queries), weights, keys.by_token), _QUERIES, count_active_rows(exceeds_top_k)
    )
    return jnp.where(exceeds_top_k[:, None], picks, make_dense_indices(keys.seen, top_k))
