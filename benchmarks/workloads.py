"""The workloads, and how a generator that is driven from Python is timed on them."""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Workload(NamedTuple):
    """Times `prompt` tokens of prefill if there are no `steps`, and otherwise the decode steps alone."""

    name: str
    depth: int = 0  # tokens in the cache beforehand
    prompt: int = 1
    steps: int = 0
    requests: int = 1


WORKLOADS = {
    "prefill": Workload("Prefill 512", prompt=512),
    "decode": Workload("Decode, one request", steps=32),
    "decode-16": Workload("Decode, 16 requests, total", prompt=64, steps=16, requests=16),
    "prefill-deep": Workload("Prefill 512 after 8,192", depth=8192, prompt=512),
    "decode-deep": Workload("Decode after 8,192", depth=8192, steps=32),
    "prefill-2048": Workload("Prefill 2,048", prompt=2048),
    "decode-2048": Workload("Decode after 2,048", prompt=2048, steps=32),
}

Generate = Callable[[list[list[int]], int], object]


def tokens_per_second(generate: Generate, work: Workload, vocab: int, repeats: int) -> float:
    """The median over fresh prompts, after one untimed run. `generate(prompts, new tokens)` may reuse a prefix.

    Decoding is the difference between generating `steps + 1` tokens and one, so that only public calls are timed.
    """
    rng = np.random.default_rng(0)
    prefix = np.random.default_rng(1).integers(2, vocab, work.depth).tolist()

    def seconds(new: int) -> float:
        prompts = [prefix + rng.integers(2, vocab, work.prompt).tolist() for _ in range(work.requests)]
        start = time.perf_counter()
        generate(prompts, new)
        return time.perf_counter() - start

    if not work.steps:
        return work.prompt / float(np.median([seconds(1) for _ in range(repeats + 1)][1:]))
    steps = work.steps if work.requests == 1 else 3 * work.steps  # so that the prefill's noise matters less
    seconds(steps + 1)
    return work.requests * steps / float(np.median([seconds(steps + 1) - seconds(1) for _ in range(repeats)]))
