from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from dsjax.ops import cpu
from dsjax.ops.attention.reference import AttentionForm, finalize_output
from dsjax.ops.formats import Rows
from dsjax.ops.norm import Rotation
from dsjax.ops.rows import History, Recent


def is_supported(
    queries: Array,
    sinks: Array,
    recent: Recent | None,
    history: History | None,
    *_: Any,
    value_width: int,
    form: AttentionForm,
    return_lse: bool,
    **__: Any,
) -> bool:
    supports_caches = all(cpu.supports_cache(part[0]) for part in (recent, history) if part)
    return (
        supports_caches and cpu.is_vector_aligned(value_width) and not (history and form == "masked") and not return_lse
    )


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
    **_: Any,
) -> Array:
    token_count, head_count = queries.shape[:2]
    no_entries = jnp.zeros((0, 0), next(part[0].plain.dtype for part in (recent, history) if part))
    no_indices, zeros = jnp.zeros((token_count, 0), jnp.int32), jnp.zeros(token_count, jnp.int32)
    recent = recent or Recent(Rows(no_entries), Rows(no_entries), no_indices)
    history = history or History(Rows(no_entries[None]), no_indices, zeros, zeros)
    values = cpu.run_kernel(
        "attention_kernel",
        queries,
        sinks,
        np.full(1, scale, np.float32),
        (cpu.flatten_rows(recent.ring), cpu.flatten_rows(recent.fresh), recent.sources),
        cpu.flatten_history(history),
        shape=(token_count, head_count, value_width),
        work=queries.size * (recent.sources.shape[1] + history.capacity),
    )
    return finalize_output(values, rotation, dtype)
