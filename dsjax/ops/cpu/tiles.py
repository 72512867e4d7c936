"""The register-tiled matrix product that the CPU kernels share."""

import numpy as np

from dsjax.ops.cpu.lines import in_line_order, line_length, load_line, per_element, prefetch_byte
from dsjax.ops.cpu.llvm import LANES, REGISTERS
from dsjax.ops.cpu.simd import broadcast, compiled, dot, load, operand_word, registers, splat, store, transpose

TILE_ROWS = REGISTERS // 4
_TILE_VECTORS = 3
DEPTH = 512  # words multiplied at a time, so that the columns stay in a core's L2 cache
PITCH = DEPTH + LANES  # of a panel's rows: a power of two would map them all to the same cache sets


@compiled
def stage(x: np.ndarray, row: int, start: int, length: int, other: np.ndarray, staged: np.ndarray, to: int) -> None:
    """Copies part of a row of `x`, in the order and the precision in which it multiplies `other`."""
    for k in range(0, length, line_length(other)):
        line = load_line(x, row * x.shape[-1] + start + k, other)
        store(staged, to + k // per_element(staged), in_line_order(line, other, operand_word(staged, staged)))


@compiled
def pack(
    x: np.ndarray, rows: np.ndarray, fanout: int, other: np.ndarray, packed: np.ndarray, panel: np.ndarray
) -> None:
    """Lays the rows `rows // fanout` of `x` out as columns: [vector, word, lane]. Spare lanes repeat the last."""
    words = x.shape[-1] // per_element(packed)
    for first in range(0, len(rows), LANES):
        for start in range(0, words, DEPTH):
            depth = min(DEPTH, words - start)
            for lane in range(LANES):
                row = rows[min(first + lane, len(rows) - 1)] // fanout
                stage(x, row, start * per_element(packed), depth * per_element(packed), other, panel, lane * PITCH)
            for k in range(0, depth, LANES):
                transpose(panel, k, PITCH, packed, first * words + (start + k) * LANES, LANES)


@compiled
def _look_ahead(ahead: tuple | None, k: int) -> None:
    """One request to memory for each step of the depth. In a burst they would leave the multipliers waiting."""
    if ahead is not None:
        array, start, word_bytes = ahead
        prefetch_byte(array, start + (k & TILE_ROWS - 1) * array.strides[1] + (k & -TILE_ROWS) * word_bytes)


@compiled
def _tile(sums: tuple, rows: tuple, columns: tuple, depth: int, add: bool, ahead: tuple | None, vectors: int) -> None:
    out, to, out_stride = sums
    left, left_at, row_stride, depth_stride = rows
    right, right_at, vector_stride = columns
    zero = splat(np.float32(0))
    totals, column = registers(zero), registers(load(right, right_at))
    for r in range(TILE_ROWS):
        for v in range(vectors):
            totals[r * vectors + v] = load(out, to + r * out_stride + v * LANES) if add else zero
    for k in range(depth):
        _look_ahead(ahead, k)
        for v in range(vectors):
            column[v] = load(right, right_at + v * vector_stride + k * LANES)
        for r in range(TILE_ROWS):
            value = broadcast(left, left_at + r * row_stride + k * depth_stride)
            for v in range(vectors):
                totals[r * vectors + v] = dot(totals[r * vectors + v], column[v], value)
    for r in range(TILE_ROWS):
        for v in range(vectors):
            store(out, to + r * out_stride + v * LANES, totals[r * vectors + v])


@compiled
def _lone_tile(sums: tuple, rows: tuple, columns: tuple, depth: int, add: bool, ahead: tuple | None) -> None:
    """One vector has too few sums to keep the multipliers busy, so odd words get sums of their own."""
    out, to, out_stride = sums
    left, left_at, row_stride, depth_stride = rows
    right, right_at, _ = columns
    zero = splat(np.float32(0))
    even, odd = registers(zero), registers(zero)
    for r in range(TILE_ROWS):
        even[r], odd[r] = load(out, to + r * out_stride) if add else zero, zero
    for pair in range(depth // 2):
        _look_ahead(ahead, 2 * pair)
        column = load(right, right_at + 2 * pair * LANES)
        for r in range(TILE_ROWS):
            even[r] = dot(even[r], column, broadcast(left, left_at + r * row_stride + 2 * pair * depth_stride))
        _look_ahead(ahead, 2 * pair + 1)
        column = load(right, right_at + (2 * pair + 1) * LANES)
        for r in range(TILE_ROWS):
            odd[r] = dot(odd[r], column, broadcast(left, left_at + r * row_stride + (2 * pair + 1) * depth_stride))
    for r in range(TILE_ROWS):
        if depth % 2:
            last = broadcast(left, left_at + r * row_stride + (depth - 1) * depth_stride)
            even[r] = dot(even[r], load(right, right_at + (depth - 1) * LANES), last)
        store(out, to + r * out_stride, even[r] + odd[r])


@compiled
def multiply_rows(
    sums: tuple, rows: tuple, columns: tuple, vectors: int, depth: int, add: bool, ahead: tuple | None
) -> None:
    """Writes, or adds, the product of TILE_ROWS rows and `vectors * LANES` columns over `depth` words.

    `sums` is (array, start, stride between rows), and `rows` the same with a stride along the depth. `columns` is
    (array, start, stride between vectors), where each vector of columns is stored as [depth, LANES]. `ahead` is
    (stack of matrices, first byte, bytes for each word) of the rows that are to come from memory meanwhile.
    """
    (out, to, out_stride), (right, right_at, vector_stride) = sums, columns
    done = 0
    while done < vectors:
        into, left = (out, to + done * LANES, out_stride), vectors - done
        part = (right, right_at + done * vector_stride, vector_stride)
        # Each literal count compiles a tile of its own, fully unrolled. A lone vector cannot keep the
        # multipliers busy, so four go as two and two.
        if left == 1:
            _lone_tile(into, rows, part, depth, add, ahead)
            done += 1
        elif left == 2 or left == 4:
            _tile(into, rows, part, depth, add, ahead, 2)
            done += 2
        else:
            _tile(into, rows, part, depth, add, ahead, _TILE_VECTORS)
            done += _TILE_VECTORS
