import jax
import jax.numpy as jnp
from jax import Array, lax

from dsjax.config import MoeConfig


def route_tokens(
    logits: Array, tokens: Array, bias: Array | None, hash_table: Array | None, *, config: MoeConfig
) -> tuple[Array, Array]:
    scores = jax.nn.sigmoid(logits) if config.scoring == "sigmoid" else jnp.sqrt(jax.nn.softplus(logits))
    if hash_table is None:
        assert bias is not None
        topk_ids = _select_experts(scores + bias, config)
    else:
        topk_ids = hash_table.at[tokens].get(mode="clip", wrap_negative_indices=False)
    weights = jnp.take_along_axis(scores, topk_ids, axis=1)
    if config.normalize:
        weights /= weights.sum(axis=1, keepdims=True) + 1e-20
    return jnp.where(tokens[:, None] >= 0, topk_ids, -1), weights * config.scale


def _select_experts(scores: Array, config: MoeConfig) -> Array:
    if config.groups > 1:  # groups are ranked by the sum of their two highest scores
        grouped = scores.reshape(len(scores), config.groups, -1)
        _, top_groups = lax.top_k(lax.top_k(grouped, 2)[0].sum(axis=-1), config.chosen_groups)
        is_allowed = (top_groups[..., None] == jnp.arange(config.groups)).any(axis=1)
        scores = jnp.where(is_allowed[..., None], grouped, -jnp.inf).reshape(scores.shape)
    return lax.top_k(scores, config.chosen)[1]
