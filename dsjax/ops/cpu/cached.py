"""What the attention and indexer kernels share: finding cached rows, staging them, and scoring them.

Tuples of arrays have the fields of `Rows` and `History`.
"""

import numpy as np

from dsjax.ops.cpu.lines import (
    line_length,
    load_line,
    per_element,
    prefetch_line,
)
from dsjax.ops.cpu.llvm import LANES
from dsjax.ops.cpu.simd import compiled, splat, store
from dsjax.ops.cpu.tiles import TILE_ROWS, multiply_rows, stage
from dsjax.ops.formats import CACHE_GROUP


@compiled
def history_row(history: tuple, token: int, number: int) -> int:
    """Where in the pool a token's row of this number is."""
    pool, page_table, slots, _, picks = history
    row, per_page = picks[token, number] if picks.shape[1] else number, pool[0].shape[1]
    return page_table[slots[token], row // per_page] * per_page + row % per_page


@compiled
def prefetch_row(rows: tuple, row: int) -> None:
    plain, codes, _ = rows
    for k in range(0, plain.shape[-1], line_length(plain)):
        prefetch_line(plain, row * plain.shape[-1] + k, 0)
    for k in range(0, codes.shape[-1], line_length(codes)):
        prefetch_line(codes, row * codes.shape[-1] + k, 0)


@compiled
def stage_row(rows: tuple, row: int, keys: np.ndarray, index: int) -> None:
    """Copies a cached row to row `index` of `keys`, whose rows are a vector longer than they need be."""
    plain, codes, exponents = rows
    to = index * ((codes.shape[-1] + plain.shape[-1]) // per_element(keys) + LANES)
    for k in range(0, codes.shape[-1], line_length(codes)):
        exponent = exponents.flat[row * exponents.shape[-1] + k // CACHE_GROUP]
        scale = np.int32((exponent + 8) << 23).view(np.float32)  # FP8 lines are 2**8 too small
        store(keys, to + k // per_element(keys), load_line(codes, row * codes.shape[-1] + k, codes) * splat(scale))
    stage(plain, row, 0, plain.shape[-1], plain, keys, to + codes.shape[-1] // per_element(keys))


@compiled
def score_rows(keys: np.ndarray, count: int, queries: np.ndarray, heads: int, words: int, scores: np.ndarray) -> None:
    """Sets `scores` [count, heads] from staged keys and packed queries.

    `heads` is a whole number of vectors. Rows up to the next whole tile are computed too, from whatever is there.
    """
    for row in range(0, count, TILE_ROWS):
        rows = (keys, row * (words + LANES), words + LANES, 1)
        multiply_rows(
            (scores, row * heads, heads), rows, (queries, 0, words * LANES), heads // LANES, words, False, None
        )
