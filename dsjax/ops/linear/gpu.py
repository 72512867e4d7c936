"""All projections of one input in one launch. Each program computes one tile of one weight's outputs."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array

from dsjax.ops.gpu.config import GpuConfig
from dsjax.ops.gpu.launch import ABSENT, launch_kernel
from dsjax.ops.gpu.matmul import PackedMatrix, have_same_tiling, multiply_tile, supports_weight
from dsjax.ops.linear.reference import Projection

# With more tokens the arithmetic hides one dequantization of the whole matrix, and XLA's bf16 matmul is faster.
_MAX_TOKENS = 256
_WIDE_ROW_COUNT = 16384  # from which tiles of 64 rows occupy every multiprocessor


class _Segment(NamedTuple):
    """The programs that multiply by one weight, or by one pair of SwiGLU weights."""

    matrix: PackedMatrix
    up_matrix: PackedMatrix | None
    is_needed: Array | None
    swiglu_limit: float | None
    output_index: int
    first_column: int
    first_block: int


def is_supported(x: Array, projections: Sequence[Projection]) -> bool:
    return (
        len(x) <= _MAX_TOKENS
        and x.dtype == jnp.bfloat16
        and all(supports_weight(weight) for projection in projections for weight in projection.weights)
        and all(have_same_tiling(*projection.weights) for projection in projections if projection.is_swiglu)
    )


def get_table_entry(token_count: int, row_count: int) -> str:
    """`row_count` is the sum of all weights' rows."""
    if token_count > _MAX_TOKENS:
        return "linear_prefill"
    return f"linear_{'decode' if token_count <= 16 else 'batch'}_{'wide' if row_count >= _WIDE_ROW_COUNT else 'narrow'}"


def project(x: Array, projections: Sequence[Projection], *, gpu: GpuConfig) -> tuple[Array, ...]:
    """Multiplies the first K columns of `x`, which may have more."""
    weights = [weight for projection in projections for weight in projection.weights]
    sizes = gpu.get_block_sizes(get_table_entry(len(x), sum(math.prod(weight.shape[:-1]) for weight in weights)))
    block_tokens = min(sizes["block_tokens"], max(8, triton.next_power_of_2(len(x))))
    segments, block_count = [], 0
    for index, projection in enumerate(projections):
        matrices, column = [PackedMatrix.from_weight(weight, sizes, gpu) for weight in projection.weights], 0
        for matrix, up_matrix in [matrices] if projection.is_swiglu else [(matrix, None) for matrix in matrices]:
            segments.append(
                _Segment(matrix, up_matrix, projection.is_needed, projection.swiglu_limit, index, column, block_count)
            )
            column += matrix.packed.shape[1]
            block_count += triton.cdiv(matrix.packed.shape[1], sizes["block_rows"])
    return launch_kernel(
        linear_kernel,
        (x, tuple(segments)),
        (tuple(projection.get_output_type(x) for projection in projections),),
        grid=(triton.cdiv(len(x), block_tokens) * block_count, math.prod(x.shape[1:-1])),
        gpu=gpu,
        num_warps=sizes["num_warps"],
        num_stages=sizes["num_stages"],
        SEGMENT_COUNT=len(segments),
        BLOCK_COUNT=block_count,
        BLOCK_TOKENS=block_tokens,
        BLOCK_ROWS=sizes["block_rows"],
    )[0]


@triton.jit
def _project_segment(x, segment, output, block, tokens, BLOCK_ROWS: tl.constexpr):
    ROW_COUNT: tl.constexpr = segment.matrix.packed.shape[1]
    is_active = (block >= 0) & (block * BLOCK_ROWS < ROW_COUNT)
    if segment.is_needed is not ABSENT:
        is_active &= tl.load(segment.is_needed.pointer)
    if is_active:
        group = tl.program_id(1)
        vectors = tokens.to(tl.int64) * tl.num_programs(1) + group
        rows = block * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
        is_valid = tokens < x.shape[0]
        result = multiply_tile(
            x.pointer + vectors * x.shape[-1],
            is_valid,
            segment.matrix,
            segment.up_matrix,
            group,
            rows if ROW_COUNT % BLOCK_ROWS == 0 else tl.minimum(rows, ROW_COUNT - 1),
            segment.swiglu_limit,
            False,
        )
        pointers = output.pointer + vectors[None, :] * output.shape[-1] + segment.first_column + rows[:, None]
        tl.store(pointers, result, mask=is_valid[None, :] & (rows < ROW_COUNT)[:, None])


@triton.jit
def linear_kernel(
    x,
    segments,
    outputs,
    SEGMENT_COUNT: tl.constexpr,
    BLOCK_COUNT: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
):
    tokens = tl.program_id(0) // BLOCK_COUNT * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
    for index in tl.static_range(SEGMENT_COUNT):
        block = tl.program_id(0) % BLOCK_COUNT - segments[index].first_block
        _project_segment(x, segments[index], outputs[segments[index].output_index], block, tokens, BLOCK_ROWS)
