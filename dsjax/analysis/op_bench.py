"""Times one op call at a time, and computes its roofline."""

import dataclasses
import functools
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax import lax

from dsjax.analysis.bench import measure_limits
from dsjax.analysis.costs import Cost, Work
from dsjax.model.checks import record_op_calls
from dsjax.model.checks.op_call import OpCall
from dsjax.model.transformer import Model
from dsjax.ops.dispatch import REFERENCE, XLA, Backend
from dsjax.ops.experts import Experts
from dsjax.ops.formats import Rows, Weight
from dsjax.ops.rows import History, Recent

_PROGRAM_BYTES = 256 << 20  # that one timed program reads, so that its operands do not stay in the L2 cache
_SHARED_BYTES = 128 << 20
_MAX_REPEATS = 16
_ROUND_SECONDS, _ROUND_COUNT = 0.005, 5


@dataclasses.dataclass(frozen=True)
class OpTiming:
    op: str
    requests: int
    tokens: int  # for each request
    depth: int
    seconds: float
    xla_seconds: float
    roofline_seconds: float


def _count_bytes(arrays: Any) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(arrays))


def _count_entry_bytes(pool: Rows) -> int:
    return _count_bytes(pool) // math.prod(pool.plain.shape[:-1])


def compute_call_cost(call: OpCall) -> Cost:
    """Returns the fewest bytes that the call moves, and its matmuls' operations."""
    token_count, head_count = call.request_count * call.token_count, jax.tree.leaves(call.operands)[0].shape[1]
    results = jax.eval_shape(functools.partial(call.run, REFERENCE), call.operands)
    nodes = jax.tree.leaves(
        (call.operands, results), is_leaf=lambda x: isinstance(x, Experts | History | Recent | Rows | Weight)
    )
    byte_count, flop_count = 0.0, 0.0
    for node in nodes:
        match node:
            case Experts():
                assignment_count, expert_count = math.prod(call.operands[1].shape), node.gate.shape[0]
                byte_count += _count_bytes(node) * (
                    1 - (1 - assignment_count / token_count / expert_count) ** token_count
                )
                flop_count += 2 * assignment_count * 3 * math.prod(node.gate.shape[1:])
            case Weight():
                byte_count += _count_bytes(node)
                flop_count += 2 * token_count * math.prod(node.shape)
            case History() | Recent():
                if isinstance(node, History):
                    counts, pool = call.count_entries(node), node.pool
                    read_count, stored_count = int(np.minimum(counts, node.capacity).sum()), int(counts.max())
                else:
                    span, pool = node.sources.shape[1], node.ring
                    read_count, stored_count = token_count * span, call.token_count + span
                byte_count += _count_entry_bytes(pool) * min(read_count, call.request_count * stored_count)
                matmul_count = {"select_top_k_indices": 1, "compress_entries": 0}.get(call.op, 2)
                width = sum(part.shape[-1] for part in pool[:2] if part is not None)
                flop_count += 2 * matmul_count * read_count * head_count * width
            case Rows():
                byte_count += _count_entry_bytes(node) * token_count / (2 if node.plain.ndim == 3 else 1)  # in and out
            case _:
                byte_count += _count_bytes(node)
    return Cost(byte_count, flop_count)


class CallTimer:
    """Times programs that repeat a call on random operands. A single launch would time the host instead."""

    def __init__(self, call: OpCall) -> None:
        self.call, self.cost = call, compute_call_cost(call)
        self.repeat_count = int(np.clip(_PROGRAM_BYTES // self.cost.bytes, 2, _MAX_REPEATS))
        self._operands: Any = None  # allocated on first use

    def _select_operands(self, operands: Any, *, shared: bool) -> tuple[Any, ...]:
        """Large operands are shared by all repeats, which still read different experts. The others are not."""
        return tuple(x if (_count_bytes(x) > _SHARED_BYTES) == shared else None for x in operands)

    def compile_program(self, backend: Backend, sharding: Any = None) -> Any:
        run = jax.jit(functools.partial(self.call.run, backend))

        def repeat_call(shared: Any, copies: list[Any]) -> Any:
            results: list[Any] = [None]
            for index, copy in enumerate(copies):
                operands = tuple(y if x is None else x for x, y in zip(shared, copy, strict=True))
                # The barrier keeps the calls in order, and returning every result keeps XLA from removing any.
                operands, results[-1] = lax.optimization_barrier((operands, results[-1]))
                operands, result = _move_pools(operands, run(operands))
                shared, copies[index] = (self._select_operands(operands, shared=flag) for flag in (True, False))
                results.append(result)
            return (shared, copies), results

        types = jax.tree.map(lambda x: x.update(sharding=sharding), self.call.operands)
        shared, copy = (self._select_operands(types, shared=flag) for flag in (True, False))
        return jax.jit(repeat_call, donate_argnums=(0, 1)).lower(shared, [copy] * self.repeat_count).compile()

    def compute_result(self, program: Callable[..., Any]) -> Any:
        """Runs `program`, and returns the result of its last call."""
        if self._operands is None:
            seeds = range(self.repeat_count)
            copies = [self._select_operands(self.call.generate_operands(seed), shared=False) for seed in seeds]
            self._operands = self._select_operands(self.call.generate_operands(), shared=True), copies
        self._operands, results = program(*self._operands)
        return results[-1]

    def measure_seconds(self, program: Callable[..., Any]) -> float:
        """Returns the median time of one call."""

        def time_round(run_count: int) -> float:
            start = time.perf_counter()
            for _ in range(run_count):
                result = self.compute_result(program)
            jax.block_until_ready((result, self._operands))
            return (time.perf_counter() - start) / run_count

        seconds = min(time_round(1), time_round(1))
        rounds = [time_round(math.ceil(_ROUND_SECONDS / seconds)) for _ in range(_ROUND_COUNT if seconds < 0.05 else 1)]
        return float(np.median(rounds)) / self.repeat_count


def _move_pools(operands: Any, result: Any) -> tuple[Any, Any]:
    """Moves the pools that a call has updated from its result to its operands, so that XLA does not copy them."""

    def is_pool(node: Any) -> bool:
        return isinstance(node, Rows) and node.plain.ndim == 3

    pools = (node for node in jax.tree.leaves(result, is_leaf=is_pool) if is_pool(node))
    return (
        jax.tree.map(lambda node: next(pools, node) if is_pool(node) else node, operands, is_leaf=is_pool),
        jax.tree.map(lambda node: None if is_pool(node) else node, result, is_leaf=is_pool),
    )


def record_work_calls(model: Model, works: Sequence[Work]) -> list[OpCall]:
    """Leaves out a call that only differs from an earlier one by a depth that it does not depend on."""
    calls: dict[Any, OpCall] = {}
    for call in (call for work in works for call in record_op_calls(model, *work)):
        skips_scoring = (
            call.op == "select_top_k_indices"
            and call.count_entries(call.operands[2]).max() <= dict(call.options)["top_k"]
        )
        if not skips_scoring:
            depth = call.depth if call.find_operands(History) else None
            calls.setdefault((call.describe(), call.request_count, call.token_count, depth), call)
    return list(calls.values())


def time_calls(calls: Sequence[OpCall], backend: Backend) -> Iterator[OpTiming]:
    """Times each call on one device, beside its XLA implementation."""
    limits = measure_limits(jax.local_devices()[0])

    def compile_programs(call: OpCall) -> list[Any]:
        return [CallTimer(call).compile_program(candidate) for candidate in (backend, XLA)]

    # Compilation takes most of the time. It runs on several threads, and ends before the first measurement.
    with ThreadPoolExecutor(os.cpu_count()) as executor:
        all_programs = list(executor.map(compile_programs, calls))
    for call, programs in zip(calls, all_programs, strict=True):
        timer = CallTimer(call)
        roofline = max(timer.cost.bytes / limits.bandwidth, timer.cost.flops / limits.rate)
        seconds, xla_seconds = map(timer.measure_seconds, programs)
        yield OpTiming(
            call.describe(), call.request_count, call.token_count, call.depth, seconds, xla_seconds, roofline
        )
