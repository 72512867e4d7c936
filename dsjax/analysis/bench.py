"""Times the engine's steps on random weights, beside what the same device can stream and multiply."""

import copy
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dsjax.analysis.costs import Cost, Work, step_costs, total
from dsjax.analysis.profile import profile
from dsjax.analysis.random_weights import fill_randomly
from dsjax.analysis.shapes import model_settings
from dsjax.cache.pools import Cache
from dsjax.cache.size import PAGE_TOKENS, pages_for
from dsjax.config import LatentConfig, parse_config
from dsjax.errors import InputError
from dsjax.model.checks import validate_kernels
from dsjax.model.transformer import Model
from dsjax.ops import noise
from dsjax.ops.attention import AttentionForm
from dsjax.ops.formats import Rows
from dsjax.serve.fit import device_memory, fit_cache
from dsjax.serve.orders import Order
from dsjax.serve.programs import Row
from dsjax.serve.runner import Runner
from dsjax.serve.scheduler import Stats

_SECONDS, _ROUNDS = 0.4, 3  # of one round of timing, at least, and the rounds whose median counts


class Limits(NamedTuple):
    """One device's, as measured."""

    bandwidth: float  # bytes in a second
    rate: float  # of bf16 products, in operations a second


@dataclass(frozen=True)
class Timing:
    """Requests and tokens are over all ranks. Bytes and shares are one device's."""

    kind: str
    requests: int
    tokens: int  # for each request
    depth: int
    seconds: float
    tokens_per_second: float
    live_bytes: float
    bandwidth_share: float
    rate_share: float
    attention: str


def seconds_per_call(*candidates: Callable[[], Any]) -> list[float]:
    """Calls are queued one behind the other, as the engine queues its steps.

    Several candidates take short turns, and are compared within each round, so that a machine's drift cancels.
    """

    def timed(call: Callable[[], Any], calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            result = call()
        jax.block_until_ready(result)
        return (time.perf_counter() - start) / calls

    once = [min(timed(call, 1), timed(call, 1)) for call in candidates]  # the first compiles
    turn = _SECONDS if len(candidates) == 1 else _SECONDS / 4
    rounds = _ROUNDS if len(candidates) == 1 else int(np.clip(20 / sum(max(turn, x) for x in once), _ROUNDS, 60))
    counts = [min(200, int(turn / seconds) + 1) for seconds in once]
    times = np.array([list(map(timed, candidates, counts)) for _ in range(rounds)])
    return list(np.median(times[:, 0]) * np.median(times / times[:, :1], axis=0))


@functools.cache
def measure_limits(device: Any) -> Limits:
    """The bandwidth is the better of a copy's and a sum's, over an array far larger than any cache."""
    rows, side = (1 << 15, 2048) if device.platform == "cpu" else (1 << 17, 8192)
    change, add = jax.jit(lambda x: x + 1, donate_argnums=0), jax.jit(lambda x: x.sum(axis=1))
    product = jax.jit(lambda x: jnp.einsum("tk,nk->tn", x, x, preferred_element_type=jnp.float32))
    with jax.default_device(device):
        array, matrix = noise.floats(0, (rows, 1 << 12)), noise.floats(1, (side, side), jnp.bfloat16)

    def change_in_place() -> jax.Array:
        nonlocal array
        array = change(array)
        return array

    seconds = min(seconds_per_call(change_in_place)[0] / 2, seconds_per_call(lambda: add(array))[0])
    return Limits(array.nbytes / seconds, 2 * side**3 / seconds_per_call(lambda: product(matrix))[0])


class Bench:
    """A model of shapes, given random weights and a cache of random rows that is large enough for each of `works`."""

    def __init__(self, model: Model, works: Sequence[Work]) -> None:
        longest, self.layout = max(work.depth + work.tokens for work in works), model.setup.layout
        if longest > model.config.max_positions:
            raise InputError(f"the model takes {model.config.max_positions:,} tokens, not {longest:,}")
        size = fit_cache(
            model,
            device_memory(self.layout.devices),
            max_context=longest,
            max_requests=max(work.requests for work in works),
            cache_tokens=PAGE_TOKENS * max(work.requests * pages_for(work.depth + work.tokens) for work in works),
        )
        validate_kernels(model)
        self.model = fill_randomly(model)
        self.runner = Runner(model, size, size.step_tokens(model.setup.prefill_chunk, model.setup.speculate), Stats())
        fill = jax.jit(lambda model, cache: model.on_ranks(_with_random_rows, cache), donate_argnums=1)
        self.runner.state = self.runner.state._replace(cache=fill(model, self.runner.state.cache))
        self._runners = {"auto": self.runner}
        self._flight: Any = None

    def _runner(self, attention: AttentionForm) -> Runner:
        """For another form of attention, on the same weights and cache."""
        if attention == "expanded" and not isinstance(self.model.config, LatentConfig):
            raise InputError("V4 has no latent attention, so it has no expanded form")
        if attention not in self._runners:
            model, runner = self.model.replace_setup(attention=attention), copy.copy(self.runner)
            runner.programs, runner.tree = {}, jax.tree.structure(model)
            self._runners[attention] = runner
        return self._runners[attention]

    def steps(self, work: Work, attention: AttentionForm = "auto", sampled: int = 1) -> Callable[[], Any]:
        """A function that queues the work, with other tokens each time, so that other experts are read."""
        ranks, slots, pages = self.layout.spec.ranks, self.runner.size.slots, pages_for(work.depth + work.tokens)
        entries = [
            (rank * slots + slot, index, slot * pages + index)
            for rank, slot, index in np.ndindex(ranks, work.requests, pages)
        ]
        rng, nothing, chunk = np.random.default_rng(0), [[]] * ranks, self.runner.buckets[-1]  # type: ignore[var-annotated]
        slot, offset = np.divmod(np.arange(work.requests * work.tokens), work.tokens)
        runner = self._runner(attention)

        def queue() -> Any:
            tokens = rng.integers(0, self.model.config.vocab, (ranks, len(slot)))
            columns = Row(tokens, work.depth + offset, slot, sampled=offset >= work.tokens - sampled)
            rows = np.stack(np.broadcast_arrays(*columns), axis=-1)
            for start in range(0, len(slot), chunk):
                runner.state = self.runner.state
                results = runner.run(Order([], entries, nothing, rows[:, start:][:, :chunk].tolist(), nothing))
                self.runner.state, before, self._flight = runner.state, self._flight, results
                jax.block_until_ready(before)  # as the engine does. A long queue can deadlock several CPU devices
                entries.clear()
            return results

        return queue

    def chunks(self, work: Work) -> Iterator[Work]:
        """The steps that a prompt is cut into."""
        chunk = max(1, self.runner.buckets[-1] // work.requests)
        for start in range(0, work.tokens, chunk):
            yield Work(work.requests, min(chunk, work.tokens - start), work.depth + start)

    def costs(self, work: Work) -> dict[str, Cost]:
        steps = [step_costs(self.model, step) for step in self.chunks(work)]
        return {part: total(step.get(part, Cost()) for step in steps) for part in steps[-1]}

    def time(self, work: Work) -> Timing:
        return self.compare(work, ["auto"])[0]

    def compare(self, work: Work, forms: Sequence[AttentionForm]) -> list[Timing]:
        """Live bytes and shares are those that the work needs, whatever a form spends on it."""
        limits, cost = measure_limits(self.layout.mesh.local_devices[0]), total(self.costs(work).values())
        requests, kind = work.requests * self.layout.spec.ranks, "decode" if work.tokens == 1 else "prefill"

        def timing(seconds: float, form: str) -> Timing:
            shares = cost.bytes / seconds / limits.bandwidth, cost.flops / seconds / limits.rate
            return Timing(
                kind, requests, *work[1:], seconds, requests * work.tokens / seconds, cost.bytes, *shares, form
            )

        return list(map(timing, seconds_per_call(*(self.steps(work, form) for form in forms)), forms))

    def profile(self, work: Work, seconds: float, folder: Path) -> dict[str, float]:
        """Seconds by part, for work that has been timed at `seconds`."""
        tokens, chunk = work.requests * work.tokens, self.runner.buckets[-1]
        if tokens > chunk and self.runner.bucket(tokens % chunk or chunk) < chunk:
            raise InputError(f"a profile covers one program, so --prefill must be a multiple of the chunk, {chunk}")
        compiled = self.runner.programs["step", self.runner.bucket(min(tokens, chunk))]
        return profile(self.steps(work), min(50, int(_SECONDS * _ROUNDS / seconds) + 1), compiled, folder)


def _with_random_rows(model: Model, cache: Cache) -> Cache:
    pools, tree = jax.tree.flatten(cache.layers, is_leaf=lambda node: isinstance(node, Rows))
    return cache._replace(layers=jax.tree.unflatten(tree, [noise.rows(*pair) for pair in enumerate(pools)]))


def default_models() -> list[str]:
    return ["demo"] if jax.default_backend() == "cpu" else ["v4-flash-8", "glm-5.2-4"]


def default_works(
    model: str, batches: list[int] | None, depths: list[int] | None, prompts: list[int] | None
) -> list[Work]:
    """Every batch and prompt at every depth. Without `depths`, the long context is timed for the first batch alone."""
    many, prompt, shallow, deep = (
        (16, 512, 0, 8 << 10) if jax.default_backend() == "cpu" else (64, 8192, 1 << 10, 128 << 10)
    )
    batches, deep = batches or [1, many], min(deep, parse_config(model_settings(model)).max_positions - 1)
    works = [Work(1, tokens, depth) for tokens in prompts or [prompt] for depth in depths or [0] if tokens]
    works += [Work(requests, 1, depth) for requests in batches for depth in depths or [shallow] if requests]
    if not works:
        raise InputError("--batch and --prefill are both 0, so there is nothing to time")
    return works if depths or not batches[0] else [*works, Work(batches[0], 1, deep)]
