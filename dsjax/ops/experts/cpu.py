from collections.abc import Callable, Sequence
from typing import Any

from jax import Array

from dsjax.ops import cpu
from dsjax.ops.experts.assignments import sort_by_expert, sum_assignments
from dsjax.ops.experts.reference import Experts
from dsjax.ops.linear.reference import apply_swiglu


def is_supported(x: Array, topk_ids: Array, topk_weights: Array, experts: Experts, *_: Any, **__: Any) -> bool:
    return all(map(cpu.supports_weight, experts))


def apply_routed_experts(
    x: Array, topk_ids: Array, topk_weights: Array, experts: Experts, first_expert: Array, *, limit: float | None
) -> Array:
    def multiply(x: Array, fields: Sequence[int], *groups: Array) -> list[Array]:
        return [cpu.multiply_groups(x, experts[field], *groups) for field in fields]

    return apply_grouped_matmuls(x, topk_ids - first_expert, topk_weights, multiply, experts.gate.shape[0], limit)


def apply_grouped_matmuls(
    x: Array,
    topk_ids: Array,
    topk_weights: Array,
    multiply: Callable[..., Sequence[Array]],
    expert_count: int,
    limit: float | None,
) -> Array:
    """`multiply(x, fields, order, bounds)` computes `cpu.multiply_groups` for each index into `Experts` in `fields`."""
    groups = sort_by_expert(topk_ids, expert_count)
    gate, up = multiply(x, (0, 1), *groups)
    [outputs] = multiply((apply_swiglu(gate, up, limit) * topk_weights.reshape(-1, 1)).astype(x.dtype), (2,), *groups)
    return sum_assignments(outputs, topk_ids, expert_count)
