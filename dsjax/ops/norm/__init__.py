"""The elementwise work between matmuls: the residual add, the norm, RoPE, and the write to the KV cache."""

import functools
from typing import Any

import jax
from jax.typing import DTypeLike

from dsjax.ops.dispatch import Backend, dispatch_op
from dsjax.ops.norm.reference import Norm, Rotation, VectorTransform

__all__ = ["Norm", "Rotation", "VectorTransform", "transform_vectors"]


@functools.partial(jax.jit, static_argnames=("dtype", "backend"))
def transform_vectors(*transforms: VectorTransform, dtype: DTypeLike, backend: Backend) -> tuple[Any, ...]:
    """Returns the result of each transform, computed in float32. A GPU launches once."""
    return dispatch_op("transform_vectors", backend, transforms, dtype=dtype)
