"""Attention over gathered KV entries. All heads share one entry, which is the key and starts with the value."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float

from dsjax.ops.attention.reference import AttentionForm
from dsjax.ops.dispatch import Backend, dispatch_op
from dsjax.ops.norm import Rotation
from dsjax.ops.rows import History, Recent

__all__ = ["NO_SINK", "AttentionForm", "compute_sparse_attention"]

NO_SINK = -1e30  # finite, so that a token with no entries gives zeros and not NaN


@functools.partial(jax.jit, static_argnames=("scale", "value_width", "dtype", "backend", "form", "return_lse"))
@jax.named_scope("attention")
def compute_sparse_attention(
    queries: Float[Array, "T H D"],
    sinks: Float[Array, " H"],
    recent: Recent | None,
    history: History | None,
    rotation: Rotation | None = None,
    *,
    scale: float,
    value_width: int,
    dtype: DTypeLike = jnp.float32,
    backend: Backend,
    form: AttentionForm = "auto",
    return_lse: bool = False,
) -> Any:
    """One softmax for each query, over its recent entries, its history and its head's sink, which adds no value.

    Returns [T, H, value_width] in `dtype`, with `rotation` applied. With `return_lse` it also returns the
    float32 log-sum-exp [T, H] of the scores and the sink, by which outputs over disjoint entries can be merged.
    """
    options = {"scale": scale, "value_width": value_width, "dtype": dtype, "form": form, "return_lse": return_lse}
    return dispatch_op("compute_sparse_attention", backend, queries, sinks, recent, history, rotation, **options)
