"""The reference's bisection, in one program for each row.

It reads the whole row only until the weights in the remaining interval fit in registers, which takes a few passes.
"""

from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array

from dsjax.ops.gpu.config import GpuConfig
from dsjax.ops.gpu.launch import launch_kernel

_BLOCK_WEIGHTS = 8192


def is_supported(*_: Any, **__: Any) -> bool:
    return True


def find_threshold(weights: Array, targets: Array, *, by_mass: bool, gpu: GpuConfig) -> Array:
    block = min(_BLOCK_WEIGHTS, triton.next_power_of_2(weights.shape[1]))
    return launch_kernel(
        threshold_kernel,
        (weights, targets),
        tuple(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in (targets.shape, (len(weights), block))),
        grid=(len(weights),),
        gpu=gpu,
        num_warps=16,
        BY_MASS=by_mass,
    )[0]


@triton.jit
def _get_masses(weights, threshold_bits, BY_MASS: tl.constexpr):
    return tl.where(weights.to(tl.int32, bitcast=True) >= threshold_bits, weights if BY_MASS else 1.0, 0.0)


@triton.jit
def threshold_kernel(weights, targets, thresholds, scratch, BY_MASS: tl.constexpr):
    SIZE: tl.constexpr = weights.shape[1]
    BLOCK: tl.constexpr = scratch.shape[1]
    row, offsets = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    row_weights, target = weights.pointer + row * SIZE + offsets, tl.load(targets.pointer + row)

    # The threshold is in [low, low + 2 * step), and `mass_above` belongs to the weights above that interval.
    low, step = tl.full([], 0, tl.int32), tl.full([], 1 << 29, tl.int32)
    count_from_low, count_above = tl.full([], SIZE, tl.int32), tl.full([], 0, tl.int32)
    mass_above = tl.full([], 0, tl.float32)
    while (step > 0) & (count_from_low - count_above > BLOCK):
        counts, masses = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
        for start in tl.range(0, SIZE, BLOCK, loop_unroll_factor=2):
            block = tl.load(row_weights + start, mask=start + offsets < SIZE, other=-1.0)
            counts += _get_masses(block, low + step, False)
            masses += _get_masses(block, low + step, BY_MASS)
        count, mass = tl.sum(counts).to(tl.int32), tl.sum(masses)
        if mass >= target:
            low, count_from_low = low + step, count
        else:
            count_above, mass_above = count, mass
        step >>= 1

    if step > 0:
        candidates, candidate_count = scratch.pointer + row * BLOCK, tl.full([], 0, tl.int32)
        for start in range(0, SIZE, BLOCK):
            block = tl.load(row_weights + start, mask=start + offsets < SIZE, other=-1.0)
            bits = block.to(tl.int32, bitcast=True)
            flags = ((bits >= low) & (bits < low + 2 * step)).to(tl.int32)
            tl.store(candidates + candidate_count + tl.cumsum(flags) - 1, block, mask=flags != 0)
            candidate_count += tl.sum(flags)
        tl.debug_barrier()
        resident = tl.load(candidates + offsets, mask=offsets < candidate_count, other=-1.0)
        while step > 0:
            low += tl.where(mass_above + tl.sum(_get_masses(resident, low + step, BY_MASS)) >= target, step, 0)
            step >>= 1
    tl.store(thresholds.pointer + row, tl.minimum(low.to(tl.float32, bitcast=True), 1.0))
