"""Three launches: a sort of the assignments into tiles of one expert, the gate and up matmuls, and the down matmul."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array

from dsjax.ops.experts.assignments import sum_assignments
from dsjax.ops.experts.reference import Experts
from dsjax.ops.gpu.config import GpuConfig
from dsjax.ops.gpu.launch import ABSENT, launch_kernel
from dsjax.ops.gpu.matmul import PackedMatrix, have_same_tiling, multiply_tile, split_planes, supports_weight

_MAX_UNSORTED_TOKENS = 4  # so few tokens rarely share an expert, so each assignment gets its own tile
_SORT_BLOCK = 4096


class _Tiles(NamedTuple):
    order: Any  # [T * K] the assignments, sorted by expert
    experts: Any  # [tiles]
    starts: Any  # [tiles] indices into `order`
    counts: Any  # [tiles], not positive for an inactive tile


def is_supported(x: Array, topk_ids: Array, topk_weights: Array, experts: Experts, *_: Any, **__: Any) -> bool:
    return x.dtype == jnp.bfloat16 and have_same_tiling(*experts[:2]) and all(map(supports_weight, experts))


def get_table_entry(topk_ids: Array, experts: Experts) -> str:
    """Chooses by the mean number of assignments of an expert, if all of them are on this device."""
    mean_count = topk_ids.size / experts.gate.shape[0]
    if len(topk_ids) <= _MAX_UNSORTED_TOKENS:
        size = "single"
    else:
        size = "decode" if min(mean_count, len(topk_ids)) <= 16 else "batch" if mean_count <= 96 else "prefill"
    return f"experts_{'fp4' if experts.gate.format == 'FP4' else 'fp8'}_{size}"


def apply_routed_experts(
    x: Array,
    topk_ids: Array,
    topk_weights: Array,
    experts: Experts,
    first_expert: Array,
    *,
    limit: float | None,
    gpu: GpuConfig,
) -> Array:
    entry, expert_count = get_table_entry(topk_ids, experts), experts.gate.shape[0]
    sizes, ids = gpu.get_block_sizes(entry), topk_ids.ravel()
    gate, up, down = (PackedMatrix.from_weight(weight, sizes, gpu) for weight in experts)
    tiles = (
        None
        if entry.endswith("single")
        else sort_assignments(ids, first_expert, expert_count, sizes["block_tokens"], gpu)
    )

    def launch_matmul(x: Array, *operands: Any, width: int, block_rows: int, **constants: Any) -> Array:
        return launch_kernel(
            experts_kernel,
            (x, ids, first_expert, tiles, *operands),
            (jax.ShapeDtypeStruct((ids.size, width), x.dtype),),
            grid=(width // block_rows * len(tiles.experts if tiles else ids),),
            gpu=gpu,
            num_warps=sizes["num_warps"],
            num_stages=sizes["num_stages"],
            LIMIT=limit,
            BLOCK_TOKENS=sizes["block_tokens"],
            BLOCK_ROWS=block_rows,
            **constants,
        )[0]

    # Large tiles of tokens cost too much to deinterleave in the inner loop, and a long step hides one more launch.
    in_planes = not entry.endswith(("single", "decode"))
    hidden = launch_matmul(
        split_planes(x, gate.plane_count) if in_planes else x,
        *(gate, up, topk_weights),
        width=experts.gate.shape[1],
        block_rows=math.gcd(down.plane_width, sizes["block_rows"]),
        ASSIGNMENTS_PER_INPUT=topk_ids.shape[1],
        IN_PLANES=in_planes,
        OUTPUT_PLANES=down.plane_count,
    )
    outputs = launch_matmul(
        hidden,
        *(down, None, None),
        width=x.shape[1],
        block_rows=math.gcd(x.shape[1], sizes["down_block_rows"]),
        ASSIGNMENTS_PER_INPUT=1,
        IN_PLANES=True,
        OUTPUT_PLANES=1,
    )
    return sum_assignments(outputs, topk_ids - first_expert, expert_count)


def sort_assignments(ids: Array, first_expert: Array, expert_count: int, tile_size: int, gpu: GpuConfig) -> _Tiles:
    make_type = functools.partial(jax.ShapeDtypeStruct, dtype=jnp.int32)
    tile_type = make_type((min(ids.size, ids.size // tile_size + expert_count),))
    return launch_kernel(
        sort_assignments_kernel,
        (ids, first_expert),
        (_Tiles(make_type(ids.shape), tile_type, tile_type, tile_type),),
        grid=(expert_count,),
        gpu=gpu,
        num_warps=8,
        TILE_SIZE=tile_size,
        BLOCK=_SORT_BLOCK if ids.size > _SORT_BLOCK else _SORT_BLOCK // 8,
    )[0]


@triton.jit
def _load_local_ids(ids, first_expert, indices):
    return tl.load(ids.pointer + indices, mask=indices < ids.shape[0], other=-1) - tl.load(first_expert.pointer)


@triton.jit
def sort_assignments_kernel(ids, first_expert, tiles, TILE_SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """A stable counting sort with one program for each expert, and no communication between programs."""
    expert, offsets = tl.program_id(0), tl.arange(0, BLOCK)
    lower_counts = tl.zeros([BLOCK], tl.int32)
    for block_start in range(0, ids.shape[0], BLOCK):
        block = _load_local_ids(ids, first_expert, block_start + offsets)
        lower_counts += ((block >= 0) & (block < expert)).to(tl.int32)
    start = tl.sum(lower_counts)
    end = start
    for block_start in range(0, ids.shape[0], BLOCK):
        matches = (_load_local_ids(ids, first_expert, block_start + offsets) == expert).to(tl.int32)
        tl.store(tiles.order.pointer + end + tl.cumsum(matches) - 1, block_start + offsets, mask=matches != 0)
        end += tl.sum(matches)

    # Both `start` and `start // TILE_SIZE + expert` are upper bounds on the tiles of all lower experts.
    first_tile = tl.minimum(start, start // TILE_SIZE + expert)
    end_tile = tl.minimum(end, end // TILE_SIZE + expert + 1)
    end_tile = tl.where(expert == tl.num_programs(0) - 1, tiles.experts.shape[0], end_tile)
    for block_start in range(first_tile, end_tile, BLOCK):
        indices = block_start + offsets
        starts = start + (indices - first_tile) * TILE_SIZE
        tl.store(tiles.experts.pointer + indices, expert, mask=indices < end_tile)
        tl.store(tiles.starts.pointer + indices, starts, mask=indices < end_tile)
        tl.store(tiles.counts.pointer + indices, tl.minimum(end - starts, TILE_SIZE), mask=indices < end_tile)


@triton.jit
def experts_kernel(
    x,
    ids,
    first_expert,
    tiles,
    matrix,
    up_matrix,
    topk_weights,
    output,
    LIMIT: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    ASSIGNMENTS_PER_INPUT: tl.constexpr,
    IN_PLANES: tl.constexpr,
    OUTPUT_PLANES: tl.constexpr,
):
    """Writes one row of `output` for each assignment, split into OUTPUT_PLANES planes for the next matmul."""
    WIDTH: tl.constexpr = output.shape[1]
    PLANE_WIDTH: tl.constexpr = WIDTH // OUTPUT_PLANES
    BLOCK_COUNT: tl.constexpr = WIDTH // BLOCK_ROWS
    tile = tl.program_id(0) // BLOCK_COUNT
    if tiles is ABSENT:
        expert = tl.load(ids.pointer + tile) - tl.load(first_expert.pointer)
        count = ((expert >= 0) & (expert < matrix.packed.shape[0])).to(tl.int32)
    else:
        expert = tl.load(tiles.experts.pointer + tile)
        count = tl.load(tiles.counts.pointer + tile)
    first_column = tl.program_id(0) % BLOCK_COUNT * BLOCK_ROWS
    columns = first_column + tl.arange(0, BLOCK_ROWS)
    rows = (first_column % PLANE_WIDTH + tl.arange(0, BLOCK_ROWS)) * OUTPUT_PLANES + first_column // PLANE_WIDTH

    # An expert's last tile is partly empty, so a large tile that is at most half full runs at half the size.
    SIZE_COUNT: tl.constexpr = 2 if BLOCK_TOKENS >= 64 else 1
    for halvings in tl.static_range(SIZE_COUNT):
        min_count = 0 if halvings == SIZE_COUNT - 1 else BLOCK_TOKENS // 2
        if (count > min_count) & (count <= BLOCK_TOKENS >> halvings):
            offsets = tl.arange(0, BLOCK_TOKENS >> halvings)
            is_valid = offsets < count
            if tiles is ABSENT:
                assignments = tile + offsets
            else:
                order = tiles.order.pointer + tl.load(tiles.starts.pointer + tile)
                assignments = tl.load(order + offsets, mask=is_valid, other=0)
            x_pointers = x.pointer + (assignments // ASSIGNMENTS_PER_INPUT).to(tl.int64) * x.shape[1]
            result = multiply_tile(x_pointers, is_valid, matrix, up_matrix, expert, rows, LIMIT, IN_PLANES)
            if topk_weights is not ABSENT:
                result *= tl.load(topk_weights.pointer + assignments, mask=is_valid, other=0.0)[None, :]
            pointers = output.pointer + assignments.to(tl.int64)[None, :] * WIDTH + columns[:, None]
            tl.store(pointers, result, mask=is_valid[None, :])
