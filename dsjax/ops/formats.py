"""How numbers are stored.

Weights and cache pools hold narrow floats as integers of the same size. XLA's CPU compiler widens a
whole bf16 or FP8 array that enters a loop or is written in place, and leaves integers alone.
"""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from dsjax.errors import InputError

FP4_GROUP = 32
FP8_BLOCK = 128
CACHE_GROUP = 64
_FORMATS: dict[str, Any] = {"uint8": "FP4", "int8": "FP8", "uint16": "bf16", "float32": "float32"}


def storage_dtype(dtype: DTypeLike) -> jnp.dtype:
    return jnp.dtype(jnp.uint16 if dtype == jnp.bfloat16 else dtype)


def to_bits(x: Array) -> Array:
    return x.view(storage_dtype(x.dtype))


def from_bits(x: Array) -> Array:
    return x.view(jnp.bfloat16) if x.dtype == jnp.uint16 else x


@jax.custom_jvp
def _without_gradient(x: Array) -> Array:
    """For numbers that become bits, through which a gradient would silently be zero."""
    return x


@_without_gradient.defjvp
def _refuse_gradient(*_: object) -> NoReturn:
    raise InputError(
        'no gradient passes through a rounded cache; use dsjax.capture, or load with cache_dtype="float32"'
    )


class Rows(NamedTuple):
    """Cached rows [..., D]. In an FP8 cache the leading numbers are E4M3, rounded as DeepSeek rounds V4's."""

    plain: Array  # float32 or bf16 bits: the whole row, or what follows the codes
    codes: Array | None = None  # int8
    exponents: Array | None = None  # an E8M0 scale for every 64 codes

    def map(self, function: Callable[..., Array], *others: "Rows") -> "Rows":
        return jax.tree.map(function, self, *others)

    def flat(self) -> "Rows":
        return self.map(lambda part: part.reshape(math.prod(part.shape[:-1]), part.shape[-1]))

    def write(self, indices: Array, entries: "Rows") -> "Rows":
        """Stores `entries` in a pool [pages or slots, entries, D] at flat `indices`, skipping negative ones."""
        outer, inner = jnp.divmod(indices, self.plain.shape[1])
        return self.map(
            lambda part, new: part.at[outer, inner].set(new, mode="drop", wrap_negative_indices=False), entries
        )

    def encode(self, x: Array) -> "Rows":
        """Rounds floats to the form of these rows."""
        width, x = x.shape[-1] - self.plain.shape[-1], x if self.plain.dtype == jnp.float32 else _without_gradient(x)
        plain = to_bits(x[..., width:].astype(jnp.bfloat16 if self.plain.dtype == jnp.uint16 else self.plain.dtype))
        if self.codes is None:
            return Rows(plain)
        padded = jnp.pad(jnp.abs(x[:, :width]), ((0, 0), (0, -width % CACHE_GROUP)))
        least = jnp.maximum(padded.reshape(len(x), -1, CACHE_GROUP).max(axis=-1), 1e-4) / 448
        exponents = ((least.view(jnp.uint32) + 0x7FFFFF) >> 23).astype(jnp.uint8)  # the next power of two
        codes = (x[:, :width] / _spread(exponents, width)).astype(jnp.float8_e4m3fn)
        return Rows(plain, codes.view(jnp.int8), exponents)

    def widen(self, dtype: DTypeLike) -> Array:
        plain = from_bits(self.plain).astype(dtype)
        if self.codes is None or self.exponents is None:
            return plain
        values = from_fp8(self.codes) * _spread(self.exponents, self.codes.shape[-1])
        return jnp.concatenate([values.astype(dtype), plain], axis=-1)


def _spread(exponents: Array, width: int) -> Array:
    return jnp.repeat(from_e8m0(exponents), CACHE_GROUP, axis=-1)[..., :width]


class Weight(NamedTuple):
    """Matrices [..., N, K] in their published values. The dtype of `values` names the format.

    float32, uint16 (bf16): no scales.
    int8 (FP8 E4M3): a float32 scale for each block. The two shapes give the size of a block.
    uint8 (FP4 E2M1): [..., N, K / 2], low nibble first, with an E8M0 exponent for every 32 inputs.
    """

    values: Array
    scales: Array | None = None

    @property
    def format(self) -> Literal["FP4", "FP8", "bf16", "float32"]:
        return _FORMATS[self.values.dtype.name]

    @property
    def shape(self) -> tuple[int, ...]:
        *leading, stored = self.values.shape
        return (*leading, 2 * stored if self.format == "FP4" else stored)

    def as_stack(self) -> "Weight":
        """Returns [E, N, K], with E = 1 for a single matrix."""
        return jax.tree.map(lambda array: array.reshape(-1, *array.shape[-2:]), self)

    def widen(self, dtype: DTypeLike) -> Array:
        if self.scales is None:
            return from_bits(self.values).astype(dtype)
        if self.format == "FP4":
            values = _from_fp4(jnp.stack([self.values & 15, self.values >> 4], axis=-1))
            scales = from_e8m0(self.scales)
        else:
            values, scales = from_fp8(self.values), self.scales
        *leading, rows, columns = scales.shape
        blocks = values.reshape(*leading, rows, self.shape[-2] // rows, columns, -1)
        return (blocks * scales[..., :, None, :, None]).reshape(self.shape).astype(dtype)


def from_e8m0(exponents: Array) -> Array:
    return (exponents.astype(jnp.uint32) << 23).view(jnp.float32)


def from_fp8(codes: Array) -> Array:
    return codes.view(jnp.float8_e4m3fn).astype(jnp.float32)


def _from_fp4(codes: Array) -> Array:
    """By bit moves, since only the newest accelerators can convert FP4."""
    codes = codes.astype(jnp.uint32)
    magnitude = codes & 7
    bits = jnp.where(magnitude < 2, magnitude * (126 << 23), (magnitude + 252) << 22)
    return (bits | (codes >> 3) << 31).view(jnp.float32)


def contract(subscripts: str, x: Array, y: Array) -> Array:
    """An einsum that sums in float32, and does not let an accelerator round float32 operands."""
    precision = lax.Precision.HIGHEST if x.dtype == jnp.float32 else None
    return jnp.einsum(subscripts, x, y, precision=precision, preferred_element_type=jnp.float32)


def inverse_rms(x: Array, eps: float) -> Array:
    return lax.rsqrt(jnp.mean(jnp.square(x.astype(jnp.float32)), axis=-1, keepdims=True) + eps)
