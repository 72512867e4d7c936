"""One tile of a matmul on packed weights, shared by the dense and the grouped kernels.

Weights are the left operand, so that they are dequantized in registers and a tile may hold as few as 8 tokens. FP4 is
read as 16-bit words. Nibble j of every word forms *plane* j, which is multiplied by the inputs `x[j::4]`. The other
formats have one plane.
"""

import math
from typing import NamedTuple, Self

import triton
import triton.language as tl
from jax import Array

from dsjax.ops.formats import Weight
from dsjax.ops.gpu.config import BlockSizes, GpuConfig
from dsjax.ops.gpu.dequantize import FP4_CORRECTION, convert_fp8, dequantize_fp4, dequantize_fp8
from dsjax.ops.gpu.launch import ABSENT

_MIN_BLOCK_WIDTH = 16  # the depth of one matrix instruction
# Up to this many tokens, scaling an FP8 block's product takes fewer instructions than scaling its weights.
_MAX_SCALED_PRODUCT_TOKENS = tl.constexpr(64)


class PackedMatrix(NamedTuple):
    """A stack of `Weight` matrices [E, N, K], with the tiling of its rows."""

    packed: Array
    scales: Array | None
    plane_count: int
    plane_width: int  # K / plane_count
    block_width: int  # of a plane. For FP8 it is within one block of scales
    unroll_count: int
    split_k: int  # warps that each take a slice of the row, which gives few rows enough parallelism
    fp8_pack: int

    @classmethod
    def from_weight(cls, weight: Weight, sizes: BlockSizes, gpu: GpuConfig) -> Self:
        plane_count = _count_planes(weight)
        plane_width = weight.shape[-1] // plane_count
        step_width = sizes["block_bytes"] // (1 if weight.format == "FP8" else 2)
        block_width = math.gcd(step_width, _get_scale_width(weight) if weight.format == "FP8" else plane_width)
        split_k = math.gcd(plane_width // block_width, sizes["split_k"])
        unroll_count = math.gcd(plane_width // (block_width * split_k), step_width // block_width)
        # Warp-level matrix instructions can give a thread 4 adjacent columns. Those of Hopper and Blackwell give it 2.
        fp8_pack = 2 if split_k == 1 and gpu.compute_capability in (90, 100) else 4
        return cls(*weight.as_stack(), plane_count, plane_width, block_width, unroll_count, split_k, fp8_pack)


def _count_planes(weight: Weight) -> int:
    return 4 if weight.format == "FP4" else 1


def _get_scale_width(weight: Weight) -> int:
    return weight.shape[-1] // (1 if weight.scales is None else weight.scales.shape[-1])


def supports_weight(weight: Weight) -> bool:
    is_aligned = weight.shape[-1] % (_MIN_BLOCK_WIDTH * _count_planes(weight)) == 0
    return weight.format != "float32" and is_aligned and _get_scale_width(weight) % _MIN_BLOCK_WIDTH == 0


def have_same_tiling(gate: Weight, up: Weight) -> bool:
    return gate.format == up.format and _get_scale_width(gate) == _get_scale_width(up)


def split_planes(x: Array, plane_count: int) -> Array:
    """Reorders the last axis of `x` so that each plane's inputs are contiguous."""
    return x.reshape(*x.shape[:-1], -1, plane_count).swapaxes(-1, -2).reshape(x.shape)


@triton.constexpr_function
def _get_pair_shape(shape):
    return [*shape[:-1], int(shape[-1]) // 2, 2]


@triton.jit
def _deinterleave(x):
    return tl.split(tl.reshape(x, _get_pair_shape(x.shape)))


@triton.jit
def _load_input_planes(x_pointers, is_valid, start, matrix, IN_PLANES: tl.constexpr):
    """Returns one [..., block_width, tokens] tile for each plane. `x_pointers` and `is_valid` are [tokens]."""
    if IN_PLANES or matrix.plane_count == 1:
        pointers = x_pointers[None, :] + (start + tl.arange(0, matrix.block_width)[:, None])
        planes = ()
        for plane in tl.static_range(matrix.plane_count):
            planes += (tl.load(pointers + plane * matrix.plane_width, mask=is_valid[None, :], other=0.0),)
    else:
        columns = 4 * start + tl.arange(0, 4 * matrix.block_width)[None, :]
        even, odd = _deinterleave(tl.load(x_pointers[:, None] + columns, mask=is_valid[:, None], other=0.0))
        first, third = _deinterleave(even)
        second, fourth = _deinterleave(odd)
        planes = (tl.trans(first), tl.trans(second), tl.trans(third), tl.trans(fourth))
    return planes


@triton.jit
def _load_scales(matrix, group, rows, start):
    """Returns [..., rows, scales in a block's row]."""
    ROW_COUNT: tl.constexpr = matrix.scales.shape[1]
    COLUMN_COUNT: tl.constexpr = matrix.scales.shape[2]
    SCALE_WIDTH: tl.constexpr = matrix.plane_width // COLUMN_COUNT
    columns = start // SCALE_WIDTH + tl.arange(0, triton.cdiv(matrix.block_width, SCALE_WIDTH))[None, :]
    offsets = rows[:, None] // (matrix.packed.shape[1] // ROW_COUNT) * COLUMN_COUNT + columns
    return tl.load(matrix.scales.pointer + group.to(tl.int64) * (ROW_COUNT * COLUMN_COUNT) + offsets)


@triton.jit
def _accumulate(accumulator, x_planes, matrix, group, rows, start):
    pointer = matrix.packed.pointer.to(tl.pointer_type(tl.int16)) if matrix.plane_count == 4 else matrix.packed.pointer
    pointer += group.to(tl.int64) * (matrix.packed.shape[1] * matrix.plane_width)
    block = tl.load(
        pointer + (rows[:, None] * matrix.plane_width + (start + tl.arange(0, matrix.block_width)[None, :]))
    )
    if matrix.scales is ABSENT:
        accumulator = tl.dot(block, x_planes[0], accumulator)
    else:
        scales = _load_scales(matrix, group, rows, start)
        if matrix.plane_count == 4:
            planes = dequantize_fp4(block, scales)
            for plane in tl.static_range(4):
                accumulator = tl.dot(planes[plane], x_planes[plane], accumulator)
        elif accumulator.shape[-1] <= _MAX_SCALED_PRODUCT_TOKENS:
            accumulator += tl.dot(convert_fp8(block, matrix.fp8_pack), x_planes[0]) * scales
        else:
            accumulator = tl.dot(dequantize_fp8(block, scales, matrix.fp8_pack), x_planes[0], accumulator)
    return accumulator


@triton.jit
def _finalize_accumulator(accumulator, matrix):
    if matrix.split_k > 1:
        accumulator = tl.sum(accumulator, 0)
    if matrix.plane_count == 4:
        accumulator *= FP4_CORRECTION
    return accumulator


@triton.jit
def multiply_tile(x_pointers, is_valid, matrix, up_matrix, group, rows, LIMIT: tl.constexpr, IN_PLANES: tl.constexpr):
    """Returns float32 [rows, tokens]: `matrix[group, rows] @ x`, or its SwiGLU with `up_matrix` if that is given."""
    STEP: tl.constexpr = matrix.split_k * matrix.block_width
    if matrix.split_k > 1:
        first_column = tl.arange(0, matrix.split_k)[:, None, None] * matrix.block_width
        result = tl.zeros([matrix.split_k, rows.shape[0], x_pointers.shape[0]], tl.float32)
    else:
        first_column = 0
        result = tl.zeros([rows.shape[0], x_pointers.shape[0]], tl.float32)
    up = result
    for step in range(matrix.plane_width // (STEP * matrix.unroll_count)):
        for offset in tl.static_range(matrix.unroll_count):
            start = first_column + (step * matrix.unroll_count + offset) * STEP
            x_planes = _load_input_planes(x_pointers, is_valid, start, matrix, IN_PLANES)
            result = _accumulate(result, x_planes, matrix, group, rows, start)
            if up_matrix is not ABSENT:
                up = _accumulate(up, x_planes, up_matrix, group, rows, start)
    result = _finalize_accumulator(result, matrix)
    if up_matrix is not ABSENT:
        up = _finalize_accumulator(up, matrix)
        if LIMIT is not ABSENT:
            result = tl.minimum(result, LIMIT, propagate_nan=tl.PropagateNan.ALL)
            up = tl.clamp(up, -LIMIT, LIMIT, propagate_nan=tl.PropagateNan.ALL)
        result = result * tl.sigmoid(result) * up
    return result
