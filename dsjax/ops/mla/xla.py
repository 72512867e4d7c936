import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from dsjax.ops.attention import NO_SINK, AttentionForm
from dsjax.ops.attention.xla import Softmax
from dsjax.ops.dispatch import XLA
from dsjax.ops.formats import Weight, contract
from dsjax.ops.mla import reference
from dsjax.ops.rows import History

_SCORES = 1 << 25  # the most in a tile of expanded rows


def compute_latent_attention(
    queries: Array, to_keys: Weight, to_values: Weight, history: History, *, scale: float, form: AttentionForm
) -> Array:
    """Expands the entries for a step of one request, if that takes fewer multiplications."""
    operands: Any = queries, to_keys, to_values, history
    absorbed = functools.partial(reference.compute_latent_attention, scale=scale, form=form, backend=XLA)
    (token_count, _, query_width), (_, latent, key), value = queries.shape, to_keys.shape, to_values.shape[1]
    # Multiplications for each head. Expanded pairs are computed and then masked, both causally and by the top-k.
    projection_cost = latent * (key + value)
    absorbed_pair_cost, expanded_pair_cost = 2 * latent + query_width - key, query_width + value
    is_long = token_count > len(history.page_table)
    is_long &= token_count * (absorbed_pair_cost - expanded_pair_cost) > projection_cost
    if not (form == "expanded" or (form == "auto" and is_long)):
        return absorbed(*operands)
    expanded_cost = 1.0 * history.masked().seen.max() * (projection_cost + token_count * expanded_pair_cost)
    absorbed_cost = (
        1.0 * jnp.sum(history.seen > 0) * projection_cost + history.seen.sum(dtype=float) * absorbed_pair_cost
    )
    is_expanded = history.is_one_request & ((expanded_cost < absorbed_cost) | (form == "expanded"))
    return lax.cond(is_expanded, functools.partial(_attend_expanded, scale=scale), absorbed, *operands)


@jax.named_scope("attention")
def _attend_expanded(queries: Array, to_keys: Weight, to_values: Weight, history: History, *, scale: float) -> Array:
    """For the tokens of one request, a tile of its rows at a time."""
    (tokens, heads, _), dtype, history = queries.shape, queries.dtype, history.masked()
    step, up_keys, up_values = (
        128 * min(8, max(1, _SCORES // (128 * tokens * heads))),
        *(w.widen(dtype) for w in (to_keys, to_values)),
    )

    def body(index: Array, state: Softmax) -> Softmax:
        rows, valid = history.gather(index * step, step, dtype, shared=True)
        latents, rotary = jnp.split(rows, [to_keys.shape[1]], axis=-1)
        keys = jnp.concatenate(
            [contract("nl,hld->hnd", latents, up_keys).astype(dtype), rotary[None].repeat(heads, 0)], -1
        )
        scores = jnp.where(valid[:, None], scale * contract("thd,hnd->thn", queries, keys), -jnp.inf)
        return state.add(scores, contract("nl,hdl->hnd", latents, up_values).astype(dtype), "hnd")

    zeros = jnp.zeros((tokens, heads, to_values.shape[1]), jnp.float32)
    nothing = Softmax(zeros[..., 0] + NO_SINK, zeros[..., 0], zeros)
    return lax.fori_loop(0, -(-history.seen.max() // step), body, nothing).result(NO_SINK).astype(dtype)
