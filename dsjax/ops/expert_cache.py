"""Experts that stay on disk: a host cache with a byte cap, and the product that runs over it."""

import functools
import itertools
import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.experimental.buffer_callback import buffer_callback

from dsjax.errors import CapacityError
from dsjax.ops.formats import Weight, to_bits

_READERS = 16

Shapes = tuple[Weight, ...]  # one expert's gate, up and down
Fetch = Callable[[int, Weight], None]  # reads an expert's matrix into arrays


@dataclass
class ExpertStats:
    """Counted in matrices, of which an expert has three."""

    hits: int = 0
    misses: int = 0
    bytes_read: int = 0

    @property
    def hit_rate(self) -> float:
        return self.hits / max(1, self.hits + self.misses)


def _size(shapes: Any) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(shapes))


class _Pool:
    """Slots for matrices of one shape. Memory is taken from the system as slots are first filled."""

    def __init__(self, like: Weight, slots: int, allocate: Callable[..., np.ndarray]) -> None:
        self.stack: Any = jax.tree.map(lambda x: allocate((slots, *x.shape), x.dtype), like)
        self.slots, self.size = slots, _size(like)
        self.clear()

    def clear(self) -> None:
        self.held: OrderedDict[tuple[int, int], int] = OrderedDict()  # (layer, expert) to slot, stalest first
        self.free = list(reversed(range(self.slots)))

    def slot(self, index: int | slice) -> Weight:
        return Weight(*(array[index] for array in self.stack if array is not None))


class ExpertCache:
    def __init__(
        self, capacity: int, layers: Sequence[Shapes], experts: int, allocate: Callable[..., np.ndarray]
    ) -> None:
        """Each format of expert gets a share of `capacity` for each of the `layers` that has it."""
        formats = dict.fromkeys(layers)
        spare = capacity - (least := sum(map(_size, formats)))
        if spare < 0:
            raise CapacityError(f"expert_cache must hold one expert, which is {least:,} bytes, but is {capacity:,}")
        slots = {f: min(experts * layers.count(f), 1 + spare * layers.count(f) // _size(layers)) for f in formats}
        pools = {f: [_Pool(like, slots[f], allocate) for like in f] for f in formats}
        self.layers, self._pools = list(layers), [pools[shapes] for shapes in layers]
        self.arrays = [array for group in pools.values() for pool in group for array in jax.tree.leaves(pool.stack)]
        self.stats, self._lock, self._readers = ExpertStats(), threading.Lock(), ThreadPoolExecutor(_READERS)
        self._fetches: Sequence[Sequence[Fetch]] = []

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays)

    def attach(self, fetches: Sequence[Sequence[Fetch]]) -> None:
        """Says how to read each layer's three matrices, and forgets whatever was read before."""
        with self._lock:
            self._fetches = fetches
            for pools in self._pools:
                for pool in pools:
                    pool.clear()

    def products(self, layer: Array, x: Array, matrices: Sequence[int], order: Array, bounds: Array) -> Any:
        """`cpu.multiply_groups` with each of a layer's `matrices`. Only these operands cross."""
        shapes = [jax.ShapeDtypeStruct((len(order), self.layers[0][m].shape[0]), np.float32) for m in matrices]

        def in_place(_: Any, outs: Sequence[Any], *operands: Any) -> None:
            self._multiply(matrices, list(map(np.asarray, outs)), *map(np.asarray, operands))

        def by_copy(*operands: Any) -> list[np.ndarray]:
            outs = [np.empty(like.shape, like.dtype) for like in shapes]
            in_place(None, outs, *operands)
            return outs

        on_cpu, elsewhere = buffer_callback(in_place, shapes), functools.partial(jax.pure_callback, by_copy, shapes)
        return lax.platform_dependent(to_bits(x), layer, order, bounds, cpu=on_cpu, default=elsewhere)

    def _multiply(
        self, matrices: Sequence[int], outs: Sequence[np.ndarray], x: Any, layer: Any, order: Any, bounds: Any
    ) -> None:
        from dsjax.ops.cpu import host

        layer, runs = int(layer), list(itertools.pairwise(bounds.tolist()))
        chosen = [expert for expert, (start, end) in enumerate(runs) if end > start]

        def task(matrix: int, out: np.ndarray, part: dict[int, int]) -> Callable[[], None]:
            slots, by_slot = sorted(part), np.zeros(max(part) + 2, np.int32)
            # The kernel finds a row of x from the length of `out`, so it can take some of the rows.
            rows = [order[slice(*runs[part[slot]])] for slot in slots]
            by_slot[1:][slots] = list(map(len, rows))
            stack = self._pools[layer][matrix].slot(slice(len(by_slot) - 1))
            return host.product(x, stack, np.concatenate(rows), by_slot.cumsum(dtype=np.int32), out)

        with self._lock:
            for parts in zip(*(self._in_parts(layer, matrix, list(chosen)) for matrix in matrices), strict=True):
                host.run_together(list(map(task, matrices, outs, parts)), outs[0].size * x.shape[1])

    def _in_parts(self, layer: int, matrix: int, experts: list[int]) -> Iterator[dict[int, int]]:
        """Yields the experts by slot, as many at a time as fit. Those that are here go first, before any is evicted.

        A part's slots are the newest in the pool, so filling one never takes another of them.
        """
        pool, fetch = self._pools[layer][matrix], self._fetches[layer][matrix]
        experts.sort(key=lambda expert: (layer, expert) not in pool.held)
        for first in range(0, len(experts), pool.slots):
            part, missing = {}, {}
            for expert in experts[first : first + pool.slots]:
                if (layer, expert) in pool.held:
                    pool.held.move_to_end((layer, expert))
                    part[pool.held[layer, expert]] = expert
                else:
                    missing[pool.free.pop() if pool.free else pool.held.popitem(last=False)[1]] = expert
            reads = [self._readers.submit(fetch, expert, pool.slot(slot)) for slot, expert in missing.items()]
            if errors := [error for read in reads if (error := read.exception())]:  # waits for all
                pool.free += missing
                raise errors[0]
            pool.held.update({(layer, expert): slot for slot, expert in missing.items()})
            self.stats.hits += len(part)
            self.stats.misses += len(missing)
            self.stats.bytes_read += len(missing) * pool.size
            yield part | missing
