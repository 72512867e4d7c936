"""Chooses a mesh and a cache size that fit the devices' memory."""

import contextlib
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from dsjax.cache.pools import cache_shapes
from dsjax.cache.size import MOST_PAGES, PAGE_TOKENS, CacheSize, pages_for
from dsjax.checkpoint.load import shard_bytes
from dsjax.config import Config
from dsjax.errors import CapacityError
from dsjax.model.transformer import Model
from dsjax.serve.hosts import all_reduce_min
from dsjax.serve.sampling import Adjustments
from dsjax.sharding.spec import MeshSpec, Rules, valid_meshes

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
_SLOTS, _SNAPSHOTS = 64, 16
_CPU_PAGE_BYTES = 256 << 20  # a CPU shares its memory with everything else, so it takes this or 5% of the weights


def device_memory(devices: Sequence[Any]) -> int:
    """What the fullest of these devices can still hold, on any host. CPU devices share their host's memory."""
    local = [device for device in devices if device.process_index == jax.process_index()]
    if local[0].platform == "cpu":
        limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else ""
        physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return all_reduce_min(min(physical, int(limit) if limit.isdecimal() else physical) // len(local))
    reports = [device.memory_stats() or {} for device in local]
    if not all(report.get("bytes_limit") for report in reports):
        raise CapacityError("the devices do not report their memory; unset XLA_PYTHON_CLIENT_ALLOCATOR")
    return all_reduce_min(min(report["bytes_limit"] - report["bytes_in_use"] for report in reports))


def weight_bytes(model: Model) -> int:
    """On each device."""
    return sum(map(shard_bytes, jax.tree.leaves(model)))


def cache_bytes(model: Model, size: CacheSize) -> int:
    """On each device, with the sampler's counts, biases and masks."""
    pools = cache_shapes(model.cache_needs(), size, model.setup.cache_dtype)
    shapes = jax.tree.leaves((pools, Adjustments.shapes(size.slots, model.config.vocab)))
    return sum(math.prod(x.shape) * np.dtype(x.dtype).itemsize for x in shapes)


def page_bytes(model: Model) -> int:
    return max(1, cache_bytes(model, CacheSize(1, 2, 1)) - cache_bytes(model, CacheSize(1, 1, 1)))


def cache_size(slots: int, pages: int, longest: int) -> CacheSize:
    return CacheSize(slots, pages, min(longest, pages * PAGE_TOKENS), snapshots=min(slots, _SNAPSHOTS))


def room_for_cache(model: Model, memory: int) -> int:
    """A step's temporaries get a twentieth of the memory, or if that is less, a chunk's logits and activations."""
    config, setup = model.config, model.setup
    token = 4 * (config.vocab + 8 * config.hidden * config.moe.chosen * setup.layout.spec.ep)
    return memory - weight_bytes(model) - max(memory // 20, setup.prefill_chunk * token)


def shortage(model: Model, memory: int, size: CacheSize) -> str:
    weights = weight_bytes(model)
    return (
        f"each device has {memory / 1e9:,.1f} GB, and needs {weights / 1e9:,.1f} GB for weights, "
        f"{cache_bytes(model, size) / 1e9:,.1f} GB for {size.pages * PAGE_TOKENS:,} tokens of cache "
        f"and {(memory - weights - room_for_cache(model, memory)) / 1e9:,.1f} GB to work in"
    )


def fit_cache(
    model: Model,
    memory: int,
    *,
    max_context: int | None = None,
    max_requests: int | None = None,
    cache_tokens: int | None = None,
) -> CacheSize:
    """Sizes one rank's cache. What the user left open is made as large as is useful and fits."""
    room, spec = room_for_cache(model, memory), model.setup.layout.spec
    platform = model.setup.layout.devices[0].platform
    longest = max_context or model.config.max_positions

    def size(slots: int, pages: int) -> CacheSize:
        return cache_size(slots, pages, longest)

    least = pages_for(cache_tokens or max_context or 1)
    slots = max_requests or _SLOTS
    while (
        not max_requests
        and slots > 1
        and 2 * cache_bytes(model, size(slots, 1)) > room - cache_bytes(model, size(1, least))
    ):
        slots //= 2
    if (needed := cache_bytes(model, size(slots, least))) > room:
        raise CapacityError(
            f"the model is too large for mesh {spec}: {shortage(model, memory, size(slots, least))}"
            + ("; XLA_PYTHON_CLIENT_MEM_FRACTION=0.95 lets JAX use more of each GPU" if platform == "gpu" else "")
        )
    if cache_tokens:
        return size(slots, least)

    page = page_bytes(model)
    pages = least + (room - needed) * 3 // 4 // page  # the rest is for the user's own arrays and caches
    if platform == "cpu":
        pages = min(pages, max(_CPU_PAGE_BYTES // spec.devices, weight_bytes(model) // 20) // page)
    return size(slots, max(least, min(pages, slots * pages_for(longest), MOST_PAGES)))


class Fitted(NamedTuple):
    model: Model  # still shapes
    size: CacheSize


def fit_default_mesh(config: Config, fit: Callable[[MeshSpec], Fitted]) -> Fitted:
    """One device if the weights take under half of it, since that needs no communication. Otherwise all of them."""
    devices = jax.devices()
    if jax.process_count() == 1 and len(devices) > 1:
        with contextlib.suppress(CapacityError):
            if 2 * weight_bytes((alone := fit(MeshSpec())).model) < device_memory(devices[:1]):
                return alone
    errors = []
    for spec in valid_meshes(config, len(devices), Rules()):
        if jax.local_device_count() % spec.tp == 0 or devices[0].platform == "tpu":  # keep `tp` off the network
            try:
                return fit(spec)
            except CapacityError as error:
                errors.append(error)
    raise errors[0]
