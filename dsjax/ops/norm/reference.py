import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from dsjax.ops.formats import Rows, inverse_rms


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Norm:
    """RMSNorm of a vector's first `width` elements, or LayerNorm if there is a `bias`."""

    width: int = jax.tree.static()
    eps: float = jax.tree.static()
    weight: Array | None = None
    bias: Array | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rotation:
    """RoPE on R elements from `start` on: `x * cos + partner * sin`, with `sin` negated for a pair's first."""

    cos: Array  # [T, R]
    sin: Array  # [T, R]
    start: int = jax.tree.static()
    pair_distance: int = jax.tree.static()  # 1 for interleaved pairs, or else R / 2


class VectorTransform(NamedTuple):
    """The optional steps, in order. The result is an array in the op's `dtype`, unless a field says otherwise."""

    x: Array  # [T, D] or [T, H, D]
    residual: Array | None = None  # added to `x`. The result is then (that sum in float32, the transformed sum)
    norm: Norm | None = None
    rotation: Rotation | None = None
    pool: Rows | None = None  # the result is KV entries [T, D] in this pool's format
    indices: Array | None = None  # [T] entries of `pool` to write, or -1. The result is then the updated pool


def apply_norm(x: Array, norm: Norm) -> Array:
    normed, rest = jnp.split(x.astype(jnp.float32), [norm.width], axis=-1)
    if norm.bias is not None:
        normed -= normed.mean(axis=-1, keepdims=True)
    normed *= inverse_rms(normed, norm.eps)
    normed = normed if norm.weight is None else normed * norm.weight
    normed = normed if norm.bias is None else normed + norm.bias
    return jnp.concatenate([normed, rest], axis=-1) if rest.size else normed


def apply_rotation(x: Array, rotation: Rotation) -> Array:
    """The other elements are rotated by zero, which makes this one pass over `x` with no slicing."""
    width, distance, axis = rotation.cos.shape[1], rotation.pair_distance, x.ndim - 1
    padding = ((0, 0), (rotation.start, x.shape[-1] - rotation.start - width))
    cos, sin = jnp.pad(rotation.cos, padding, constant_values=1), jnp.pad(rotation.sin, padding)
    later, earlier = (lax.pad(x, x.dtype.type(0), [(0, 0, 0)] * axis + [(-by, by, 0)]) for by in (distance, -distance))
    partner = jnp.where(np.pad(np.arange(width) // distance % 2 == 0, padding[1]), later, earlier)
    return x * jnp.expand_dims(cos, range(1, axis)) + partner * jnp.expand_dims(sin, range(1, axis))


def apply_transform(transform: VectorTransform, dtype: DTypeLike) -> Any:
    x = total = transform.x.astype(jnp.float32) + (0 if transform.residual is None else transform.residual)
    x = apply_norm(x, transform.norm) if transform.norm else x
    x = apply_rotation(x, transform.rotation) if transform.rotation else x
    if transform.pool is None:
        return x.astype(dtype) if transform.residual is None else (total, x.astype(dtype))
    entries = transform.pool.encode(x)
    return entries if transform.indices is None else transform.pool.write(transform.indices, entries)


def transform_vectors(transforms: Sequence[VectorTransform], *, dtype: DTypeLike) -> tuple[Any, ...]:
    return tuple(apply_transform(transform, dtype) for transform in transforms)
