from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from dsjax.ops.formats import Rows


class EntryWrite(NamedTuple):
    pool: Rows  # [slots, entries, D]
    indices: Array  # [T] into the flattened pool, or -1
    entries: Rows  # [T, D]


def write_entries(writes: Sequence[EntryWrite], after: Array) -> tuple[Rows, ...]:
    # No index is below this bound, but XLA cannot prove that, so the writes depend on `after`.
    bound = -1 - jnp.isnan(after.ravel()[0]).astype(jnp.int32)
    return tuple(pool.write(jnp.maximum(indices, bound), entries) for pool, indices, entries in writes)
