"""The threshold behind the sampler's top-k and top-p."""

import functools

import jax
from jax import Array
from jaxtyping import Float

from dsjax.ops.dispatch import Backend, dispatch_op


@functools.partial(jax.jit, static_argnames=("by_mass", "backend"))
def find_threshold(
    weights: Float[Array, "T V"], targets: Float[Array, " T"], *, by_mass: bool, backend: Backend
) -> Float[Array, " T"]:
    """Returns the largest value up to 1 such that the count, or the sum, of the `weights` at or above it is at least
    the target, or else 0. `weights` are from 0 to 1.
    """
    return dispatch_op("find_threshold", backend, weights, targets, by_mass=by_mass)
