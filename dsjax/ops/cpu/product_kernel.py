"""Products with packed weights, a group of tokens to each matrix: linear layers and experts alike.

A few tokens are bound by memory, so each line of weights is widened in registers and used at once.
Many tokens are bound by arithmetic, so a panel of weights is widened into the cache and multiplied
with the tokens across the lanes.
"""

import numpy as np

from dsjax.ops.cpu.lines import (
    in_line_order,
    line_length,
    line_scale,
    load_line,
    load_operand,
    load_scaled,
    per_element,
    prefetch_line,
)
from dsjax.ops.cpu.llvm import LANES, REGISTERS
from dsjax.ops.cpu.runtime import next_task
from dsjax.ops.cpu.simd import (
    compiled,
    dot,
    fold,
    lane_sum,
    load,
    operand_word,
    registers,
    scratch,
    splat,
    store,
    transpose,
)
from dsjax.ops.cpu.tiles import DEPTH, PITCH, TILE_ROWS, multiply_rows, pack

_TOKENS = 256  # in a task
_ROWS = 128  # of weights in a task
_STREAMED = 1 << 19  # bytes of weights in a task for few tokens
_AHEAD = 10 << 10  # bytes on their way from memory: on Zen 5, both 4 and 16 KiB are a tenth slower


@compiled
def _scale_layout(w: np.ndarray, scales: np.ndarray) -> tuple[int, int]:
    """Blocks are powers of two, so a shift takes a weight's row, or its column, to its scale's."""
    rows, columns = w.shape[1] // scales.shape[1], w.shape[2] * per_element(w) // scales.shape[2]
    row_shift = column_shift = 0
    while 1 << row_shift < rows:
        row_shift += 1
    while 1 << column_shift < columns:
        column_shift += 1
    return row_shift, column_shift


@compiled
def _scale_row(w: np.ndarray, scales: np.ndarray, group: int, row: int, row_shift: int) -> int:
    return (group * scales.shape[1] + (row >> row_shift)) * scales.shape[2]


@compiled
def _stage_few(x: np.ndarray, targets: np.ndarray, fanout: int, w: np.ndarray, staged: np.ndarray) -> None:
    """Lays the tokens out as [line, token], in the order in which they are read."""
    for token in range(len(targets)):
        for k in range(0, x.shape[1], line_length(w)):
            line = in_line_order(load_line(x, targets[token] // fanout * x.shape[1] + k, w), w, operand_word(x, w))
            store(staged, (k * len(targets) + token * line_length(w)) // per_element(staged), line)


@compiled
def _stream(
    staged: np.ndarray,
    w: np.ndarray,
    scales: np.ndarray,
    task: tuple,
    targets: np.ndarray,
    out: np.ndarray,
    sums: np.ndarray,
) -> None:
    group, first, last = task
    width, tokens = w.shape[2] * per_element(w), len(targets)
    row_shift, column_shift = _scale_layout(w, scales)
    word = operand_word(staged, staged)
    together = min(4, REGISTERS * LANES * per_element(staged) // 2 // line_length(w))
    zero = splat(np.float32(0))
    lines, factors = registers(load_operand(w, 0, w, word)), registers(zero)
    # Rows that are far apart make a few long streams, which memory serves faster than many short ones.
    apart = (last - first) // together
    for row in range(first, first + apart):
        for i in range(tokens * together):
            store(sums, i * LANES, zero)
        for k in range(0, width, line_length(w)):
            for r in range(together):
                at = (group * w.shape[1] + row + r * apart) * w.shape[2] + k // per_element(w)
                prefetch_line(w, at, _AHEAD // together)
                lines[r] = load_operand(w, at, w, word)
                scale_row = _scale_row(w, scales, group, row + r * apart, row_shift)
                factors[r] = line_scale(scales, scale_row + (k >> column_shift), w)
            for token in range(tokens):
                inputs = load_operand(staged, (k * tokens + token * line_length(w)) // per_element(staged), w, word)
                for r in range(together):
                    at = (token * together + r) * LANES
                    store(sums, at, dot(load(sums, at), fold(lines[r], inputs), factors[r]))
        for token in range(tokens):
            for r in range(together):
                out[targets[token], row + r * apart] = lane_sum(load(sums, (token * together + r) * LANES))


@compiled
def _tiled(
    packed: np.ndarray,
    w: np.ndarray,
    scales: np.ndarray,
    task: tuple,
    targets: np.ndarray,
    out: np.ndarray,
    sums: np.ndarray,
    panel: np.ndarray,
) -> None:
    group, first, last = task
    words = w.shape[2] * per_element(w) // per_element(packed)
    vectors, word_bytes = -(-len(targets) // LANES), w.strides[1] // words
    stride = (vectors | 1) * LANES
    row_shift, column_shift = _scale_layout(w, scales)
    for start in range(0, words, DEPTH):
        depth = min(DEPTH, words - start)
        for row in range(first, last, TILE_ROWS):
            for k in range(start * per_element(packed), (start + depth) * per_element(packed), line_length(w)):
                column = k >> column_shift
                scale = line_scale(scales, _scale_row(w, scales, group, row, row_shift) + column, w)
                for r in range(TILE_ROWS):
                    if per_element(w) > 1:  # only FP4's scales differ within a tile
                        scale = line_scale(scales, _scale_row(w, scales, group, row + r, row_shift) + column, w)
                    at = (group * w.shape[1] + row + r) * w.shape[2] + k // per_element(w)
                    line = load_scaled(w, at, scale, operand_word(panel, panel))
                    store(panel, r * PITCH + k // per_element(packed) - start, line)
            next_row, next_start = (row + TILE_ROWS, start) if row + TILE_ROWS < last else (first, start + DEPTH)
            ahead = (w, group * w.strides[0] + next_row * w.strides[1] + next_start * word_bytes, word_bytes)
            into, columns = (sums, (row - first) * stride, stride), (packed, start * LANES, words * LANES)
            multiply_rows(into, (panel, 0, PITCH, 1), columns, vectors, depth, start > 0, ahead)

    square = _ROWS * (_TOKENS + LANES)  # spare room after the sums
    for token in range(0, len(targets), LANES):
        for row in range(first, last, LANES):
            transpose(sums, (row - first) * stride + token, stride, sums, square, LANES)
            for lane in range(min(LANES, len(targets) - token)):
                target = targets[token + lane]
                if row + LANES <= last:
                    store(out, target * out.shape[1] + row, load(sums, square + lane * LANES))
                else:
                    for r in range(last - row):
                        out[target, row + r] = sums[square + lane * LANES + r]


@compiled
def _is_zero(x: np.ndarray, token: int) -> bool:
    k = 0
    while k < x.shape[1] and x[token, k] == 0:
        k += 1
    return k == x.shape[1]


@compiled
def kernel(
    queue: int, x: np.ndarray, w: np.ndarray, scales: np.ndarray, order: np.ndarray, bounds: np.ndarray, out: np.ndarray
) -> None:
    """For each group g and each i in `order[bounds[g]:bounds[g + 1]]`, sets `out[i] = w[g] @ x[i // fanout]`.

    `fanout` is `len(out) // len(x)`. Other rows of `out` are left undefined.
    """
    fanout, rows, width = len(out) // len(x), w.shape[1], x.shape[1]
    few = LANES - 1 if per_element(w) > 1 else 11  # the most tokens for which weights are widened in registers
    most = 1
    for group in range(len(w)):
        most = max(most, bounds[group + 1] - bounds[group])
    word = operand_word(x, w)
    staged = scratch(min(most, few) * width, word)
    sums = scratch(_ROWS * (_TOKENS + LANES) + LANES * LANES, np.float32(0))
    panel = scratch(LANES * PITCH, word)
    packed = scratch((min(most, _TOKENS) + LANES) * width // per_element(panel) if most > few else 0, word)

    task, mine = 0, next_task(queue)
    for group in range(len(w)):
        count = bounds[group + 1] - bounds[group]
        if count == 0:
            continue
        span = _ROWS if count > few else max(1, _STREAMED // w.strides[1] // 8) * 8
        blocks = -(-count // _TOKENS)
        size = -(-count // (blocks * LANES)) * LANES
        for begin in range(bounds[group], bounds[group + 1], size):
            end = live = min(begin + size, bounds[group + 1])
            before, task = task, task + -(-rows // span)
            if mine >= task:
                continue
            while live > begin and _is_zero(x, order[live - 1] // fanout):  # padding costs no arithmetic
                live -= 1
            targets = order[begin:live]
            if len(targets) > few:
                pack(x, targets, fanout, w, packed, panel)
            else:
                _stage_few(x, targets, fanout, w, staged)
            while mine < task:
                first = (mine - before) * span
                last = min(first + span, rows)
                if len(targets) > few:
                    _tiled(packed, w, scales, (group, first, last), targets, out, sums, panel)
                elif len(targets):
                    _stream(staged, w, scales, (group, first, last), targets, out, sums)
                for i in range(live, end):
                    for row in range(first, last):
                        out[order[i], row] = 0
                mine = next_task(queue)
