"""Continuous batching. The host plans and queues a step while the devices run the one before."""

import operator
import re
import threading
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, cast

import jax

from dsjax.cache.pools import Ring
from dsjax.cache.size import CacheSize
from dsjax.errors import CheckpointError, InputError
from dsjax.model.transformer import Model
from dsjax.serve.intake import Intake
from dsjax.serve.orders import Order, order_for
from dsjax.serve.requests import Request, Sampling
from dsjax.serve.runner import Results, Runner
from dsjax.serve.sampling import Samples
from dsjax.serve.scheduler import Chunk, RankPlan, Scheduler, Stats
from dsjax.serve.verify import REJECTED, UNUSED
from dsjax.sharding.layout import without_context_mesh
from dsjax.text.tokenizer import Tokenizer


class _Flight(NamedTuple):
    plans: list[RankPlan]
    results: Results
    awaited: bool  # whether it lands before the next step is planned


def _get_fixed_attributes(model: Model) -> dict[str, Any]:
    """Returns the attributes of `model` from which the scheduler and the cache were sized."""
    return {"config": model.config, "setup": model.setup, "cache layout": model.cache_needs()}


class Engine:
    """Any thread may add requests and call `step`, which advances everyone's.

    It decides nothing by the clock, so hosts that make the same calls run the same steps.
    """

    def __init__(self, model: Model, tokenizer: Tokenizer | None, size: CacheSize, *, prefix_cache: bool) -> None:
        self.config, self.tokenizer, self.size, self.stats = model.config, tokenizer, size, Stats()
        self.intake, drafts = Intake(model.config, tokenizer, size.max_context), model.setup.speculate
        self.stats.drafted, self.stats.accepted = [0] * drafts, [0] * drafts
        rings = any(isinstance(need, Ring) for needs in model.cache_needs() for need in needs.values())
        ranks, chunk = model.setup.layout.spec.ranks, model.setup.prefill_chunk
        self._new_scheduler = lambda: Scheduler(
            size, ranks, chunk, prefix_cache=prefix_cache, rings=rings, stats=self.stats, drafts=drafts
        )
        self.scheduler = self._new_scheduler()
        self.runner = Runner(model, size, self.scheduler.step_tokens, self.stats)
        self._fixed_attributes = _get_fixed_attributes(model)
        self._active: dict[Request, None] = {}
        self._flight: _Flight | None = None
        self._cancelled: list[Request] = []
        self._lock, self._stepping = threading.RLock(), False

    def add(self, requests: Iterable[Request], group: Hashable = None) -> None:
        """Each `group` gets a fair share of the engine. Requests without one run in the order of their arrival."""
        with self._lock:
            for request in requests:
                request.group = request.group if group is None else group
                self._active[request] = None
                self.scheduler.add(request)

    def cancel(self, requests: Iterable[Request]) -> None:
        """Stops requests and frees what they hold. Those that are done already are left alone."""
        with self._lock:
            self._cancelled += requests
            # The garbage collector may close a forgotten stream in the middle of a step, on this very thread.
            while self._cancelled and not self._stepping:
                if (request := self._cancelled.pop()) in self._active:
                    request.done = True
                    self.scheduler.remove(request)
                    del self._active[request]

    @contextmanager
    def running(self, requests: Sequence[Request]) -> Iterator[None]:
        """Adds requests, and cancels those that are unfinished when the block ends, however it ends."""
        try:
            self.add(requests, group=object())
            yield
        finally:
            self.cancel(requests)

    def warm_up(self) -> None:
        with self._lock, self._recovering():
            self.runner.warm_up()

    def step(self) -> list[Request]:
        """Queues the next step, then takes in the last one's results. Returns the requests that they finished."""
        with self._lock:
            with self._recovering():
                flight = None if self._flight and self._flight.awaited else self._launch()
                landing, self._flight = self._flight, flight
                finished = self._absorb(landing) if landing else []
            self.cancel(finished)
            return finished

    def _launch(self) -> _Flight | None:
        """A grammar needs a token before it can allow the next. And tokens should not wait for a compilation, which
        is likely to follow another.
        """
        plans, compilations = self.scheduler.schedule(), self.stats.compilations
        if not any(plan.chunks for plan in plans):
            return None
        order = self._order(plans)
        with self.runner.guard_device_calls():
            results = self.runner.run(order)
        return _Flight(plans, results, awaited=bool(order.masks) or self.stats.compilations > compilations)

    def restart(self) -> None:
        """Drops the cache, shared prefixes and all. Unfinished requests start over from the tokens that they have."""
        with self._lock:
            self._flight, self.scheduler = None, self._new_scheduler()
            requests, self._active = [request for request in self._active if not request.done], {}
            for request in requests:
                if isinstance(request, Sampling):
                    request.drop_unaccepted()
            self.add(requests)
            self.runner.reset()

    def is_current(self, model: Model) -> bool:
        """Returns whether the engine runs exactly `model`. Raises `InputError` if it cannot switch to it."""
        with self._lock:
            if self.runner.is_current(model):
                return True
        for name, value in _get_fixed_attributes(model).items():
            if value != self._fixed_attributes[name]:
                raise InputError(f"llm.model and the loaded model differ in their {name}; use dsjax.load to change it")
        return False

    def use_model(self, model: Model) -> None:
        """Runs `model` from the next step on, and drops everything that was cached for the previous one."""
        with self._lock:
            jax.block_until_ready(self.runner.state)  # so that the old cache is freed before the new one is allocated
            self.restart()
            self.runner.use_weights(model)

    @contextmanager
    def changing_weights(self, model: Model) -> Iterator[None]:
        """No step runs during the block, which changes the model's parameters. Everything cached is then dropped."""
        with self._lock:
            self.runner.release_weights()
            self.restart()
            yield
            self.runner.use_weights(model)

    @contextmanager
    def _recovering(self) -> Iterator[None]:
        """Ctrl-C can land anywhere, even while the cache is donated."""
        try:
            self._stepping = True
            with without_context_mesh():
                yield
        except BaseException as error:
            self.restart()
            # XLA passes on only the text of what the expert cache raises.
            if isinstance(error, jax.errors.JaxRuntimeError | ValueError) and (
                cause := re.search("CheckpointError: (.*)", str(error))
            ):
                raise CheckpointError(cause[1]) from None
            raise
        finally:
            self._stepping = False

    def _order(self, plans: list[RankPlan]) -> Order:
        self.stats.steps += 1
        if any(plan.prompt_tokens for plan in plans):
            bucket = self.runner.bucket(max(plan.tokens for plan in plans))
            self.stats.prefill_padding += sum(bucket - plan.tokens for plan in plans)
        return order_for(plans, self.size.slots, self.config.vocab)

    def _absorb(self, flight: _Flight) -> list[Request]:
        with self.runner.guard_device_calls():
            results = self.runner.fetch(flight.results)
        finished: list[Request] = []
        for rank, plan in enumerate(flight.plans):
            token = sample = 0
            for chunk in plan.chunks:
                request, length = cast(Request, chunk.sequence), chunk.end - chunk.start
                if not request.done:  # else it ended, or was cancelled, while this step ran
                    if request.wants_logits or request.wants_scores(chunk.start) is not None:
                        values = results.logits if request.wants_logits else results.scores
                        request.read(
                            chunk.start, jax.tree.map(operator.itemgetter((rank, slice(token, token + length))), values)
                        )
                    if isinstance(request, Sampling) and chunk.samples:
                        self._accept(request, chunk, results.samples, rank, sample)
                    if request.done:
                        finished.append(request)
                token, sample = token + length, sample + chunk.samples
        return finished

    def _accept(self, request: Sampling, chunk: Chunk, samples: Samples, rank: int, first: int) -> None:
        """Takes the tokens that stood, up to one that ends the request. Whatever follows that is not counted."""
        before = request.accepted
        for depth, token in enumerate(samples.tokens[rank, first : first + chunk.samples].tolist()):
            if token == UNUSED and depth:
                break
            if depth:
                self.stats.drafted[depth - 1] += 1
                self.stats.accepted[depth - 1] += token != REJECTED
            if token != REJECTED:
                try:
                    request.accept(samples, (rank, first + depth))
                except Exception as error:  # it has changed only this request's state, so the others continue
                    request.error, request.done = error, True
                self.stats.generated_tokens += 1
            if request.done:
                break
        self.scheduler.land(chunk, request.accepted - before)
