"""Keeps weights in a host's memory, where reading experts would otherwise have the system page them out."""

import ctypes
import os
import resource
from collections.abc import Iterable

import jax
import numpy as np

from dsjax.errors import CapacityError

_libc = ctypes.CDLL(None, use_errno=True)


def lock_in_memory(arrays: Iterable[jax.Array | np.ndarray]) -> None:
    """Arrays on an accelerator are left alone. A lock ends when its memory goes back to the system."""
    for array in arrays:
        if isinstance(array, np.ndarray):
            spans = [(array.ctypes.data, array.nbytes)]
        else:
            shards = (shard.data for shard in array.addressable_shards if shard.device.platform == "cpu")
            spans = [(data.unsafe_buffer_pointer(), data.nbytes) for data in shards]
        for address, size in spans:
            if _libc.mlock(ctypes.c_void_p(address), ctypes.c_size_t(size)):
                limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
                allowed = "any amount" if limit == resource.RLIM_INFINITY else f"{limit:,} bytes"
                raise CapacityError(
                    f"lock_weights failed ({os.strerror(ctypes.get_errno())}): this process may lock {allowed}; "
                    "raise the limit with `ulimit -l`, or `--ulimit memlock=-1` in Docker"
                )
