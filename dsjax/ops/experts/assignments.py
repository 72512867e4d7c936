"""Sorts and sums assignments. An assignment is one of a token's K experts, identified by its index in [T * K]."""

import functools

import jax.numpy as jnp
from jax import Array, lax


def count_below(values: Array, bound_count: int) -> Array:
    """Returns how many of `values` are below each of 0 to `bound_count` - 1."""
    return jnp.sum(values < jnp.arange(bound_count)[:, None], axis=1, dtype=jnp.int32)


def sort_by_expert(topk_ids: Array, expert_count: int) -> tuple[Array, Array]:
    """Returns the assignments in order of expert, and the index [E + 1] at which each expert's begin."""
    keys = jnp.where(topk_ids < 0, expert_count, topk_ids).ravel()
    keys, order = lax.sort_key_val(keys, jnp.arange(topk_ids.size, dtype=jnp.int32))
    return order, count_below(keys, expert_count + 1)


def sum_assignments(outputs: Array, topk_ids: Array, expert_count: int) -> Array:
    """Sums `outputs` [T * K, D] by token, skipping the undefined rows of ids outside 0 to `expert_count` - 1.

    It adds slices, since XLA fuses those with the operations that follow, and would not fuse a reduction.
    """
    outputs, is_local = outputs.reshape(*topk_ids.shape, -1), (topk_ids >= 0) & (topk_ids < expert_count)
    terms = (jnp.where(is_local[:, k, None], outputs[:, k].astype(jnp.float32), 0) for k in range(topk_ids.shape[1]))
    return functools.reduce(jnp.add, terms)
