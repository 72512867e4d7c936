"""Dense matmuls on packed weights."""

import functools

import jax
from jax import Array
from jaxtyping import Float

from dsjax.ops.dispatch import Backend, dispatch_op
from dsjax.ops.formats import Weight
from dsjax.ops.linear.reference import Projection

__all__ = ["Projection", "apply_linear", "project"]


@functools.partial(jax.jit, static_argnames="backend")
def project(x: Float[Array, "T *E K"], *projections: Projection, backend: Backend) -> tuple[Array, ...]:
    """Returns [T, N] for each projection, or [T, E, N] if `x` and the weights have E groups. A GPU launches once."""
    return dispatch_op("project", backend, x, projections)


def apply_linear(x: Float[Array, "T *E K"], weight: Weight, *, backend: Backend) -> Float[Array, "T *E N"]:
    """Returns `x @ weight.T` in float32."""
    return project(x, Projection((weight,)), backend=backend)[0]
