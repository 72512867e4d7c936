import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dsjax.ops.formats import Weight, inverse_rms
from dsjax.ops.linear.reference import multiply
from dsjax.ops.norm.reference import Norm, apply_norm

type Multiply = Callable[[Array, Weight], Array]


class Gate(NamedTuple):
    """Computes N logits from all streams: C for the pre mapping, then C for post and C * C for residual, if any."""

    weight: Array  # [N, C * D]
    scales: Array  # one for each mapping
    biases: Array  # [N]


class Streams(NamedTuple):
    """The residual streams. The last sublayer's output is added by their next reader, which saves a pass."""

    previous: Array  # [T, C, D] before that sublayer
    post: Any = None  # [T, C]: how much of the output each stream gets
    residual: Any = None  # [T, from C, to C]
    output: Any = None  # [T, D]

    @jax.named_scope("mixing")
    def merge(self) -> Array:
        """Returns the streams [T, C, D] after the sublayer."""
        if self.output is None:
            return self.previous
        merged = self.post[..., None] * self.output[:, None] + sum_streams(self.previous, self.residual)
        return lax.optimization_barrier(merged.astype(self.previous.dtype))  # or a GPU would keep them in float32


def sum_streams(streams: Array, weights: Array) -> Array:
    """Returns the sum [T, ..., D] of `streams` [T, C, D], weighted by `weights` [T, C, ...]. Slices let XLA fuse it."""
    shape = (len(streams), *(1,) * (weights.ndim - 2), -1)
    terms = (weights[:, c, ..., None] * streams[:, c].reshape(shape) for c in range(streams.shape[1]))
    return functools.reduce(jnp.add, terms)


def compute_logits(streams: Array, gate: Gate, norm_eps: float, multiply: Multiply = multiply) -> Array:
    flat, mappings = streams.reshape(len(streams), -1), np.minimum(np.arange(len(gate.biases)) // streams.shape[1], 2)
    return multiply(flat, Weight(gate.weight)) * inverse_rms(flat, norm_eps) * gate.scales[mappings] + gate.biases


def apply_pre_mapping(streams: Array, logits: Array, eps: float) -> Array:
    return sum_streams(streams, jax.nn.sigmoid(logits) + eps)


def mix_streams(
    streams: Streams, gate: Gate, norm: Norm, *, iterations: int, eps: float, multiply: Multiply = multiply
) -> tuple[Array, Streams]:
    merged = streams.merge()
    count = merged.shape[1]
    pre, post, residual = jnp.split(compute_logits(merged, gate, norm.eps, multiply), [count, 2 * count], axis=1)

    def normalize(matrix: Array, axis: int) -> Array:
        return matrix / (matrix.sum(axis, keepdims=True) + eps)

    residual = normalize(jax.nn.softmax(residual.reshape(-1, count, count)) + eps, 1)
    residual = lax.fori_loop(1, iterations, lambda _, matrix: normalize(normalize(matrix, 2), 1), residual)
    x = apply_norm(apply_pre_mapping(merged, pre, eps), norm).astype(merged.dtype)
    return x, Streams(merged, 2 * jax.nn.sigmoid(post), residual)
