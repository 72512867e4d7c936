import math
from collections.abc import Sequence

import jax
from jax import Array, lax

from dsjax.ops.formats import Weight
from dsjax.ops.linear import reference

_BLOCK_WEIGHTS = 1 << 20


def project(x: Array, projections: Sequence[reference.Projection]) -> tuple[Array, ...]:
    return reference.project(x, projections, multiply)


def multiply(x: Array, weight: Weight) -> Array:
    return lax.platform_dependent(x, weight, cpu=_multiply_in_blocks, default=reference.multiply)


def _multiply_in_blocks(x: Array, weight: Weight) -> Array:
    """XLA's CPU compiler would otherwise dequantize most of a model's matrices at the same time."""
    size = math.prod(weight.shape)
    if size <= _BLOCK_WEIGHTS or weight.format == "float32":
        return reference.multiply(x, weight)
    if x.ndim == 3:
        return lax.map(lambda group: reference.multiply(*group), (x.swapaxes(0, 1), weight)).swapaxes(0, 1)
    row_count = len(weight.values if weight.scales is None else weight.scales)
    min_count = min(row_count, -(-size // _BLOCK_WEIGHTS))
    block_count = next(count for count in range(min_count, row_count + 1) if row_count % count == 0)
    blocks = jax.tree.map(lambda array: array.reshape(block_count, -1, array.shape[-1]), weight)
    return lax.map(lambda block: reference.multiply(x, block), blocks).swapaxes(0, 1).reshape(len(x), -1)
