"""Tunes a GPU's block sizes by hill climbing: each round times every change of one value by one step."""

import dataclasses
import math
import os
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from dsjax.analysis.costs import Work
from dsjax.analysis.op_bench import CallTimer, compute_call_cost
from dsjax.errors import CapacityError
from dsjax.model.checks.compare import compare_results
from dsjax.model.checks.op_call import OpCall
from dsjax.ops.dispatch import Backend
from dsjax.ops.gpu.config import BLOCK_SIZE_CHOICES, BlockSizes

# Steps that together use every entry of the table.
TUNED_WORKS = [Work(1, 1, 128 << 10), Work(64, 1, 4096), Work(1, 2048), Work(1, 8192)]

_MIN_GAIN = 0.03  # below which a difference is noise
_CALLS_PER_ENTRY = 2


class TunedEntry(NamedTuple):
    name: str
    sizes: BlockSizes
    seconds_before: float | None  # None if no time was left for this entry
    seconds: float | None


def list_neighbors(sizes: BlockSizes) -> list[BlockSizes]:
    neighbors: list[BlockSizes] = []
    for key, value in sizes.items():
        choices = BLOCK_SIZE_CHOICES[key]
        index = choices.index(value)
        neighbors += [{**sizes, key: choices[i]} for i in (index - 1, index + 1) if 0 <= i < len(choices)]
    return neighbors


def tune_block_sizes(calls: Sequence[OpCall], backend: Backend, timeout: float) -> Iterator[TunedEntry]:
    """Tunes each entry on the largest of the `calls` that use it. The entries share `timeout` seconds evenly."""
    assert backend.gpu
    deadline, calls_by_entry = time.monotonic() + timeout, defaultdict(list)
    for call in sorted(calls, key=compute_call_cost, reverse=True):
        for entry in call.find_table_entries(backend.gpu) or ():
            calls_by_entry[entry].append(call)
    # The small kernels go first. They compile quickly, and leave their unused time to the large ones.
    for index, (entry, entry_calls) in enumerate(reversed(calls_by_entry.items())):
        if (remaining := deadline - time.monotonic()) > 0:
            entry_deadline = time.monotonic() + remaining / (len(calls_by_entry) - index)
            yield _tune_entry(entry, list(map(CallTimer, entry_calls[:_CALLS_PER_ENTRY])), backend, entry_deadline)
        else:
            yield TunedEntry(entry, backend.gpu.get_block_sizes(entry), None, None)


def _tune_entry(entry: str, timers: Sequence[CallTimer], backend: Backend, deadline: float) -> TunedEntry:
    from triton.errors import TritonError

    gpu = backend.gpu
    assert gpu

    def compile_programs(sizes: BlockSizes) -> list[Any] | None:
        """Returns None if `sizes` do not compile or fit, or if no time is left for them."""
        if sizes != initial and time.monotonic() > deadline:
            return None
        candidate = dataclasses.replace(backend, gpu=gpu.replace_entries({entry: sizes}))
        try:
            return [timer.compile_program(candidate) for timer in timers]
        except (CapacityError, TritonError):
            return None

    def measure_seconds(programs: list[Any] | None) -> float:
        """A candidate whose results differ from those of the initial sizes is never chosen."""
        if programs is None:
            return math.inf
        results = [timer.compute_result(program) for timer, program in zip(timers, programs, strict=True)]
        expected_results.extend(results[len(expected_results) :])
        outcomes = map(compare_results, (timer.call for timer in timers), results, expected_results)
        if not all(outcome.passed for outcome in outcomes):
            return math.inf
        return sum(timer.measure_seconds(program) for timer, program in zip(timers, programs, strict=True))

    best = initial = gpu.get_block_sizes(entry)
    expected_results: list[Any] = []
    measured: dict[tuple[int, ...], float] = {}

    def get_seconds(sizes: BlockSizes) -> float:
        return measured[tuple(sizes.values())]

    with ThreadPoolExecutor(os.cpu_count()) as executor:
        while candidates := [x for x in (best, *list_neighbors(best)) if tuple(x.values()) not in measured]:
            for sizes, programs in zip(candidates, list(executor.map(compile_programs, candidates)), strict=True):
                measured[tuple(sizes.values())] = measure_seconds(programs)
            if get_seconds(fastest := min(candidates, key=get_seconds)) < (1 - _MIN_GAIN) * get_seconds(best):
                best = fastest
    return TunedEntry(entry, best, get_seconds(initial), get_seconds(best))
