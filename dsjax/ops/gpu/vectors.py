"""The norm and RoPE, on a float32 block [vectors, columns] in registers."""

import triton
import triton.language as tl

from dsjax.ops.gpu.launch import ABSENT
from dsjax.ops.norm.reference import Rotation


def supports_rotation(rotation: Rotation | None) -> bool:
    if rotation is None:
        return True
    return rotation.pair_distance.bit_count() == 1 and rotation.start % (2 * rotation.pair_distance) == 0


@triton.jit
def apply_norm(x, norm):
    columns = tl.arange(0, x.shape[1])[None, :]
    is_normed = columns < norm.width
    normed = tl.where(is_normed, x, 0.0)
    if norm.bias is not ABSENT:
        normed = tl.where(is_normed, x - tl.sum(normed, 1)[:, None] / norm.width, 0.0)
    normed *= tl.rsqrt(tl.sum(normed * normed, 1) / norm.width + norm.eps)[:, None]
    if norm.weight is not ABSENT:
        normed *= tl.load(norm.weight.pointer + columns, mask=is_normed, other=0.0)
    if norm.bias is not ABSENT:
        normed += tl.load(norm.bias.pointer + columns, mask=is_normed, other=0.0)
    return tl.where(is_normed, normed, x)


@triton.jit
def apply_rotation(x, rotation, tokens, FIRST_COLUMN: tl.constexpr = 0):
    """`tokens` is [vectors], or [1] if all vectors are one token's."""
    WIDTH: tl.constexpr = rotation.cos.shape[1]
    DISTANCE: tl.constexpr = rotation.pair_distance
    columns = FIRST_COLUMN - rotation.start + tl.arange(0, x.shape[1])[None, :]
    offsets, mask = tokens[:, None] * WIDTH + columns, (columns >= 0) & (columns < WIDTH)
    pairs = tl.reshape(x, [x.shape[0], x.shape[1] // (2 * DISTANCE), 2, DISTANCE])
    first, second = tl.split(tl.permute(pairs, 0, 1, 3, 2))
    partner = tl.reshape(tl.permute(tl.join(second, first), 0, 1, 3, 2), x.shape)
    cos = tl.load(rotation.cos.pointer + offsets, mask=mask, other=1.0)
    return x * cos + partner * tl.load(rotation.sin.pointer + offsets, mask=mask, other=0.0)
