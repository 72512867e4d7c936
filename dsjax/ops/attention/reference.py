from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from dsjax.ops.formats import contract
from dsjax.ops.norm.reference import Rotation, apply_rotation
from dsjax.ops.rows import History, Recent, products

# "auto" chooses by shape among the next three, which give the same result. "dense" leaves out the indexer.
AttentionForm = Literal["auto", "gathered", "masked", "expanded", "dense"]


def compute_sparse_attention(
    queries: Array,
    sinks: Array,
    recent: Recent | None,
    history: History | None,
    rotation: Rotation | None,
    *,
    scale: float,
    value_width: int,
    dtype: DTypeLike,
    form: AttentionForm,
    return_lse: bool,
) -> Array | tuple[Array, Array]:
    entries, is_valid = gather_entries(recent, history, history.capacity if history else 0, queries.dtype)
    scores = compute_scores(queries, entries, is_valid, scale)
    with_sink = jnp.concatenate([scores, jnp.broadcast_to(sinks[:, None], (*scores.shape[:2], 1))], axis=-1)
    weights = jax.nn.softmax(with_sink)[..., :-1]
    values = contract("thn,tnd->thd", weights.astype(queries.dtype), entries[..., :value_width])
    output = finalize_output(values, rotation, dtype)
    return (output, jax.nn.logsumexp(with_sink, axis=-1)) if return_lse else output


def gather_entries(recent: Recent | None, history: History | None, count: int, dtype: DTypeLike) -> tuple[Array, Array]:
    """Returns each token's recent entries followed by the first `count` of its history, and which of them are valid."""
    parts = [] if recent is None else [recent.gather(dtype)]
    parts += [] if history is None else [history.gather(0, count, dtype)]
    entries, is_valid = (jnp.concatenate(arrays, axis=1) for arrays in zip(*parts, strict=True))
    return entries, is_valid


def compute_scores(queries: Array, entries: Array, is_valid: Array, scale: float) -> Array:
    return jnp.where(is_valid[:, None], scale * products(queries, entries), -jnp.inf)


def finalize_output(values: Array, rotation: Rotation | None, dtype: DTypeLike) -> Array:
    return (apply_rotation(values, rotation) if rotation else values).astype(dtype)
