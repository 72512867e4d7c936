import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from dsjax.ops.control_flow import run_if_needed
from dsjax.ops.formats import Weight, contract


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Projection:
    """One output of `project`: the matmuls with `weights`, concatenated, or the SwiGLU of a gate and an up weight."""

    weights: tuple[Weight, ...]
    dtype: DTypeLike = jax.tree.static(default=jnp.float32)
    is_swiglu: bool = jax.tree.static(default=False)
    swiglu_limit: float | None = jax.tree.static(default=None)
    is_needed: Array | None = None  # a scalar. If it is false, the output is undefined and may cost nothing

    def get_output_type(self, x: Array) -> jax.ShapeDtypeStruct:
        widths = [weight.shape[-2] for weight in self.weights]
        return jax.ShapeDtypeStruct((*x.shape[:-1], widths[0] if self.is_swiglu else sum(widths)), self.dtype)


def apply_swiglu(gate: Array, up: Array, limit: float | None) -> Array:
    if limit is not None:
        gate, up = jnp.minimum(gate, limit), jnp.clip(up, -limit, limit)
    return jax.nn.silu(gate) * up


def multiply(x: Array, weight: Weight) -> Array:
    dtype = jnp.float32 if weight.format == "float32" else x.dtype
    return contract("t...k,...nk->t...n", x.astype(dtype), weight.widen(dtype))


def project(
    x: Array, projections: Sequence[Projection], multiply: Callable[[Array, Weight], Array] = multiply
) -> tuple[Array, ...]:
    def compute_output(projection: Projection) -> Array:
        def compute() -> Array:
            outputs = [multiply(x, weight) for weight in projection.weights]
            if projection.is_swiglu:
                return apply_swiglu(outputs[0], outputs[1], projection.swiglu_limit).astype(projection.dtype)
            return jnp.concatenate(outputs, axis=-1).astype(projection.dtype)

        if projection.is_needed is None:
            return compute()
        return run_if_needed(projection.is_needed, compute, lambda: jnp.zeros_like(projection.get_output_type(x)))

    return tuple(map(compute_output, projections))
