from typing import NamedTuple

import jax
from jax import Array

from dsjax.ops.formats import Weight, contract
from dsjax.ops.linear.reference import apply_swiglu


class Experts(NamedTuple):
    gate: Weight  # [E, N, D]
    up: Weight  # [E, N, D]
    down: Weight  # [E, D, N]


def apply_routed_experts(
    x: Array, topk_ids: Array, topk_weights: Array, experts: Experts, first_expert: Array, *, limit: float | None
) -> Array:
    gate, up, down = (weight.widen(x.dtype) for weight in experts)
    one_hot = jax.nn.one_hot(topk_ids - first_expert, len(gate), dtype=topk_weights.dtype)
    expert_weights = contract("tk,tke->te", topk_weights, one_hot)
    hidden = apply_swiglu(contract("td,end->ten", x, gate), contract("td,end->ten", x, up), limit)
    return contract("ten,edn->td", (hidden * expert_weights[..., None]).astype(x.dtype), down)
