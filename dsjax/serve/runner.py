"""The engine's device side: its compiled programs and the state that they update."""

import functools
import operator
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import jax
import numpy as np

from dsjax.cache.size import CacheSize, pages_for
from dsjax.errors import CheckpointError
from dsjax.model.build import named_parameters
from dsjax.model.moe import StreamedExperts, mixtures
from dsjax.model.transformer import Model
from dsjax.ops.dispatch import compile_program
from dsjax.progress import elapsed
from dsjax.serve import programs
from dsjax.serve.options import SamplingOptions
from dsjax.serve.orders import Admission, Order
from dsjax.serve.sampling import Adjustments, Settings, mask_bytes
from dsjax.serve.scheduler import Copy, Stats


class Results(NamedTuple):
    """By rank, then by row. They are on their way to the host."""

    samples: Any
    scores: Any
    logits: Any


def token_buckets(most: int, drafts: int = 0) -> list[int]:
    """Steps are padded to these sizes, and nothing else about a step leads to a compilation."""
    decoding = (requests * (1 + drafts) for requests in (1, 4, 16, 32, 64))
    return sorted({size for size in (*decoding, -(-most // 4), -(-most // 2), most) if size <= most})


class Runner:
    def __init__(self, model: Model, size: CacheSize, step_tokens: int, stats: Stats) -> None:
        self.size, self.buckets, self._stats = size, token_buckets(step_tokens, model.setup.speculate), stats
        self._layout, self._vocab = model.setup.layout, model.config.vocab
        self._ranks, self._backend = self._layout.spec.ranks, model.setup.backend
        self.programs: dict[tuple[str, int], Any] = {}
        self.state: Any = None
        self._signature: Any = None
        self.tree: Any = None
        self.use_weights(model)
        self.broadcast_step: Callable[[Order], object] | None = None  # to hosts that follow this one
        self.broadcast_reset: Callable[[], object] | None = None
        self.guard_device_calls: Callable[[], AbstractContextManager[None]] = nullcontext  # around `run` and `fetch`
        self.reset()
        self._allocate()  # now, so that a model that is loaded next sees what is left

    def reset(self) -> None:
        """Forgets the device's state, as after a step that was interrupted while it held the donated buffers."""
        if self.broadcast_reset:
            self.broadcast_reset()
        slots = self._ranks * self.size.slots
        self.state = None
        self._table = np.zeros((slots, pages_for(self.size.max_context)), np.int32)
        self._settings = Settings.defaults(slots)
        self._device_settings, self._banned = None, np.zeros((slots, mask_bytes(self._vocab)), np.uint8)

    def use_weights(self, model: Model) -> None:
        """Runs `model` from now on. The compiled programs are kept unless its structure, shapes or dtypes differ."""
        self._weights, self.tree = jax.tree.flatten(model)
        self._parameters = [parameter for *_, parameter in named_parameters(model)]
        self._parameter_values = [parameter.get_raw_value() for parameter in self._parameters]
        self._streams = any(isinstance(moe.experts, StreamedExperts) for moe in mixtures(model))
        signature = (self.tree, [(weight.shape, weight.dtype) for weight in self._weights])
        if signature != self._signature:
            self.programs, self._signature = {}, signature

    def release_weights(self) -> None:
        """Drops the references to the weights. Programs raise `CheckpointError` until the next `use_weights`."""
        jax.block_until_ready(self.state)
        self._weights, self._parameter_values = [], []

    def is_current(self, model: Model) -> bool:
        """Returns whether the programs run exactly `model`. It flattens the model, which is too slow for every step."""
        self._require_weights()
        weights, tree = jax.tree.flatten(model)
        is_same = self.tree == tree and all(map(operator.is_, weights, self._weights))
        return is_same and not any(isinstance(weight, jax.Array) and weight.is_deleted() for weight in weights)

    def has_stale_values(self) -> bool:
        """Returns whether a parameter has been assigned to since `use_weights`. It does not flatten the model."""
        values = (parameter.get_raw_value() for parameter in self._parameters)
        return any(map(operator.is_not, values, self._parameter_values))

    def _require_weights(self) -> None:
        if not self._weights:
            raise CheckpointError(
                "update_weights failed part of the way through; call it again, or load the model anew"
            )

    def warm_up(self) -> None:
        """Compiles every program, by running it on padding."""
        nothing: list[list[Any]] = [[] for _ in range(self._ranks)]
        for bucket in self.buckets:
            padding = [[programs.Row()] * bucket] * self._ranks
            self.run(Order([], [], [[Copy()]] * self._ranks, padding, nothing, nothing, logits=True))
        self._adjust(Admission(-1, SamplingOptions(), (0, 0), 0, [], []))
        jax.block_until_ready(self.state)

    def bucket(self, tokens: int) -> int:
        return next(size for size in self.buckets if size >= tokens)

    def run(self, order: Order) -> Results:
        """Queues a step on the devices, and returns without waiting for it."""
        if self.broadcast_step:
            self.broadcast_step(order)
        self._allocate()
        self._update_tables(order)
        self._copy(order.restores)
        bucket = self.bucket(max(map(len, order.rows)))
        rows = self._by_rank(order.rows, bucket, programs.Row())
        self.state, samples, hidden = self._call(
            "step", bucket, programs.run_step, self.state, rows, self._device_settings
        )
        self._copy(order.saves)
        scores = logits = None
        if order.targets is not None:
            scores = self._call(
                "scores", bucket, programs.run_scores, hidden, self._by_rank(order.targets, bucket, (0, 0))
            )
        if order.logits:
            logits = self._call("logits", bucket, programs.run_logits, hidden)
        return Results(samples, scores, logits)

    def fetch(self, results: Results) -> Results:
        """Waits for a step's results."""
        return jax.tree.map(lambda x: np.asarray(x).reshape(self._ranks, -1, *x.shape[1:]), results)

    def _allocate(self) -> None:
        if self.state is None:
            self.state = self._call("cache", 0, functools.partial(programs.initial_state, size=self.size))

    def _update_tables(self, order: Order) -> None:
        for admission in order.admissions:
            for column, value in zip(
                self._settings,
                Settings.of(admission.options, admission.key, admission.limit, admission.guided),
                strict=True,
            ):
                column[admission.slot] = value
            if admission.options.adjusts_logits or admission.guided:
                self._adjust(admission)
        if order.admissions or self._device_settings is None:
            self._device_settings = jax.tree.map(self._put, self._settings)
        stale = [(a.slot, "00" * self._banned.shape[1]) for a in order.admissions if self._banned[a.slot].any()]
        for slot, bits in (*stale, *order.masks):
            self._banned[slot] = np.frombuffer(bytes.fromhex(bits), np.uint8, self._banned.shape[1])
        if stale or order.masks:
            self.state = self.state._replace(
                adjustments=self.state.adjustments._replace(banned=self._put(self._banned))
            )
        if order.page_entries:
            slots, indices, pages = zip(*order.page_entries, strict=True)
            self._table[slots, indices] = pages
            self.state = self.state._replace(cache=self.state.cache._replace(page_table=self._put(self._table)))

    def _adjust(self, admission: Admission) -> None:
        own = Adjustments.of(admission.options, admission.prompt, admission.generated, self._vocab)
        owner, slot = divmod(admission.slot, self.size.slots)
        slots = np.where(np.arange(self._ranks) == owner, slot, -1).astype(np.int32)
        row = jax.tree.map(lambda x: np.tile(x, (self._ranks, 1)), own)
        self.state = self._call("adjust", 0, programs.run_adjust, self.state, *jax.tree.map(self._put, (slots, row)))

    def _copy(self, copies: list[list[Copy]]) -> None:
        for index in range(max(map(len, copies))):
            pairs = [list(rank[index] if index < len(rank) else Copy()) for rank in copies]
            self.state = self._call("copy", 0, programs.run_copy, self.state, self._by_rank(pairs, 2, (0, 0)))

    def _by_rank(self, values: list[list[Any]], length: int, padding: Any) -> jax.Array:
        return self._put(np.array([x for rank in values for x in (*rank, *[padding] * (length - len(rank)))], np.int32))

    def _put(self, array: np.ndarray) -> jax.Array:
        """Takes a copy, since a CPU device would otherwise read the array while the host plans the next step in it."""
        return jax.make_array_from_callback(array.shape, self._layout.sharding("requests"), lambda i: array[i].copy())

    def _call(self, name: str, bucket: int, program: Callable[..., Any], *arguments: Any) -> Any:
        self._require_weights()
        if (name, bucket) not in self.programs:
            jitted = jit_program(self.tree, program, arguments)
            with elapsed(f"Compiling the {name} program" + (f" of size {bucket}" if bucket else "")):
                compiled = compile_program(jitted.trace(self._weights, *arguments), self._backend)
            # With a callback in it, a compiled program is dispatched from Python, and a jitted one is not.
            self.programs[name, bucket] = jitted if self._streams else compiled
            self._stats.compilations += 1
        return self.programs[name, bucket](self._weights, *arguments)


def jit_program(tree: Any, program: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """A function of the weights and `arguments`. A state among those is donated."""
    updates_state = bool(arguments) and isinstance(arguments[0], programs.State)
    return jax.jit(functools.partial(_run_program, tree, program), donate_argnums=(1,) if updates_state else ())


def _run_program(tree: Any, program: Callable[..., Any], weights: list[Any], *arguments: Any) -> Any:
    """Runs a program on every rank. What the host reads is gathered, so that one host can read all of it."""
    model = jax.tree.unflatten(tree, weights)
    results, whole = model.on_ranks(program, *arguments), model.setup.layout.sharding()
    with model.setup.layout.active():
        if program is programs.run_step:
            return results[0], jax.reshard(results[1], whole), results[2]
        return results if isinstance(results, programs.State) else jax.reshard(results, whole)
