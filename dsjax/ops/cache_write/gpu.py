from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from jax import Array

from dsjax.ops.cache_write.reference import EntryWrite
from dsjax.ops.formats import Rows
from dsjax.ops.gpu.config import GpuConfig
from dsjax.ops.gpu.launch import ABSENT, launch_kernel


def is_supported(*_: Any) -> bool:
    return True


def write_entries(writes: Sequence[EntryWrite], after: Array, *, gpu: GpuConfig) -> tuple[Rows, ...]:
    pools, grid = tuple(write.pool for write in writes), (len(writes[0].indices), len(writes))
    return launch_kernel(cache_write_kernel, (writes, after), (pools,), grid=grid, gpu=gpu, WRITE_COUNT=len(writes))[0]


@triton.jit
def _copy_entry(write, pool):
    token = tl.program_id(0).to(tl.int64)
    index = tl.load(write.indices.pointer + token).to(tl.int64)
    for part in tl.static_range(3):
        if pool[part] is not ABSENT:
            columns = tl.arange(0, triton.next_power_of_2(pool[part].shape[-1]))
            mask = (index >= 0) & (columns < pool[part].shape[-1])
            values = tl.load(write.entries[part].pointer + token * pool[part].shape[-1] + columns, mask=mask)
            tl.store(pool[part].pointer + index * pool[part].shape[-1] + columns, values, mask=mask)


@triton.jit
def cache_write_kernel(writes, after, pools, WRITE_COUNT: tl.constexpr):
    for index in tl.static_range(WRITE_COUNT):
        if tl.program_id(1) == index:
            _copy_entry(writes[index], pools[index])
