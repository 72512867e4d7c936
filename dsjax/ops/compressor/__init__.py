"""V4's compressor, which pools a group of tokens into one KV entry."""

import functools

import jax
from jax import Array
from jaxtyping import Float, Int

from dsjax.ops.dispatch import Backend, dispatch_op
from dsjax.ops.formats import Rows
from dsjax.ops.norm import Norm, Rotation
from dsjax.ops.rows import Recent


@functools.partial(jax.jit, static_argnames="backend")
def compress_entries(
    recent: Recent,
    group_ends: Int[Array, " G"],
    bias: Float[Array, "ratio width"],
    norm: Norm,
    rotation: Rotation,
    pool: Rows,
    indices: Int[Array, " G"],
    *,
    backend: Backend,
) -> Rows:
    """Pools the group that ends at each token of `group_ends`, normalizes and rotates it, and writes it to `pool`.

    Unused groups come last, with -1 in `group_ends` and `indices`. A recent entry is a value and then its gate, each as
    wide as `bias`, and every channel has its own softmax over the group. Where `recent` spans two groups, the width is
    2 D: a token contributes the first half to the next group and the second half to its own.
    """
    return dispatch_op("compress_entries", backend, recent, group_ends, bias, norm, rotation, pool, indices)
