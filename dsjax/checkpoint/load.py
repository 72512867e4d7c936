"""Reads weights onto their devices, one shard at a time."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from dsjax.checkpoint.lock import lock_in_memory
from dsjax.checkpoint.plan import Read
from dsjax.checkpoint.tensors import Index, aligned
from dsjax.progress import progress_bar

_READERS = 8
_PIECE = 16 << 20  # bytes that one reader takes at a time


def load_weights(reads: Sequence[Read], *, lock: bool = False) -> None:
    """Fills the parameters. The host holds one shard of one parameter, and reads only its own devices' shards."""
    shards = [_shards(read.parameter.get_value()) for read in reads]
    total = sum(
        len(groups) * shard_bytes(read.parameter.get_value()) for read, groups in zip(reads, shards, strict=True)
    )
    with progress_bar("Loading weights", total, unit="B", unit_scale=True) as bar, ThreadPoolExecutor(_READERS) as pool:
        for read, groups in zip(reads, shards, strict=True):
            like, arrays = read.parameter.get_value(), []
            for index, devices in groups.items():
                shard = read_shard(read, tuple(slice(*bounds) for bounds in index), pool.map)
                arrays += jax.block_until_ready([jax.device_put(shard, device, may_alias=True) for device in devices])
                bar.update(shard.nbytes)
            read.parameter.set_value(jax.make_array_from_single_device_arrays(like.shape, like.sharding, arrays))
            if lock:
                lock_in_memory(arrays)


def shard_bytes(like: Any) -> int:
    return int(np.prod(like.sharding.shard_shape(like.shape))) * like.dtype.itemsize


def _shards(like: jax.ShapeDtypeStruct) -> dict[tuple[tuple[int, int], ...], list[Any]]:
    """This host's devices, by the bounds of the shard that they hold."""
    groups = defaultdict(list)
    for device, index in like.sharding.addressable_devices_indices_map(like.shape).items():
        groups[tuple(part.indices(size)[:2] for part, size in zip(index, like.shape, strict=True))].append(device)
    return groups


def read_shard(read: Read, index: Index, parallel: Callable[..., Any]) -> np.ndarray:
    shard = aligned(tuple(part.stop - part.start for part in index), read.parameter.get_value().dtype)
    first, *rest = index
    if read.placement.stacked:
        pieces = [(tensor, tuple(rest), target) for tensor, target in zip(read.tensors[first], shard, strict=True)]
    else:
        step = max(1, _PIECE // shard[:1].nbytes)
        runs = [(at, min(at + step, len(shard))) for at in range(0, len(shard), step)]
        pieces = [(read.tensors[0], (slice(first.start + a, first.start + b), *rest), shard[a:b]) for a, b in runs]
    list(parallel(read.copy, *zip(*pieces, strict=True)))
    return shard
