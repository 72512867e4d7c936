"""The product kernel for callers in Python, which run it on NumPy arrays and on threads of their own."""

import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numpy as np

from dsjax.ops.cpu import WORK_PER_THREAD
from dsjax.ops.cpu.product_kernel import kernel
from dsjax.ops.cpu.runtime import cached
from dsjax.ops.formats import Weight

_THREADS = len(os.sched_getaffinity(0))
_helpers = ThreadPoolExecutor(max(1, _THREADS - 1))


@functools.cache
def _entry(signature: tuple[Any, ...]) -> Any:
    def run(queue: Any, x: Any, w: Any, scales: Any, order: Any, bounds: Any, out: Any) -> None:
        kernel(queue.ctypes.data, x, w, scales, order, bounds, out)

    return cached(functools.partial(numba.njit, [signature], nogil=True), run, str(signature))


@functools.cache
def _array_type(dtype: np.dtype, rank: int, writable: bool) -> Any:
    return numba.types.Array(numba.from_dtype(dtype), rank, "C", readonly=not writable)


def product(x: np.ndarray, stack: Weight, order: np.ndarray, bounds: np.ndarray, out: np.ndarray) -> Callable[[], None]:
    """`cpu.multiply_groups` into `out`, as a task that several threads can share."""
    scales = np.ones((len(stack.values), 1, 1), np.float32) if stack.scales is None else stack.scales
    arrays: Any = (np.zeros(1, np.int64), x, stack.values, scales, order, bounds, out)  # the queue is a counter
    run = _entry(tuple(_array_type(array.dtype, array.ndim, array.flags.writeable) for array in arrays))
    return functools.partial(run, *arrays)


def run_together(tasks: Sequence[Callable[[], None]], work: int) -> None:
    """`work`, in multiplications, bounds the threads that are woken."""

    def run() -> None:
        for task in tasks:
            task()

    calls = [_helpers.submit(run) for _ in range(min(_THREADS - 1, work // WORK_PER_THREAD))]
    run()
    for call in calls:
        if not call.cancel():
            call.result()
