"""Manifold-constrained hyper-connections: how a sublayer reads the residual streams, and how it writes them back."""

import functools

import jax
from jax import Array
from jaxtyping import Float

from dsjax.ops.dispatch import Backend, dispatch_op
from dsjax.ops.hyper_connection.reference import Gate, Streams
from dsjax.ops.norm import Norm

__all__ = ["Gate", "Streams", "mix_streams"]


@functools.partial(jax.jit, static_argnames=("iterations", "eps", "backend"))
@jax.named_scope("mixing")
def mix_streams(
    streams: Streams, gate: Gate, norm: Norm, *, iterations: int, eps: float, backend: Backend
) -> tuple[Float[Array, "T D"], Streams]:
    """Returns a sublayer's input after `norm`, and the streams with that sublayer's mappings but without its output.

    The gate's 2 C + C * C logits give the pre, post and residual mappings. `iterations` of Sinkhorn's algorithm make
    the residual mapping doubly stochastic.
    """
    return dispatch_op("mix_streams", backend, streams, gate, norm, iterations=iterations, eps=eps)
