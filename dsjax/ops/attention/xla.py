import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from dsjax.ops.attention.reference import AttentionForm, compute_scores, finalize_output, gather_entries
from dsjax.ops.control_flow import count_active_rows, map_tiles
from dsjax.ops.formats import contract, from_bits, to_bits
from dsjax.ops.norm import Rotation
from dsjax.ops.rows import History, Recent

_QUERIES, _ROWS, _BYTES = 64, 1024, 64 << 20  # the most in a tile: queries, rows of history for each, and their size


class Softmax(NamedTuple):
    """A softmax that has seen some of its rows."""

    peak: Array  # [T, H]
    total: Array  # [T, H]
    values: Array  # [T, H, D]

    @classmethod
    def of(cls, scores: Array, values: Array, subscripts: str, floor: Array) -> "Softmax":
        """Over these `scores` [T, H, N] alone, with a peak of at least `floor`."""
        peak = jnp.maximum(floor, scores.max(-1))
        weights = jnp.exp(scores - peak[..., None])
        return cls(peak, weights.sum(-1), contract(f"thn,{subscripts}->thd", weights.astype(values.dtype), values))

    def add(self, scores: Array, values: Array, subscripts: str) -> "Softmax":
        new = self.of(scores, values, subscripts, self.peak)
        kept = jnp.exp(self.peak - new.peak)
        return Softmax(new.peak, self.total * kept + new.total, self.values * kept[..., None] + new.values)

    def result(self, sinks: Array | float) -> Array:
        return self.values / (self.total + jnp.exp(sinks - self.peak))[..., None]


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
    history, masks = history.masked() if history and form == "masked" else history, form != "gathered"
    # A gathered row is moved about four times for each token, and a score in float32 about as often for each head.
    reach = history.capacity * (1 + queries[0, 0].nbytes // (4 * queries.shape[1])) if history and masks else 0
    most = _BYTES // queries[:_QUERIES, 0].nbytes // (1 if len(queries) <= _QUERIES else 2)
    step = min(_ROWS, max(1, most // 128) * 128, history.capacity) if history else 0

    def attend(queries: Array, recent: Recent | None, history: History | None, shared: bool = False) -> Array:
        def terms(rows: Array, valid: Array) -> tuple[Array, Array, str]:
            return compute_scores(queries, rows, valid, scale), rows[..., :value_width], "tnd"[-rows.ndim :]

        # Gathered history starts in the same products as the window. In most decode steps that leaves no loop.
        first = 0 if shared and recent else 1
        if history and shared and not recent:
            rows, valid = history.gather(0, step, queries.dtype, shared)
        else:
            rows, valid = gather_entries(recent, history if first else None, step, queries.dtype)
        # The barrier has the rows gathered and joined once, not once for each product.
        state = Softmax.of(*terms(lax.optimization_barrier(rows), valid), sinks)
        if history and history.capacity > first * step:

            def body(index: Array, state: Softmax) -> Softmax:
                return state.add(*terms(*history.gather(index * step, step, queries.dtype, shared)))

            state = lax.fori_loop(first, -(-history.seen.max() // step), body, state)
        if return_lse:
            lse = jnp.logaddexp(state.peak + jnp.log(state.total), sinks)
            return jnp.concatenate([state.result(sinks), lse[..., None]], axis=-1)
        return state.result(sinks)

    def attend_tile(bits: Array, sources: Array, by_token: tuple[Array, ...]) -> Array:
        compute = functools.partial(attend, from_bits(bits), recent and recent._replace(sources=sources))
        return history.for_tile(by_token, compute, reach) if history else compute(None)

    sees_rows = (recent is not None and recent.sources.max(axis=1) >= 0) | (history is not None and history.seen > 0)
    arrays = to_bits(queries), recent and recent.sources, history and history.by_token
    values = map_tiles(attend_tile, arrays, _QUERIES, count_active_rows(jnp.asarray(sees_rows)))
    output = finalize_output(values[..., :value_width], rotation, dtype)
    return (output, jnp.where(jnp.asarray(sees_rows)[:, None], values[..., -1], sinks)) if return_lse else output
