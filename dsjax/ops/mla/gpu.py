"""The absorbed order. The kernels read both parts of `queries` in place, so nothing is sliced or concatenated."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from dsjax.ops.attention import AttentionForm
from dsjax.ops.attention.gpu import compute_sparse_attention
from dsjax.ops.formats import Weight
from dsjax.ops.gpu.config import GpuConfig
from dsjax.ops.gpu.entries import is_block_width, supports_cache
from dsjax.ops.gpu.matmul import supports_weight
from dsjax.ops.linear import Projection
from dsjax.ops.linear.gpu import project
from dsjax.ops.rows import History


def is_supported(
    queries: Array, to_keys: Weight, to_values: Weight, history: History, *, form: AttentionForm, **_: Any
) -> bool:
    return (
        queries.dtype == jnp.bfloat16
        and form not in ("masked", "expanded")
        and all(map(supports_weight, (to_keys, to_values)))
        and supports_cache(history.pool, to_keys.shape[1])
        and is_block_width(queries.shape[2] - to_keys.shape[2])
    )


def compute_latent_attention(
    queries: Array, to_keys: Weight, to_values: Weight, history: History, *, scale: float, gpu: GpuConfig, **_: Any
) -> Array:
    [absorbed] = project(queries, [Projection((to_keys,), queries.dtype)], gpu=gpu)
    with jax.named_scope("attention"):
        latents = compute_sparse_attention(
            *(absorbed, None, None, history, None),
            scale=scale,
            value_width=to_keys.shape[1],
            dtype=queries.dtype,
            return_lse=False,
            gpu=gpu,
            rope_queries=queries,
        )
    return project(latents, [Projection((to_values,), queries.dtype)], gpu=gpu)[0]
