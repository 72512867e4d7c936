"""Sparse attention, a token at a time with its heads across the lanes, reading rows straight from the cache."""

import numpy as np

from dsjax.ops.cpu.cached import history_row, prefetch_row, score_rows, stage_row
from dsjax.ops.cpu.lines import per_element
from dsjax.ops.cpu.llvm import LANES
from dsjax.ops.cpu.runtime import next_task
from dsjax.ops.cpu.simd import (
    broadcast,
    compiled,
    exp,
    load,
    load_floats,
    maximum,
    operand_word,
    scratch,
    splat,
    store,
    store_pair,
)
from dsjax.ops.cpu.tiles import PITCH, TILE_ROWS, multiply_rows, pack

_BLOCK = 128  # rows between two updates of the softmax
_HEADS = 64  # in a task


@compiled
def _gather(recent: tuple, history: tuple, token: int, start: int, count: int, keys: np.ndarray) -> None:
    """Stages `count` of a token's rows. They are numbered through its window and then its history."""
    ring, fresh, index = recent
    pool, window, size = history[0], index.shape[1], len(ring[0])
    for i in range(count):
        if start + i >= window:
            if i + 2 < count:
                prefetch_row(pool, history_row(history, token, start + i + 2 - window))
            stage_row(pool, history_row(history, token, start + i - window), keys, i)
        elif index[token, start + i] < size:
            stage_row(ring, np.int64(index[token, start + i]), keys, i)
        else:
            stage_row(fresh, index[token, start + i] - size, keys, i)


@compiled
def _weigh(scores: np.ndarray, count: int, heads: int, scale: float, state: np.ndarray, weights: np.ndarray) -> None:
    """Turns a block's scores into `weights`. `state` has each head's peak, total, and what older sums shrink by."""
    zero, factor = splat(np.float32(0)), splat(scale)
    for head in range(0, heads, LANES):
        peak = before = load(state, head)
        for row in range(count):
            peak = maximum(peak, load(scores, row * heads + head) * factor)
        kept = exp(before - peak)
        total = load(state, _HEADS + head) * kept
        for row in range(0, count, 2):
            first = exp(load(scores, row * heads + head) * factor - peak)
            second = exp(load(scores, (row + 1) * heads + head) * factor - peak) if row + 1 < count else zero
            store_pair(weights, row // per_element(weights) * heads + head, heads, first, second)
            total = total + first + second
        store(state, head, peak)
        store(state, _HEADS + head, total)
        store(state, 2 * _HEADS + head, kept)


@compiled
def _as_columns(keys: np.ndarray, count: int, pitch: int, width: int, values: np.ndarray) -> None:
    """Lays the values out as [vector, row, lane]. An odd last row pairs with itself, at no weight."""
    for row in range(0, count, 2):
        other = min(row + 1, count - 1)
        for k in range(0, width, LANES):
            at = k * (_BLOCK + 1) + row // per_element(values) * LANES
            store_pair(values, at, LANES, load_floats(keys, row * pitch + k), load_floats(keys, other * pitch + k))


@compiled
def kernel(
    queue: int,
    queries: np.ndarray,
    sinks: np.ndarray,
    scale: np.ndarray,
    recent: tuple,
    history: tuple,
    out: np.ndarray,
) -> None:
    tokens, all_heads, width = queries.shape
    index, plain, counts, value_width = recent[2], history[0][0], history[3], out.shape[2]
    word, zero = operand_word(queries, queries), np.float32(0)
    panel, packed = scratch(LANES * PITCH, word), scratch(_HEADS * width, word)
    keys, values = scratch(_BLOCK * (width + LANES), word), scratch((_BLOCK + 1) * value_width, word)
    scores, weights = scratch(_BLOCK * _HEADS, zero), scratch(_BLOCK * _HEADS, word)
    sums, state, rows = (
        scratch(_HEADS * (value_width + LANES), zero),
        scratch(3 * _HEADS, zero),
        np.empty(_HEADS, np.int32),
    )
    words, stride = width // per_element(keys), value_width + LANES
    per_task = _HEADS if tokens > 1 else _HEADS // 2  # one token still has work for two threads
    parts = -(-all_heads // per_task)

    while True:
        task = next_task(queue)
        if task >= tokens * parts:
            return
        token, first = task // parts, task % parts * per_task
        heads = min(per_task, all_heads - first)
        padded = -(-heads // LANES) * LANES
        for head in range(padded):
            rows[head] = token * all_heads + first + head
            state[head], state[_HEADS + head] = sinks[first + min(head, heads - 1)], 1
        begin, end = 0, index.shape[1] + counts[token]
        while begin < index.shape[1] and index[token, begin] < 0:
            begin += 1
        if begin < end:
            pack(queries, rows[:heads], 1, plain, packed, panel)

        for start in range(begin, end, _BLOCK):
            count = min(_BLOCK, end - start)
            _gather(recent, history, token, start, count, keys)
            score_rows(keys, count, packed, padded, words, scores)
            _weigh(scores, count, padded, scale[0], state, weights)
            _as_columns(keys, count, (words + LANES) * per_element(keys), value_width, values)
            if start > begin:
                for head in range(heads):
                    for at in range(head * stride, head * stride + value_width, LANES):
                        store(sums, at, load(sums, at) * broadcast(state, 2 * _HEADS + head))
            columns, depth = (values, 0, (_BLOCK + 1) * LANES), -(-count // per_element(keys))
            for head in range(0, heads, TILE_ROWS):
                into, tile = (sums, head * stride, stride), (weights, head, 1, padded)
                multiply_rows(into, tile, columns, value_width // LANES, depth, start > begin, None)

        for head in range(heads):
            share = splat(np.float32(1) / state[_HEADS + head])
            for k in range(0, value_width, LANES):
                result = load(sums, head * stride + k) * share if begin < end else splat(zero)
                store(out, np.int64(rows[head]) * value_width + k, result)
