from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from dsjax.ops.formats import Rows
from dsjax.ops.norm.reference import Norm, Rotation, VectorTransform, apply_transform
from dsjax.ops.rows import Recent


def pool_groups(recent: Recent, group_ends: Array, bias: Array) -> Array:
    entries, is_valid = recent._replace(sources=recent.sources[group_ends]).gather(jnp.float32)
    ratio, span = len(bias), entries.shape[1]
    values, gates = jnp.split(entries, 2, axis=-1)
    gates = jnp.where(is_valid[..., None], gates + jnp.tile(bias, (span // ratio, 1)), -1e30)
    if span > ratio:
        half, is_previous_group = values.shape[-1] // 2, jnp.arange(span)[:, None] < ratio
        values, gates = (jnp.where(is_previous_group, x[..., :half], x[..., half:]) for x in (values, gates))
    weights = jnp.exp(gates - lax.stop_gradient(gates.max(axis=1, keepdims=True)))
    return jnp.sum(values * weights, axis=1) / jnp.sum(weights, axis=1)


def compress_entries(
    recent: Recent,
    group_ends: Array,
    bias: Array,
    norm: Norm,
    rotation: Rotation,
    pool: Rows,
    indices: Array,
    pool_groups: Callable[[Recent, Array, Array], Array] = pool_groups,
) -> Rows:
    pooled = pool_groups(recent, group_ends, bias)
    return apply_transform(VectorTransform(pooled, None, norm, rotation, pool, indices), jnp.float32)
