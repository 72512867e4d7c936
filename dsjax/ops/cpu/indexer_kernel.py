"""The indexer's scores and their top-k, a token at a time with its heads across the lanes."""

import numpy as np

from dsjax.ops.cpu.cached import history_row, score_rows, stage_row
from dsjax.ops.cpu.lines import (
    per_element,
)
from dsjax.ops.cpu.llvm import LANES
from dsjax.ops.cpu.runtime import next_task
from dsjax.ops.cpu.simd import compiled, dot, lane_sum, load, maximum, operand_word, scratch, splat
from dsjax.ops.cpu.tiles import PITCH, pack

_BLOCK = 32  # keys scored at a time


@compiled
def _weighted(scores: np.ndarray, at: int, shares: np.ndarray, heads: int) -> np.float32:
    total = zero = splat(np.float32(0))
    for head in range(0, heads, LANES):
        total = dot(total, maximum(load(scores, at + head), zero), load(shares, head))
    return lane_sum(total)


@compiled
def _rank(score: np.float32) -> np.int32:
    """An integer that sorts as the score does. Both zeros get the same one."""
    bits = np.float32(score).view(np.int32)
    return np.int32(-(bits & 0x7FFFFFFF) if bits < 0 else bits)


@compiled
def _count_from(ranks: np.ndarray, count: int, least: int) -> np.int32:
    found, bound = np.int32(0), np.int32(least)
    for i in range(count):
        found = np.int32(found + (ranks[i] >= bound))
    return found


@compiled
def _pick(ranks: np.ndarray, count: int, picks: np.ndarray) -> None:
    """Bisects for the lowest rank that is kept, then takes all above it and the earliest at it."""
    low, high = -(2**31) + 1, 2**31 - 2
    while low < high:
        middle = (low + high + 1) // 2
        if _count_from(ranks, count, middle) >= len(picks):
            low = middle
        else:
            high = middle - 1
    ties, taken = len(picks) - _count_from(ranks, count, low + 1), 0
    for i in range(count):
        if taken < len(picks) and (ranks[i] > low or (ranks[i] == low and ties > 0)):
            ties -= ranks[i] == low
            picks[taken] = i
            taken += 1


@compiled
def kernel(queue: int, queries: np.ndarray, weights: np.ndarray, history: tuple, out: np.ndarray) -> None:
    tokens, heads, width = queries.shape
    pool, counts, padded = history[0], history[3], -(-heads // LANES) * LANES
    word, zero = operand_word(queries, queries), np.float32(0)
    panel, packed = scratch(LANES * PITCH, word), scratch(padded * width, word)
    keys, scores, shares = (
        scratch(_BLOCK * (width + LANES), word),
        scratch(_BLOCK * padded, zero),
        scratch(padded, zero),
    )
    words, rows, most = width // per_element(keys), np.empty(heads, np.int32), 0
    for i in range(tokens):
        most = max(most, counts[i])
    ranks = np.empty(most, np.int32)

    while True:
        token = next_task(queue)
        if token >= tokens:
            return
        count = counts[token]
        if count <= out.shape[1]:
            for i in range(out.shape[1]):
                out[token, i] = i if i < count else -1
            continue
        for head in range(padded):
            shares[head] = weights[token, head] if head < heads else zero
        for head in range(heads):
            rows[head] = token * heads + head
        pack(queries, rows, 1, pool[0], packed, panel)
        for start in range(0, count, _BLOCK):
            block = min(_BLOCK, count - start)
            for i in range(block):
                stage_row(pool, history_row(history, token, start + i), keys, i)
            score_rows(keys, block, packed, padded, words, scores)
            for i in range(block):
                ranks[start + i] = _rank(_weighted(scores, i * padded, shares, padded))
        _pick(ranks, count, out[token])
