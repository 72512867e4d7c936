"""Compares an implementation of an op with its reference, on random operands and on the default device."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dsjax.model.checks.op_call import OpCall
from dsjax.ops.dispatch import REFERENCE, Backend
from dsjax.ops.formats import Rows

# In bf16 two implementations round the same intermediates at different points, each by up to 2**-9.
_FLOAT32_LIMIT, _BFLOAT16_LIMIT = 1e-4, 1e-2
_MATMUL_OPS = (
    "project",
    "apply_routed_experts",
    "compute_sparse_attention",
)  # whose float32 results follow the precision of their input


class Outcome(NamedTuple):
    name: str
    error: float  # relative to the reference's result, by norm
    limit: float

    @property
    def passed(self) -> bool:
        return self.error <= self.limit  # never for NaN


def check_call(call: OpCall, backend: Backend) -> Outcome:
    operands = call.generate_operands()
    return compare_results(call, *(jax.jit(functools.partial(call.run, x))(operands) for x in (backend, REFERENCE)))


def compare_results(call: OpCall, actual: Any, expected: Any) -> Outcome:
    """Returns the outcome of the array that is closest to its limit, or furthest past it."""
    name = f"{call.describe()}, {call.request_count * call.token_count} tokens"
    if call.op == "select_top_k_indices":
        # The error is the fraction of indices that differ: sums in another order can swap two scores at the threshold.
        missing_count = sum(map(len, map(np.setdiff1d, np.asarray(expected), np.asarray(actual))))
        return Outcome(name, missing_count / expected.size, 2 / expected.shape[1])

    def compare_arrays(actual: Any, expected: Any) -> Outcome:
        source = call.operands[0] if call.op in _MATMUL_OPS else jax.tree.leaves(expected)[0]
        limit = _FLOAT32_LIMIT if source.dtype.itemsize == 4 else _BFLOAT16_LIMIT
        return Outcome(name, float(_compute_relative_error(actual, expected)), limit)

    leaves = (jax.tree.leaves(x, is_leaf=lambda node: isinstance(node, Rows)) for x in (actual, expected))
    return max(map(compare_arrays, *leaves), key=lambda outcome: (not outcome.passed, outcome.error / outcome.limit))


@jax.jit
def _compute_relative_error(*arrays: Any) -> jax.Array:
    actual, expected = (x.widen(jnp.float32) if isinstance(x, Rows) else x.astype(jnp.float32) for x in arrays)
    return jnp.linalg.vector_norm(actual - expected) / jnp.linalg.vector_norm(expected)
