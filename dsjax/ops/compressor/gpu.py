from typing import Any

import triton
import triton.language as tl
from jax import Array

from dsjax.ops.formats import Rows
from dsjax.ops.gpu.config import GpuConfig
from dsjax.ops.gpu.entries import get_entry_pointers, store_entries
from dsjax.ops.gpu.launch import launch_kernel
from dsjax.ops.gpu.vectors import apply_norm, apply_rotation, supports_rotation
from dsjax.ops.norm import Norm, Rotation
from dsjax.ops.rows import Recent

_BLOCK_TOKENS = 8


def is_supported(recent: Recent, group_ends: Array, bias: Array, norm: Norm, rotation: Rotation, *_: Any) -> bool:
    return recent.sources.shape[1] % _BLOCK_TOKENS == 0 and supports_rotation(rotation)


def compress_entries(
    recent: Recent,
    group_ends: Array,
    bias: Array,
    norm: Norm,
    rotation: Rotation,
    pool: Rows,
    indices: Array,
    *,
    gpu: GpuConfig,
) -> Rows:
    return launch_kernel(
        compressor_kernel,
        (recent, group_ends, bias, norm, rotation, pool, indices),
        (pool,),
        grid=(len(group_ends),),
        gpu=gpu,
        RATIO=len(bias),
        BLOCK_TOKENS=_BLOCK_TOKENS,
        BLOCK_WIDTH=max(64, triton.next_power_of_2(norm.width)),
    )[0]


@triton.jit
def compressor_kernel(
    recent,
    group_ends,
    bias,
    norm,
    rotation,
    old_pool,
    indices,
    pool,
    RATIO: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
):
    SPAN: tl.constexpr = recent.sources.shape[1]
    GATE_OFFSET: tl.constexpr = bias.shape[1]
    token = tl.load(group_ends.pointer + tl.program_id(0))
    if token >= 0:
        columns = tl.arange(0, BLOCK_WIDTH)[None, :]
        running_max = tl.full([BLOCK_WIDTH], -1e30, tl.float32)
        running_sum = tl.zeros([BLOCK_WIDTH], tl.float32)
        accumulator = tl.zeros([BLOCK_WIDTH], tl.float32)
        for start in range(0, SPAN, BLOCK_TOKENS):
            offsets = start + tl.arange(0, BLOCK_TOKENS)
            sources = tl.load(recent.sources.pointer + token * SPAN + offsets)
            channels = (offsets // RATIO * norm.width)[:, None] + columns
            pointers = get_entry_pointers(recent.ring, recent.fresh, 0, sources)[:, None] + channels
            mask = (sources >= 0)[:, None] & (columns < norm.width)
            gates = tl.load(pointers + GATE_OFFSET, mask=mask, other=-1e30)
            gates += tl.load(bias.pointer + (offsets % RATIO * GATE_OFFSET)[:, None] + channels, mask=mask, other=0.0)
            new_max = tl.maximum(running_max, tl.max(gates, 0))
            weights, decay = tl.exp(gates - new_max[None, :]), tl.exp(running_max - new_max)
            running_sum = running_sum * decay + tl.sum(weights, 0)
            accumulator = accumulator * decay + tl.sum(weights * tl.load(pointers, mask=mask, other=0.0), 0)
            running_max = new_max
        group = tl.program_id(0) + tl.arange(0, 1)
        entry = apply_rotation(apply_norm((accumulator / running_sum)[None, :], norm), rotation, group)
        store_entries(pool, tl.load(indices.pointer + group), entry)
