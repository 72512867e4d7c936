"""An online softmax over entries that are gathered inside the kernel. A program takes one token and a block of heads.

With few tokens the entries are split among several programs, and a second kernel merges their outputs.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array
from jax.typing import DTypeLike

from dsjax.ops.attention import NO_SINK, AttentionForm
from dsjax.ops.formats import CACHE_GROUP
from dsjax.ops.gpu.config import GpuConfig
from dsjax.ops.gpu.entries import get_paged_indices, is_block_width, load_entries, supports_cache
from dsjax.ops.gpu.launch import ABSENT, launch_kernel
from dsjax.ops.gpu.vectors import apply_rotation, supports_rotation
from dsjax.ops.norm import Rotation
from dsjax.ops.rows import History, Recent

_MAX_SPLITS = 32
_NO_SINK = tl.constexpr(NO_SINK)
_LOG2_E = tl.constexpr(math.log2(math.e))


def is_supported(
    queries: Array,
    sinks: Array,
    recent: Recent | None,
    history: History | None,
    rotation: Rotation | None,
    *,
    value_width: int,
    form: AttentionForm,
    **_: Any,
) -> bool:
    key_only_width = queries.shape[-1] - value_width
    return (
        queries.dtype == jnp.bfloat16
        and (key_only_width == 0 or is_block_width(key_only_width))
        and all(supports_cache(part[0], value_width) for part in (recent, history) if part)
        and not (history and form == "masked")
        and supports_rotation(rotation)
    )


def get_table_entry(token_count: int, head_count: int, is_fp8: bool) -> str:
    size = "prefill" if token_count > 32 and head_count >= 64 else "decode"
    return f"attention_{'fp8' if is_fp8 else 'bf16'}_{size}"


def compute_sparse_attention(
    queries: Array,
    sinks: Array | None,
    recent: Recent | None,
    history: History | None,
    rotation: Rotation | None,
    *,
    scale: float,
    value_width: int,
    dtype: DTypeLike,
    return_lse: bool,
    gpu: GpuConfig,
    rope_queries: Array | None = None,
    **_: Any,
) -> Any:
    """The columns of a query that follow `value_width` can instead be given as the last columns of `rope_queries`."""
    (token_count, head_count), pool = queries.shape[:2], next(part[0] for part in (recent, history) if part)
    sizes = gpu.get_block_sizes(get_table_entry(token_count, head_count, pool.codes is not None))
    block_heads, block_entries = math.gcd(head_count, sizes["block_heads"]), sizes["block_entries"]
    program_count = token_count * head_count // block_heads
    entry_counts = (recent.sources.shape[1] if recent else 0), (history.capacity if history else 0)
    split_count = min(
        _MAX_SPLITS,
        sum(triton.cdiv(count, block_entries) for count in entry_counts),
        max(1, sizes["programs_per_multiprocessor"] * gpu.multiprocessor_count // program_count),
    )
    result_types = (
        jax.ShapeDtypeStruct((token_count, head_count, value_width), dtype),
        jax.ShapeDtypeStruct((token_count, head_count), jnp.float32) if return_lse else None,
    )
    partial_types = (
        jax.ShapeDtypeStruct((token_count * head_count * split_count, value_width), jnp.float32),
        jax.ShapeDtypeStruct((token_count * head_count * split_count,), jnp.float32),
    )
    rope_queries = queries if rope_queries is None else rope_queries
    results = launch_kernel(
        attention_kernel,
        (queries, rope_queries, sinks, recent, history, None if split_count > 1 else rotation),
        partial_types if split_count > 1 else result_types,
        grid=(program_count, split_count),
        gpu=gpu,
        num_warps=sizes["num_warps"],
        num_stages=sizes["num_stages"],
        SCALE=scale,
        ROPE_WIDTH=sum(part.shape[-1] for part in pool[:2] if part is not None) - value_width,
        BLOCK_HEADS=block_heads,
        BLOCK_ENTRIES=block_entries,
        CHUNK_WIDTH=min(value_width, max(CACHE_GROUP, sizes["block_width"])),
        HEAD_AXIS=sizes["head_axis"],
    )
    if split_count > 1:
        grid, block_splits = (token_count, head_count), triton.next_power_of_2(split_count)
        inputs = (*results, rotation)
        results = launch_kernel(
            merge_splits_kernel, inputs, result_types, grid=grid, gpu=gpu, BLOCK_SPLITS=block_splits
        )
    return results if return_lse else results[0]


@triton.jit
def _multiply_by_head(by_head, shared, accumulator, HEAD_AXIS: tl.constexpr):
    """`by_head @ shared`, with `by_head` and the result transposed if HEAD_AXIS is 1."""
    return tl.dot(by_head, shared, accumulator) if HEAD_AXIS == 0 else tl.dot(tl.trans(shared), by_head, accumulator)


@triton.jit
def _update_softmax(state, queries, pool, overflow, indices, is_valid, SCALE, HEAD_AXIS):
    """Adds one block of entries to the running maximum, sum and weighted values. Scores are in base 2."""
    ENTRY_AXIS: tl.constexpr = 1 - HEAD_AXIS
    CHUNK_WIDTH: tl.constexpr = queries[0].shape[ENTRY_AXIS]
    running_max, running_sum, old_accumulators = state
    BLOCK_SHAPE: tl.constexpr = (running_max.shape[0], indices.shape[0])
    scores = tl.zeros([BLOCK_SHAPE[HEAD_AXIS], BLOCK_SHAPE[ENTRY_AXIS]], tl.float32)
    values, accumulators = (), ()
    for chunk in tl.static_range(len(queries)):
        values += (
            load_entries(pool, overflow, indices, is_valid, chunk * CHUNK_WIDTH, queries[chunk].shape[ENTRY_AXIS]),
        )
        scores += _multiply_by_head(queries[chunk], tl.trans(values[chunk]), None, HEAD_AXIS) * (SCALE * _LOG2_E)
    # This is always true. If Triton sees that one matmul feeds another, both warp groups compute all of the first.
    if tl.program_id(0) >= 0:
        scores = tl.where(tl.expand_dims(is_valid, HEAD_AXIS), scores, float("-inf"))
    new_max = tl.maximum(running_max, tl.max(scores, ENTRY_AXIS))
    weights, decay = tl.exp2(scores - tl.expand_dims(new_max, ENTRY_AXIS)), tl.exp2(running_max - new_max)
    for chunk in tl.static_range(len(old_accumulators)):
        decayed = old_accumulators[chunk] * tl.expand_dims(decay, ENTRY_AXIS)
        accumulators += (_multiply_by_head(weights.to(tl.bfloat16), values[chunk], decayed, HEAD_AXIS),)
    # This is always false. If a matmul is still running when the loop ends, ptxas serializes all matrix instructions.
    if tl.program_id(0) < 0:
        accumulators = old_accumulators
    return new_max, running_sum * decay + tl.sum(weights, ENTRY_AXIS), accumulators


@triton.jit
def _load_queries(queries, vectors, START: tl.constexpr, WIDTH: tl.constexpr, HEAD_AXIS: tl.constexpr):
    block = tl.load(queries.pointer + vectors[:, None] * queries.shape[2] + START + tl.arange(0, WIDTH)[None, :])
    return block if HEAD_AXIS == 0 else tl.trans(block)


@triton.jit
def _store_values(output, rotation, token, vectors, values, START: tl.constexpr):
    if rotation is not ABSENT and rotation.start < START + values.shape[1]:
        values = apply_rotation(values, rotation, token + tl.arange(0, 1), START)
    tl.store(
        output.pointer + vectors[:, None] * output.shape[-1] + START + tl.arange(0, values.shape[1])[None, :], values
    )


@triton.jit
def attention_kernel(
    queries,
    rope_queries,
    sinks,
    recent,
    history,
    rotation,
    output,
    lse,
    SCALE: tl.constexpr,
    ROPE_WIDTH: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_ENTRIES: tl.constexpr,
    CHUNK_WIDTH: tl.constexpr,
    HEAD_AXIS: tl.constexpr,
):
    """An entry's columns are processed in chunks, so that each thread computes the addresses of only a few entries."""
    HEAD_BLOCKS: tl.constexpr = queries.shape[1] // BLOCK_HEADS
    CHUNK_COUNT: tl.constexpr = output.shape[-1] // CHUNK_WIDTH
    token, split, split_count = tl.program_id(0) // HEAD_BLOCKS, tl.program_id(1), tl.num_programs(1)
    heads = tl.program_id(0) % HEAD_BLOCKS * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    vectors = token.to(tl.int64) * queries.shape[1] + heads
    query_chunks, accumulators = (), ()
    for chunk in tl.static_range(CHUNK_COUNT):
        query_chunks += (_load_queries(queries, vectors, chunk * CHUNK_WIDTH, CHUNK_WIDTH, HEAD_AXIS),)
        accumulators += (tl.zeros(query_chunks[0].shape, tl.float32),)
    if ROPE_WIDTH > 0:
        query_chunks += (
            _load_queries(rope_queries, vectors, rope_queries.shape[2] - ROPE_WIDTH, ROPE_WIDTH, HEAD_AXIS),
        )

    # The sink is the initial state of split 0.
    sink_logits = tl.full([BLOCK_HEADS], _NO_SINK, tl.float32) if sinks is ABSENT else tl.load(sinks.pointer + heads)
    state = sink_logits * _LOG2_E, tl.zeros([BLOCK_HEADS], tl.float32) + (split == 0), accumulators
    if recent is not ABSENT:
        SPAN: tl.constexpr = recent.sources.shape[1]
        for start in range((split_count - 1 - split) * BLOCK_ENTRIES, SPAN, split_count * BLOCK_ENTRIES):
            offsets = start + tl.arange(0, BLOCK_ENTRIES)
            indices = tl.load(recent.sources.pointer + token * SPAN + offsets, mask=offsets < SPAN, other=-1)
            state = _update_softmax(
                state, query_chunks, recent.ring, recent.fresh, indices, indices >= 0, SCALE, HEAD_AXIS
            )
    if history is not ABSENT:
        entry_count, slot = tl.load(history.seen.pointer + token), tl.load(history.slots.pointer + token)
        for start in range(split * BLOCK_ENTRIES, entry_count, split_count * BLOCK_ENTRIES):
            entries = start + tl.arange(0, BLOCK_ENTRIES)
            is_valid = entries < entry_count
            if history.picks is not ABSENT:
                picks = history.picks.pointer + token.to(tl.int64) * history.picks.shape[1]
                entries = tl.load(picks + entries, mask=is_valid, other=0)
            indices = get_paged_indices(history, slot, entries, is_valid)
            state = _update_softmax(state, query_chunks, history.pool, ABSENT, indices, is_valid, SCALE, HEAD_AXIS)

    running_max, running_sum, accumulators = state
    results = vectors * split_count + split
    for chunk in tl.static_range(CHUNK_COUNT):
        values = accumulators[chunk] * tl.expand_dims(1 / tl.maximum(running_sum, 1e-30), 1 - HEAD_AXIS)
        _store_values(
            output, rotation, token, results, values if HEAD_AXIS == 0 else tl.trans(values), chunk * CHUNK_WIDTH
        )
    if lse is not ABSENT:
        tl.store(lse.pointer + results, (running_max + tl.log2(running_sum)) / _LOG2_E)


@triton.jit
def merge_splits_kernel(partial_outputs, partial_lse, rotation, output, lse, BLOCK_SPLITS: tl.constexpr):
    WIDTH: tl.constexpr = output.shape[2]
    split_count = partial_lse.shape[0] // (output.shape[0] * output.shape[1])
    vector = tl.program_id(0) * output.shape[1] + tl.program_id(1)
    splits = tl.arange(0, BLOCK_SPLITS)
    partials, is_valid = vector * split_count + splits, splits < split_count
    log_sums = tl.load(partial_lse.pointer + partials, mask=is_valid, other=float("-inf"))
    pointers = partial_outputs.pointer + partials[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    values = tl.load(pointers, mask=is_valid[:, None], other=0.0)
    max_log_sum = tl.max(log_sums)
    weights = tl.exp(log_sums - max_log_sum)
    total = tl.sum(weights)
    merged = tl.sum(values * weights[:, None], 0)[None, :] / total
    _store_values(output, rotation, tl.program_id(0), vector + tl.arange(0, 1), merged, 0)
    if lse is not ABSENT:
        tl.store(lse.pointer + vector, max_log_sum + tl.log(total))
