"""Scores over paged keys, and an exact streaming top-k.

A program reads a token's scores one block at a time, and appends those above a threshold to a list of candidates, in
order of index. When the list is half full it is reduced to its top k, which raises the threshold.

With many tokens, that program also computes the scores, so memory depends on neither the tokens nor the context. With
few tokens that would leave most of the GPU idle, so a first kernel splits each token's keys among many programs.
"""

from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array

from dsjax.ops.gpu.config import GpuConfig
from dsjax.ops.gpu.entries import get_paged_indices, load_entries, supports_cache
from dsjax.ops.gpu.launch import ABSENT, launch_kernel
from dsjax.ops.rows import History

_MAX_SPLIT_TOKENS, _MAX_SPLIT_SCORES = 128, 64 << 20
_MAX_TOP_K = 4096  # the candidates stay in registers
_MIN_SCORE = tl.constexpr(-(2**31))


def is_supported(queries: Array, weights: Array, keys: History, *, top_k: int) -> bool:
    return queries.dtype == jnp.bfloat16 and supports_cache(keys.pool, queries.shape[2]) and top_k <= _MAX_TOP_K


def get_table_entry(token_count: int, capacity: int) -> str:
    is_split = token_count <= _MAX_SPLIT_TOKENS and token_count * capacity <= _MAX_SPLIT_SCORES
    return "indexer_decode" if is_split else "indexer_prefill"


def select_top_k_indices(queries: Array, weights: Array, keys: History, *, top_k: int, gpu: GpuConfig) -> Array:
    token_count, entry = len(queries), get_table_entry(len(queries), keys.capacity)
    sizes = gpu.get_block_sizes(entry)
    max_programs = sizes["programs_per_multiprocessor"] * gpu.multiprocessor_count
    block_scores = max(sizes["block_scores"], 2 * triton.next_power_of_2(top_k))
    options: dict[str, Any] = {
        "gpu": gpu,
        "num_stages": sizes["num_stages"],
        "TOP_K": top_k,
        "BLOCK_KEYS": sizes["block_keys"],
    }
    scores = None
    if entry == "indexer_decode":
        [scores] = launch_kernel(
            index_scores_kernel,
            (queries, weights, keys),
            (jax.ShapeDtypeStruct((token_count, keys.capacity), jnp.int32),),
            grid=(
                min(triton.cdiv(max_programs, token_count), triton.cdiv(keys.capacity, sizes["block_keys"])),
                token_count,
            ),
            num_warps=sizes["score_warps"],
            **options,
        )
    program_count = min(token_count, max_programs)
    with jax.named_scope("indexer" if scores is None else "top-k"):
        return launch_kernel(
            index_top_k_kernel,
            (queries, weights, keys, scores),
            (
                jax.ShapeDtypeStruct((token_count, top_k), jnp.int32),
                jax.ShapeDtypeStruct((program_count, 5 * block_scores), jnp.int32),
            ),
            grid=(program_count,),
            num_warps=sizes["num_warps"],
            BLOCK_SCORES=block_scores,
            **options,
        )[0]


@triton.jit
def _write_scores(queries, weights, keys, token, scores, start, end, step, BLOCK_KEYS: tl.constexpr):
    """Scores the blocks of keys in `range(start, end, step)`, as int32 values that sort as the floats do."""
    HEAD_COUNT: tl.constexpr = queries.shape[1]
    WIDTH: tl.constexpr = queries.shape[2]
    heads = tl.arange(0, triton.next_power_of_2(HEAD_COUNT))
    vectors, is_head = tl.cast(token, tl.int64) * HEAD_COUNT + heads, heads < HEAD_COUNT
    query_pointers = queries.pointer + vectors[None, :] * WIDTH + tl.arange(0, WIDTH)[:, None]
    query_block = tl.load(query_pointers, mask=is_head[None, :], other=0.0)
    head_weights = tl.load(weights.pointer + vectors, mask=is_head, other=0.0)
    slot = tl.load(keys.slots.pointer + token)
    for block_start in range(start, end, step):
        entries = block_start + tl.arange(0, BLOCK_KEYS)
        is_valid = entries < end
        key_block = load_entries(
            keys.pool, ABSENT, get_paged_indices(keys, slot, entries, is_valid), is_valid, 0, WIDTH
        )
        score = tl.sum(tl.maximum(tl.dot(key_block, query_block), 0.0) * head_weights[None, :], 1)
        bits = tl.where(score == 0, 0, score.to(tl.int32, bitcast=True))
        tl.store(scores + entries, tl.maximum(bits ^ ((bits >> 31) & 0x7FFFFFFF), _MIN_SCORE + 1), mask=is_valid)


@triton.jit
def index_scores_kernel(queries, weights, keys, scores, TOP_K: tl.constexpr, BLOCK_KEYS: tl.constexpr):
    token, start = tl.program_id(1), tl.program_id(0) * BLOCK_KEYS
    key_count = tl.load(keys.seen.pointer + token)
    if (key_count > TOP_K) & (start < key_count):
        token_scores = scores.pointer + tl.cast(token, tl.int64) * scores.shape[1]
        _write_scores(
            queries, weights, keys, token, token_scores, start, key_count, tl.num_programs(0) * BLOCK_KEYS, BLOCK_KEYS
        )


@triton.jit
def _keep_top_k(candidate_scores, candidate_indices, count, TOP_K: tl.constexpr, CAPACITY: tl.constexpr):
    """Reduces `count` >= TOP_K candidates to the best TOP_K, in order. Returns a score that later ones must exceed."""
    offsets = tl.arange(0, CAPACITY)
    tl.debug_barrier()
    scores = tl.load(candidate_scores + offsets, mask=offsets < count, other=_MIN_SCORE)
    threshold, bit = tl.full([], _MIN_SCORE, tl.int32), tl.full([], 31, tl.int32)
    count_at_threshold = count
    while (bit >= 0) & ((count_at_threshold != TOP_K) | (threshold == _MIN_SCORE)):
        trial = threshold ^ (1 << bit)
        trial_count = tl.sum((scores >= trial).to(tl.int32))
        threshold = tl.where(trial_count >= TOP_K, trial, threshold)
        count_at_threshold = tl.where(trial_count >= TOP_K, trial_count, count_at_threshold)
        bit -= 1
    indices = tl.load(candidate_indices + offsets, mask=offsets < count, other=0)
    # One scan counts the scores above the threshold in the low 16 bits, and the ties in the high 16 bits.
    flags = tl.where(scores > threshold, 1, tl.where(scores == threshold, 1 << 16, 0))
    tie_quota, ranks = TOP_K - (tl.sum(flags) & 0xFFFF), tl.cumsum(flags)
    is_kept = (scores > threshold) | ((scores == threshold) & (ranks >> 16 <= tie_quota))
    targets = (ranks & 0xFFFF) + tl.minimum(ranks >> 16, tie_quota) - 1
    tl.debug_barrier()
    tl.store(candidate_scores + targets, scores, mask=is_kept)
    tl.store(candidate_indices + targets, indices, mask=is_kept)
    tl.debug_barrier()
    return threshold


@triton.jit
def index_top_k_kernel(
    queries,
    weights,
    keys,
    scores,
    output,
    scratch,
    TOP_K: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_SCORES: tl.constexpr,
):
    candidate_scores = scratch.pointer + tl.program_id(0) * scratch.shape[1]
    candidate_indices = candidate_scores + 2 * BLOCK_SCORES
    for token in range(tl.program_id(0), output.shape[0], tl.num_programs(0)):
        key_count = tl.load(keys.seen.pointer + token)
        columns = tl.arange(0, triton.next_power_of_2(TOP_K))
        selected = tl.where(columns < key_count, columns, -1)
        if key_count > TOP_K:
            threshold, count = tl.full([], _MIN_SCORE, tl.int32), tl.full([], 0, tl.int32)
            for start in range(0, key_count, BLOCK_SCORES):
                end = tl.minimum(start + BLOCK_SCORES, key_count)
                if scores is ABSENT:
                    token_scores = candidate_scores + 4 * BLOCK_SCORES - start
                    tl.debug_barrier()
                    _write_scores(queries, weights, keys, token, token_scores, start, end, BLOCK_KEYS, BLOCK_KEYS)
                    tl.debug_barrier()
                else:
                    token_scores = scores.pointer + tl.cast(token, tl.int64) * scores.shape[1]
                entries = start + tl.arange(0, BLOCK_SCORES)
                block = tl.load(token_scores + entries, mask=entries < end, other=_MIN_SCORE)
                flags = (block > threshold).to(tl.int32)
                targets = count + tl.cumsum(flags) - 1
                tl.store(candidate_scores + targets, block, mask=block > threshold)
                tl.store(candidate_indices + targets, entries, mask=block > threshold)
                count += tl.sum(flags)
                if (count > BLOCK_SCORES) | (end == key_count):
                    threshold = _keep_top_k(candidate_scores, candidate_indices, count, TOP_K, 2 * BLOCK_SCORES)
                    count = tl.full([], TOP_K, tl.int32)
            selected = tl.load(candidate_indices + columns, mask=columns < TOP_K, other=0)
        tl.store(output.pointer + tl.cast(token, tl.int64) * TOP_K + columns, selected, mask=columns < TOP_K)
