from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array

from dsjax.config import MoeConfig
from dsjax.ops.gpu.config import GpuConfig
from dsjax.ops.gpu.launch import ABSENT, launch_kernel


def is_supported(*_: Any, **__: Any) -> bool:
    return True


def route_tokens(
    logits: Array, tokens: Array, bias: Array | None, hash_table: Array | None, *, config: MoeConfig, gpu: GpuConfig
) -> tuple[Array, Array]:
    return launch_kernel(
        router_kernel,
        (logits, tokens, bias, hash_table),
        tuple(jax.ShapeDtypeStruct((len(logits), config.chosen), dtype) for dtype in (jnp.int32, jnp.float32)),
        grid=(len(logits),),
        gpu=gpu,
        num_warps=1,
        IS_SIGMOID=config.scoring == "sigmoid",
        GROUP_COUNT=config.groups,
        TOP_GROUPS=config.chosen_groups,
        NORMALIZES=config.normalize,
        SCALE=float(config.scale),
    )


@triton.jit
def _compute_scores(logits, IS_SIGMOID: tl.constexpr):
    if IS_SIGMOID:
        scores = tl.sigmoid(logits)
    else:
        # log1p(y), as log(1 + y) corrected for the rounding of 1 + y.
        y = tl.exp(-tl.abs(logits))
        log1p = tl.where(1 + y == 1, y, tl.log(1 + y) * y / ((1 + y) - 1))
        scores = tl.sqrt_rn(tl.maximum(logits, 0.0) + log1p)
    return scores


@triton.jit
def _mask_groups(scores, GROUP_COUNT: tl.constexpr, TOP_GROUPS: tl.constexpr):
    """Keeps the TOP_GROUPS rows of `scores` [groups, experts] with the highest sums of two scores."""
    is_best = tl.arange(0, scores.shape[1])[None, :] == tl.argmax(scores, 1)[:, None]
    totals = tl.max(scores, 1) + tl.max(tl.where(is_best, float("-inf"), scores), 1)
    groups = tl.arange(0, scores.shape[0])
    is_tied_lower = (totals[None, :] == totals[:, None]) & (groups[None, :] < groups[:, None])
    ranks = tl.sum(((totals[None, :] > totals[:, None]) | is_tied_lower).to(tl.int32), 1)
    return tl.where((ranks < TOP_GROUPS)[:, None], scores, float("-inf"))


@triton.jit
def router_kernel(
    logits,
    tokens,
    bias,
    hash_table,
    topk_ids,
    topk_weights,
    IS_SIGMOID: tl.constexpr,
    GROUP_COUNT: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    NORMALIZES: tl.constexpr,
    SCALE: tl.constexpr,
):
    EXPERT_COUNT: tl.constexpr = logits.shape[1]
    GROUP_SIZE: tl.constexpr = EXPERT_COUNT // GROUP_COUNT
    TOP_K: tl.constexpr = topk_ids.shape[1]
    token_logits, token = logits.pointer + tl.program_id(0) * EXPERT_COUNT, tl.load(tokens.pointer + tl.program_id(0))
    ranks = tl.arange(0, triton.next_power_of_2(TOP_K))
    if hash_table is not ABSENT:
        table_row = tl.minimum(tl.maximum(token, 0), hash_table.shape[0] - 1)
        ids = tl.load(hash_table.pointer + table_row * TOP_K + ranks, mask=ranks < TOP_K, other=0)
    else:
        groups = tl.arange(0, triton.next_power_of_2(GROUP_COUNT))[:, None]
        members = tl.arange(0, triton.next_power_of_2(GROUP_SIZE))[None, :]
        experts, is_expert = groups * GROUP_SIZE + members, (groups < GROUP_COUNT) & (members < GROUP_SIZE)
        scores = _compute_scores(tl.load(token_logits + experts, mask=is_expert, other=0.0), IS_SIGMOID)
        scores = tl.where(is_expert, scores + tl.load(bias.pointer + experts, mask=is_expert, other=0.0), float("-inf"))
        if GROUP_COUNT > 1:
            scores = _mask_groups(scores, GROUP_COUNT, TOP_GROUPS)
        ids = tl.zeros(ranks.shape, tl.int32)
        for rank in tl.static_range(TOP_K):
            # The fallback keeps the id in range when the scores are NaN.
            best = tl.min(tl.where(is_expert & (scores == tl.max(scores)), experts, EXPERT_COUNT - 1))
            ids = tl.where(ranks == rank, best, ids)
            scores = tl.where(experts == best, float("-inf"), scores)
    weights = tl.where(ranks < TOP_K, _compute_scores(tl.load(token_logits + ids), IS_SIGMOID), 0.0)
    if NORMALIZES:
        weights /= tl.sum(weights) + 1e-20
    offsets = tl.program_id(0) * TOP_K + ranks
    tl.store(topk_ids.pointer + offsets, tl.where(token >= 0, ids, -1), mask=ranks < TOP_K)
    tl.store(topk_weights.pointer + offsets, weights * SCALE, mask=ranks < TOP_K)
