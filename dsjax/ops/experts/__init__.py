"""The routed experts: each token through the SwiGLUs that the router selected."""

import functools

import jax
from jax import Array
from jaxtyping import Float, Int

from dsjax.ops.dispatch import Backend, dispatch_op
from dsjax.ops.experts.reference import Experts

__all__ = ["Experts", "apply_routed_experts"]


@functools.partial(jax.jit, static_argnames=("limit", "backend"))
def apply_routed_experts(
    x: Float[Array, "T D"],
    topk_ids: Int[Array, "T K"],
    topk_weights: Float[Array, "T K"],
    experts: Experts,
    first_expert: Int[Array, ""] | int = 0,
    *,
    limit: float | None,
    backend: Backend,
) -> Float[Array, "T D"]:
    """Returns the weighted sum of each token's experts, in float32. `experts` has the ids from `first_expert` on.

    Any other id, such as padding or another device's expert, adds nothing and costs nothing.
    """
    return dispatch_op("apply_routed_experts", backend, x, topk_ids, topk_weights, experts, first_expert, limit=limit)
