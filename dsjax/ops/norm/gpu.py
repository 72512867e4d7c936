import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax.typing import DTypeLike

from dsjax.ops.gpu.config import GpuConfig
from dsjax.ops.gpu.entries import store_entries
from dsjax.ops.gpu.launch import ABSENT, launch_kernel
from dsjax.ops.gpu.vectors import apply_norm, apply_rotation, supports_rotation
from dsjax.ops.norm.reference import VectorTransform

_BLOCK_ELEMENTS = 2048
_MAX_WIDTH = 16384  # a vector stays in registers


def is_supported(transforms: Sequence[VectorTransform], **_: Any) -> bool:
    return all(
        transform.x.shape[-1] <= _MAX_WIDTH and supports_rotation(transform.rotation) for transform in transforms
    )


def transform_vectors(transforms: Sequence[VectorTransform], *, dtype: DTypeLike, gpu: GpuConfig) -> tuple[Any, ...]:
    def get_output_type(transform: VectorTransform) -> Any:
        if transform.pool is None:
            output = jax.ShapeDtypeStruct(transform.x.shape, dtype)
            return (
                output if transform.residual is None else (jax.ShapeDtypeStruct(transform.x.shape, jnp.float32), output)
            )
        if transform.indices is None:
            return jax.tree.map(
                lambda x: jax.ShapeDtypeStruct((len(transform.x), x.shape[-1]), x.dtype), transform.pool
            )
        return transform.pool

    widths = [max(64, triton.next_power_of_2(transform.x.shape[-1])) for transform in transforms]
    block_shapes = tuple((max(1, _BLOCK_ELEMENTS // width), width) for width in widths)
    block_counts = [
        triton.cdiv(math.prod(transform.x.shape[:-1]), shape[0])
        for transform, shape in zip(transforms, block_shapes, strict=True)
    ]
    return launch_kernel(
        norm_kernel,
        # A pool that only names a format is left out, so that XLA does not order this kernel before its writes.
        (tuple(transform._replace(pool=None) if transform.indices is None else transform for transform in transforms),),
        (tuple(map(get_output_type, transforms)),),
        grid=(max(block_counts), len(transforms)),
        gpu=gpu,
        num_warps=max(4, max(widths) // 512),
        TRANSFORM_COUNT=len(transforms),
        BLOCK_SHAPES=block_shapes,
        RANKS=tuple(transform.x.ndim for transform in transforms),
        WRITES_ENTRIES=tuple(transform.pool is not None for transform in transforms),
    )[0]


@triton.jit
def _transform_block(transform, output, BLOCK_SHAPE, RANK: tl.constexpr, WRITES_ENTRIES: tl.constexpr):
    WIDTH: tl.constexpr = transform.x.shape[-1]
    HEAD_COUNT: tl.constexpr = transform.x.shape[1] if RANK == 3 else 1
    vectors = tl.program_id(0) * BLOCK_SHAPE[0] + tl.arange(0, BLOCK_SHAPE[0])
    columns = tl.arange(0, BLOCK_SHAPE[1])[None, :]
    tokens = vectors // HEAD_COUNT
    is_valid = tokens < transform.x.shape[0]
    offsets, mask = vectors.to(tl.int64)[:, None] * WIDTH + columns, is_valid[:, None] & (columns < WIDTH)
    x = tl.load(transform.x.pointer + offsets, mask=mask, other=0.0).to(tl.float32)
    if transform.residual is not ABSENT:
        x += tl.load(transform.residual.pointer + offsets, mask=mask, other=0.0)
        tl.store(output[0].pointer + offsets, x, mask=mask)
    if transform.norm is not ABSENT:
        x = apply_norm(x, transform.norm)
    if transform.rotation is not ABSENT:
        x = apply_rotation(x, transform.rotation, tl.minimum(tokens, transform.x.shape[0] - 1))
    if transform.indices is not ABSENT:
        store_entries(output, tl.load(transform.indices.pointer + tokens, mask=is_valid, other=-1), x)
    elif WRITES_ENTRIES:
        store_entries(output, tl.where(is_valid, tokens, -1), x)
    elif transform.residual is not ABSENT:
        tl.store(output[1].pointer + offsets, x, mask=mask)
    else:
        tl.store(output.pointer + offsets, x, mask=mask)


@triton.jit
def norm_kernel(transforms, outputs, TRANSFORM_COUNT: tl.constexpr, BLOCK_SHAPES, RANKS, WRITES_ENTRIES):
    for index in tl.static_range(TRANSFORM_COUNT):
        if tl.program_id(1) == index:
            _transform_block(
                transforms[index], outputs[index], BLOCK_SHAPES[index], RANKS[index], WRITES_ENTRIES[index]
            )
