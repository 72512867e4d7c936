"""Copies a step's new entries into ring buffers that the same step has read."""

import functools

import jax
from jax import Array

from dsjax.ops.cache_write.reference import EntryWrite
from dsjax.ops.dispatch import Backend, dispatch_op
from dsjax.ops.formats import Rows

__all__ = ["EntryWrite", "write_entries"]


@functools.partial(jax.jit, static_argnames="backend")
def write_entries(*writes: EntryWrite, after: Array, backend: Backend) -> tuple[Rows, ...]:
    """Returns the updated pools. `after` must depend on every read of the old ones, or XLA would copy them."""
    return dispatch_op("write_entries", backend, writes, after)
