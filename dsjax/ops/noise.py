"""Random arrays that are made where they are used, for checks and benchmarks.

They come from a hash of each element's index. That fuses into one pass, where JAX's generator would make temporaries
several times the size of an expert stack.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from dsjax.ops.formats import Rows, Weight, to_bits

_FP4_RMS = 2.93  # of the sixteen codes


def _bits(seed: Array | int, shape: tuple[int, ...]) -> Array:
    state = jnp.asarray(seed).astype(jnp.uint32)
    for axis in range(len(shape)):
        state = state * jnp.uint32(0x9E3779B1) + lax.broadcasted_iota(jnp.uint32, shape, axis)
        for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
            state = (state ^ state >> shift) * jnp.uint32(factor)
    return state


@functools.partial(jax.jit, static_argnames=("shape", "below"))
def integers(seed: Array | int, shape: tuple[int, ...], below: int) -> Array:
    return (_bits(seed, shape) % below).astype(jnp.int32)


@functools.partial(jax.jit, static_argnames=("shape", "dtype"))
def floats(seed: Array | int, shape: tuple[int, ...], dtype: Any = jnp.float32) -> Array:
    """Uniform, with a mean of 0 and a variance of 1."""
    return (_bits(seed, shape).view(jnp.int32) * (math.sqrt(3) / 2**31)).astype(dtype)


def weight(seed: int, like: Weight, width: int | None = None) -> Weight:
    """Matrices in the shapes and format of `like`. Products over `width` inputs keep their input's scale."""
    shapes = tuple(array.shape for array in like if array is not None)
    return _weight(seed, shapes, like.values.dtype, width or like.shape[-1])


@functools.partial(jax.jit, static_argnames=("shapes", "dtype", "width"))
def _weight(seed: Array, shapes: tuple[tuple[int, ...], ...], dtype: Any, width: int) -> Weight:
    if dtype == jnp.uint8:
        exponent = round(127 - math.log2(_FP4_RMS * math.sqrt(width)))
        exponents = exponent - 1 + (integers(seed + 1, shapes[1], 3) > 0)
        return Weight(_bits(seed, shapes[0]).astype(dtype), exponents.astype(dtype))
    if dtype == jnp.int8:
        codes = (floats(seed, shapes[0]) * 256).astype(jnp.float8_e4m3fn).view(dtype)
        return Weight(codes, (1 + floats(seed + 1, shapes[1]) / 4) / (256 * math.sqrt(width)))
    values = floats(seed, shapes[0]) / math.sqrt(width)
    return Weight(to_bits(values.astype(jnp.bfloat16)) if dtype == jnp.uint16 else values)


def rows(seed: Array | int, like: Rows) -> Rows:
    """Cached rows in the shapes and format of `like`."""
    *leading, width = like.plain.shape
    made = like.encode(floats(seed, (math.prod(leading), width + (0 if like.codes is None else like.codes.shape[-1]))))
    return made.map(lambda part: part.reshape(*leading, part.shape[-1]))
