"""Rotary position embeddings, with YaRN."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from dsjax.config import Rope
from dsjax.ops.norm import Rotation


def frequencies(rope: Rope) -> np.ndarray:
    """Radians per position for each pair. YaRN slows the pairs that turned too few times in training."""
    pairs = np.arange(rope.width // 2)
    plain = rope.theta ** (-2 * pairs / rope.width)
    if (yarn := rope.yarn) is None:
        return plain

    def pair_that_turns(times: float) -> float:
        return rope.width * math.log(yarn.original_length / (2 * math.pi * times)) / (2 * math.log(rope.theta))

    fast = max(math.floor(pair_that_turns(yarn.beta_fast)), 0)
    slow = min(math.ceil(pair_that_turns(yarn.beta_slow)), rope.width - 1)
    slowed = np.clip((pairs - fast) / max(slow - fast, 1e-3), 0, 1)
    return plain * (1 - slowed + slowed / yarn.factor)


def angles(rope: Rope, positions: Array) -> Array:
    """[T, pairs], within half a turn of zero.

    Turns are counted in 32-bit fixed point, where overflow drops whole turns exactly. A float32 product
    would be wrong by hundredths of a radian at a million tokens.
    """
    steps = np.round(frequencies(rope) / (2 * math.pi) * 2**32).astype(np.int32)
    return (positions.astype(jnp.int32)[:, None] * steps).astype(jnp.float32) * (2 * math.pi / 2**32)


def make_rotation(rope: Rope, positions: Array, start: int, *, interleaved: bool = True) -> Rotation:
    """Rotates `rope.width` elements from `start` on. A pair is two adjacent elements, or else one from each half."""
    distance, elements = 1 if interleaved else rope.width // 2, np.arange(rope.width)
    angle = angles(rope, positions)[:, elements // 2 if interleaved else elements % distance]
    signs = np.where(elements // distance % 2, 1, -1).astype(np.float32)
    return Rotation(rope.magnitude * jnp.cos(angle), signs * rope.magnitude * jnp.sin(angle), start, distance)
