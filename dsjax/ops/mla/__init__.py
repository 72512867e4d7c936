"""Multi-head latent attention, in two orders of the same matmuls.

Absorbed, the up-projections move to the queries and the outputs, and every pair of a token and an entry costs the
latent's width. Expanded, each entry first becomes keys and values for every head, and a pair costs only a head's width.
"""

import functools

import jax
from jax import Array
from jaxtyping import Float

from dsjax.ops.attention import AttentionForm
from dsjax.ops.dispatch import Backend, dispatch_op
from dsjax.ops.formats import Weight
from dsjax.ops.rows import History


@functools.partial(jax.jit, static_argnames=("scale", "backend", "form"))
def compute_latent_attention(
    queries: Float[Array, "T H content+rotary"],
    to_keys: Weight,
    to_values: Weight,
    history: History,
    *,
    scale: float,
    backend: Backend,
    form: AttentionForm = "auto",
) -> Float[Array, "T H value"]:
    """An entry is a latent and then a rotary key. `to_keys` is [H, latent, content], `to_values` [H, value, latent]."""
    return dispatch_op(
        "compute_latent_attention", backend, queries, to_keys, to_values, history, scale=scale, form=form
    )
