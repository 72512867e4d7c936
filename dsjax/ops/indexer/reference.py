import jax
import jax.numpy as jnp
from jax import Array, lax

from dsjax.ops.rows import History, products

find_top_k = jax.named_scope("top-k")(lax.top_k)


def select_top_k_indices(queries: Array, weights: Array, keys: History, *, top_k: int) -> Array:
    entries, is_valid = keys.gather(0, max(keys.capacity, top_k), queries.dtype)
    scores, indices = find_top_k(compute_scores(queries, weights, entries, is_valid), top_k)
    return jnp.where(scores > -jnp.inf, indices, -1)


def compute_scores(queries: Array, weights: Array, entries: Array, is_valid: Array) -> Array:
    scores = jnp.sum(weights[..., None] * jax.nn.relu(products(queries, entries)), axis=1)
    return jnp.where(is_valid, jnp.where(scores == 0, 0, scores), -jnp.inf)  # top_k would rank -0.0 below 0.0


def make_dense_indices(entry_counts: Array, top_k: int) -> Array:
    """Returns the selection of tokens that have at most `top_k` entries."""
    indices = jnp.arange(top_k, dtype=jnp.int32)
    return jnp.where(indices < entry_counts[:, None], indices, -1)
