"""The router's selection of each token's experts."""

import functools

import jax
from jax import Array
from jaxtyping import Float, Int

from dsjax.config import MoeConfig
from dsjax.ops.dispatch import Backend, dispatch_op


@functools.partial(jax.jit, static_argnames=("config", "backend"))
def route_tokens(
    logits: Float[Array, "T E"],
    tokens: Int[Array, " T"],
    bias: Float[Array, " E"] | None,
    hash_table: Int[Array, "V K"] | None,
    *,
    config: MoeConfig,
    backend: Backend,
) -> tuple[Int[Array, "T K"], Float[Array, "T K"]]:
    """Returns the expert ids, which are -1 for a negative token, and their weights.

    The ids come from `hash_table` if it is given, and otherwise from the scores plus `bias`, where the lowest id wins a
    tie. The weights come from the scores alone.
    """
    return dispatch_op("route_tokens", backend, logits, tokens, bias, hash_table, config=config)
