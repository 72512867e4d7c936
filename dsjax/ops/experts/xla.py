from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from dsjax.ops.experts.assignments import count_below, sort_by_expert
from dsjax.ops.experts.reference import Experts
from dsjax.ops.formats import from_bits, to_bits
from dsjax.ops.linear.reference import apply_swiglu, multiply

_TILE_SIZE = 128


class Tiles(NamedTuple):
    """The assignments, in tiles of one expert each. There are as many as the worst routing needs, active ones first."""

    experts: Array  # [tiles], E for an inactive tile
    assignments: Array  # [tiles, tile size], T * K where a tile is not full


def build_tiles(topk_ids: Array, expert_count: int, tile_size: int) -> Tiles:
    order, bounds = sort_by_expert(topk_ids, expert_count)
    tile_counts = -(-jnp.diff(bounds) // tile_size)
    tile_ends = jnp.sum(jnp.tri(expert_count, dtype=jnp.int32) * tile_counts, axis=1)
    max_tiles = min(topk_ids.size, expert_count + (topk_ids.size - expert_count) // tile_size)
    experts = count_below(tile_ends - 1, max_tiles)
    offsets = (bounds[:-1] - (tile_ends - tile_counts) * tile_size)[experts, None]
    indices = offsets + jnp.arange(max_tiles * tile_size).reshape(max_tiles, tile_size)
    return Tiles(experts, jnp.where(indices < jnp.append(bounds[1:], 0)[experts, None], order[indices], topk_ids.size))


def apply_routed_experts(
    x: Array, topk_ids: Array, topk_weights: Array, experts: Experts, first_expert: Array, *, limit: float | None
) -> Array:
    """Loops over the active tiles, so only selected experts are read, and one is dequantized at a time."""
    expert_count, bits = experts.gate.shape[0], to_bits(x)
    tiles = build_tiles(topk_ids - first_expert, expert_count, min(_TILE_SIZE, len(x)))

    def add_tile(index: Array, output: Array) -> Array:
        expert, assignments = tiles.experts[index], tiles.assignments[index]
        tokens = assignments // topk_ids.shape[1]
        gate, up, down = jax.tree.map(lambda stack: lax.dynamic_index_in_dim(stack, expert, keepdims=False), experts)
        inputs = from_bits(bits[tokens])
        hidden = apply_swiglu(multiply(inputs, gate), multiply(inputs, up), limit)
        result = multiply((hidden * topk_weights.ravel()[assignments, None]).astype(x.dtype), down)
        return output.at[tokens].add(result, mode="drop")

    return lax.fori_loop(0, jnp.sum(tiles.experts < expert_count), add_tile, jnp.zeros(x.shape, jnp.float32))
