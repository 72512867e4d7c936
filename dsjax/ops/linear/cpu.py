from collections.abc import Sequence

import numpy as np
from jax import Array

from dsjax.ops import cpu
from dsjax.ops.formats import Weight
from dsjax.ops.linear import reference, xla


def is_supported(x: Array, projections: Sequence[reference.Projection]) -> bool:
    return any(cpu.supports_weight(weight) for projection in projections for weight in projection.weights)


def project(x: Array, projections: Sequence[reference.Projection]) -> tuple[Array, ...]:
    return reference.project(x, projections, multiply)


def multiply(x: Array, weight: Weight) -> Array:
    if not cpu.supports_weight(weight):
        return xla.multiply(x, weight)
    stack = weight.as_stack()
    token_count, group_count = len(x), stack.shape[0]
    order = np.arange(token_count * group_count, dtype=np.int32).reshape(token_count, group_count).T.ravel()
    bounds = token_count * np.arange(group_count + 1, dtype=np.int32)
    return cpu.multiply_groups(x.reshape(len(order), -1), stack, order, bounds).reshape(*x.shape[:-1], -1)
