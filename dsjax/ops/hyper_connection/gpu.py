"""Two launches. The first merges the last output into the streams and multiplies them by the gate, with the columns
split among programs. The second sums those partial results and applies the mappings.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array

from dsjax.ops.gpu.config import GpuConfig
from dsjax.ops.gpu.dequantize import compute_once
from dsjax.ops.gpu.launch import ABSENT, launch_kernel
from dsjax.ops.gpu.vectors import apply_norm
from dsjax.ops.hyper_connection.reference import Gate, Streams
from dsjax.ops.norm import Norm


def is_supported(streams: Streams, *_: Any, **__: Any) -> bool:
    return streams.previous.shape[1].bit_count() == 1 and streams.previous.shape[2] % 16 == 0


def get_table_entry(token_count: int) -> str:
    return "mixing_decode" if token_count <= 256 else "mixing_prefill"


def mix_streams(
    streams: Streams, gate: Gate, norm: Norm, *, iterations: int, eps: float, gpu: GpuConfig
) -> tuple[Array, Streams]:
    (token_count, stream_count, width), dtype = streams.previous.shape, streams.previous.dtype
    sizes = gpu.get_block_sizes(get_table_entry(token_count))
    block_width, token_blocks = math.gcd(width, sizes["block_width"]), triton.cdiv(token_count, sizes["block_tokens"])
    max_splits = triton.cdiv(sizes["programs_per_multiprocessor"] * gpu.multiprocessor_count, token_blocks)
    split_count = max(count for count in range(1, max_splits + 1) if width // block_width % count == 0)
    # The column after the logits holds the sum of squares.
    partial_shape = token_count, split_count, max(16, triton.next_power_of_2(len(gate.biases) + 1))
    merged, partials = launch_kernel(
        stream_gate_kernel,
        (streams, gate),
        (
            None if streams.output is None else jax.ShapeDtypeStruct(streams.previous.shape, dtype),
            jax.ShapeDtypeStruct(partial_shape, jnp.float32),
        ),
        grid=(split_count, token_blocks),
        gpu=gpu,
        num_warps=sizes["num_warps"],
        num_stages=sizes["num_stages"],
        BLOCK_TOKENS=sizes["block_tokens"],
        BLOCK_WIDTH=block_width,
    )
    merged = streams.previous if merged is None else merged
    x, post, residual = launch_kernel(
        stream_mix_kernel,
        (merged, partials, gate, norm),
        (
            jax.ShapeDtypeStruct((token_count, width), dtype),
            jax.ShapeDtypeStruct((token_count, stream_count), jnp.float32),
            jax.ShapeDtypeStruct((token_count, stream_count, stream_count), jnp.float32),
        ),
        grid=(2 * token_count,),
        gpu=gpu,
        num_warps=max(4, triton.next_power_of_2(width) // 1024),
        ITERATIONS=iterations,
        EPS=eps,
    )
    return x, Streams(merged, post, residual)


@triton.jit
def stream_gate_kernel(streams, gate, merged, partials, BLOCK_TOKENS: tl.constexpr, BLOCK_WIDTH: tl.constexpr):
    COUNT: tl.constexpr = streams.previous.shape[1]
    WIDTH: tl.constexpr = streams.previous.shape[2]
    LOGIT_COUNT: tl.constexpr = COUNT * (COUNT + 2)
    SPLIT_WIDTH: tl.constexpr = WIDTH // partials.shape[1]
    DEPTH: tl.constexpr = COUNT * BLOCK_WIDTH
    tokens = (tl.program_id(1) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)).to(tl.int64)
    logits, depths = tl.arange(0, partials.shape[2])[None, :], tl.arange(0, DEPTH)[:, None]
    # Blocks are [tokens, streams, columns].
    block_tokens, targets = tokens[:, None, None], tl.arange(0, COUNT)[None, :, None]
    is_valid = block_tokens < partials.shape[0]
    if merged is not ABSENT:
        post = tl.load(streams.post.pointer + block_tokens * COUNT + targets, mask=is_valid, other=0.0)
        residual = ()
        for source in tl.static_range(COUNT):
            pointers = streams.residual.pointer + (block_tokens * COUNT + source) * COUNT + targets
            residual += (tl.load(pointers, mask=is_valid, other=0.0),)
    products = tl.zeros([BLOCK_TOKENS, partials.shape[2]], tl.float32)
    squares = tl.zeros([BLOCK_TOKENS, COUNT], tl.float32)
    for step in range(SPLIT_WIDTH // BLOCK_WIDTH):
        start = tl.program_id(0) * SPLIT_WIDTH + step * BLOCK_WIDTH
        columns = start + tl.arange(0, BLOCK_WIDTH)[None, None, :]
        offsets = block_tokens * (COUNT * WIDTH) + columns
        if merged is ABSENT:
            block = tl.load(streams.previous.pointer + offsets + targets * WIDTH, mask=is_valid, other=0.0)
        else:
            total = post * tl.load(streams.output.pointer + block_tokens * WIDTH + columns, mask=is_valid, other=0.0)
            for source in tl.static_range(COUNT):
                previous = tl.load(streams.previous.pointer + offsets + source * WIDTH, mask=is_valid, other=0.0)
                total += residual[source] * previous.to(tl.float32)
            block = total if merged.pointer.dtype.element_ty == tl.float32 else compute_once(total.to(tl.bfloat16))
            tl.store(merged.pointer + offsets + targets * WIDTH, block, mask=is_valid)
        squares += tl.sum(block.to(tl.float32) * block.to(tl.float32), 2)
        weight_offsets = (logits * COUNT + depths // BLOCK_WIDTH) * WIDTH + start + depths % BLOCK_WIDTH
        weights = tl.load(gate.weight.pointer + weight_offsets, mask=logits < LOGIT_COUNT, other=0.0)
        products = _multiply_float32(tl.reshape(block, [BLOCK_TOKENS, DEPTH]), weights, products)
    results = tl.where(logits == LOGIT_COUNT, tl.sum(squares, 1)[:, None], products)
    result_offsets = (tokens[:, None] * partials.shape[1] + tl.program_id(0)) * partials.shape[2] + logits
    tl.store(partials.pointer + result_offsets, results, mask=tokens[:, None] < partials.shape[0])


@triton.jit
def _multiply_float32(x, weights, accumulator):
    """A matmul on tensor cores that keeps the precision of float32 `weights`."""
    if x.dtype == tl.float32:
        accumulator = tl.dot(x, weights, accumulator, input_precision="tf32x3")
    else:
        for _ in tl.static_range(3):  # a float32 is the sum of three bf16 values
            term = (weights.to(tl.int32, bitcast=True) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
            accumulator = tl.dot(x, term, accumulator)
            weights -= term.to(tl.float32)
    return accumulator


@triton.jit
def _sum_partials(partials, token, columns):
    splits = tl.arange(0, triton.next_power_of_2(partials.shape[1]))[:, None]
    pointers = partials.pointer + (token * partials.shape[1] + splits) * partials.shape[2] + columns[None, :]
    return tl.sum(tl.load(pointers, mask=splits < partials.shape[1], other=0.0), 0)


@triton.jit
def _load_logits(partials, gate, token, inverse_rms, MAPPING: tl.constexpr, START: tl.constexpr, SIZE: tl.constexpr):
    columns = START + tl.arange(0, SIZE)
    scale = inverse_rms * tl.load(gate.scales.pointer + MAPPING)
    return _sum_partials(partials, token, columns) * scale + tl.load(gate.biases.pointer + columns)


@triton.jit
def stream_mix_kernel(streams, partials, gate, norm, x, post, residual, ITERATIONS: tl.constexpr, EPS: tl.constexpr):
    """Two programs for each token: one computes the sublayer's input, while the other runs Sinkhorn's algorithm."""
    COUNT: tl.constexpr = streams.shape[1]
    WIDTH: tl.constexpr = streams.shape[2]
    token = (tl.program_id(0) // 2).to(tl.int64)
    square_sum = _sum_partials(partials, token, COUNT * (COUNT + 2) + tl.arange(0, 1))
    inverse_rms = tl.rsqrt(square_sum / (COUNT * WIDTH) + norm.eps)
    indices = tl.arange(0, COUNT)
    if tl.program_id(0) % 2 == 0:
        pre = tl.sigmoid(_load_logits(partials, gate, token, inverse_rms, 0, 0, COUNT)) + EPS
        columns = tl.arange(0, triton.next_power_of_2(WIDTH))[None, :]
        total = tl.zeros(columns.shape, tl.float32)
        for stream in tl.static_range(COUNT):
            block = tl.load(
                streams.pointer + (token * COUNT + stream) * WIDTH + columns, mask=columns < WIDTH, other=0.0
            )
            total += block.to(tl.float32) * tl.sum(tl.where(indices == stream, pre, 0.0))
        tl.store(x.pointer + token * WIDTH + columns, apply_norm(total, norm), mask=columns < WIDTH)
    else:
        post_logits = _load_logits(partials, gate, token, inverse_rms, 1, COUNT, COUNT)
        tl.store(post.pointer + token * COUNT + indices, 2 * tl.sigmoid(post_logits))
        logits = tl.reshape(
            _load_logits(partials, gate, token, inverse_rms, 2, 2 * COUNT, COUNT * COUNT), [COUNT, COUNT]
        )
        matrix = tl.exp(logits - tl.max(logits, 1)[:, None])
        matrix = matrix / tl.sum(matrix, 1)[:, None] + EPS
        matrix /= tl.sum(matrix, 0)[None, :] + EPS
        for _ in range(1, ITERATIONS):
            matrix /= tl.sum(matrix, 1)[:, None] + EPS
            matrix /= tl.sum(matrix, 0)[None, :] + EPS
        tl.store(residual.pointer + (token * COUNT + indices[:, None]) * COUNT + indices[None, :], matrix)
