import jax.numpy as jnp
from jax import Array

from dsjax.ops.attention import NO_SINK, AttentionForm, compute_sparse_attention
from dsjax.ops.dispatch import REFERENCE, Backend
from dsjax.ops.formats import Weight
from dsjax.ops.linear import apply_linear
from dsjax.ops.rows import History


def compute_latent_attention(
    queries: Array,
    to_keys: Weight,
    to_values: Weight,
    history: History,
    *,
    scale: float,
    form: AttentionForm,
    backend: Backend = REFERENCE,
) -> Array:
    """The absorbed order, on the ops of `backend`."""
    content, rotary = jnp.split(queries, [to_keys.shape[2]], axis=-1)
    absorbed = jnp.concatenate([apply_linear(content, to_keys, backend=backend).astype(queries.dtype), rotary], axis=-1)
    sinks = jnp.full(queries.shape[1], NO_SINK, jnp.float32)
    latents = compute_sparse_attention(
        absorbed, sinks, None, history, scale=scale, value_width=to_keys.shape[1], backend=backend, form=form
    )
    return apply_linear(latents.astype(queries.dtype), to_values, backend=backend).astype(queries.dtype)
