"""Times the interfaces on other shapes and sizes than the goals', each as a share of this machine's roofline.

python -m benchmarks.wide FOLDER
"""

import argparse
import asyncio
import functools
import gc
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

import dsjax
from benchmarks.server import batch_all, serve_all
from benchmarks.slices import slice_in
from dsjax.analysis.bench import measure_limits
from dsjax.analysis.costs import Work, step_costs
from tests.helpers import serving

GREEDY = {"temperature": 0, "ignore_eos": True}
rng = np.random.default_rng(0)


def roofline(llm: dsjax.LLM, work: Work) -> float:
    """Seconds, if each part of each step ran at the measured bandwidth or product rate."""
    limits, chunk = measure_limits(jax.devices()[0]), llm.model.setup.prefill_chunk
    steps = (Work(work.requests, min(chunk, work.tokens - at), work.depth + at) for at in range(0, work.tokens, chunk))
    costs = (cost for step in steps for cost in step_costs(llm.model, step).values())
    return sum(max(cost.bytes / limits.bandwidth, cost.flops / limits.rate) for cost in costs)


def prompts(llm: dsjax.LLM, count: int, length: int) -> np.ndarray:
    return rng.integers(2, llm.model.config.vocab, (count, length))


def seconds(call: Callable[[], object], repeats: int = 3) -> float:
    """The median, after a run that compiles. With no repeats, that one run."""
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        jax.block_until_ready(call())
        times.append(time.perf_counter() - start)
    return float(np.median(times[-repeats:]))


def engine(llm: dsjax.LLM, tokens: np.ndarray, new: int, **options) -> None:
    llm.generate(tokens, max_tokens=new, **GREEDY | options)


def pure(llm: dsjax.LLM, tokens: np.ndarray, new: int) -> object:
    return dsjax.generate(llm.model, tokens, max_tokens=new, **GREEDY)


def bodies(tokens: np.ndarray, new: int) -> list[dict]:
    return [{"prompt": prompt, "max_tokens": new, **GREEDY} for prompt in tokens.tolist()]


def prefill(llm: dsjax.LLM, length: int, run: Callable = engine) -> tuple[str, Work, float]:
    repeats = 3 if length < 300 else 1 if length < 4096 else 0
    return f"Prefill {length:,}", Work(1, length), seconds(lambda: run(llm, prompts(llm, 1, length), 1), repeats)


def decode(llm: dsjax.LLM, requests: int, run: Callable = engine) -> tuple[str, Work, float]:
    steps, repeats = (24, 2) if requests < 20 else (6, 1)
    many, one = (seconds(lambda new=new: run(llm, prompts(llm, requests, 1), new), repeats) for new in (steps + 1, 1))
    return f"Decode, batch of {requests}", Work(requests, 1, steps // 2), (many - one) / steps


def report(llm: dsjax.LLM, model: str, through: str, *timed: tuple[str, Work, float]) -> None:
    for name, work, took in timed:
        rate, share = work.requests * work.tokens / took, roofline(llm, work) / took
        print(f"| {model} | {through} | {name} | {rate:,.1f} | {share:.0%} |", flush=True)


def interfaces(folder: Path) -> None:
    llm = dsjax.load(folder, max_requests=256, cache_tokens=36_000)
    show = functools.partial(report, llm, "V4 slice")
    show("`llm.generate`", *(prefill(llm, length) for length in (1, 5, 40, 700, 32_768)))
    show("`llm.generate`", *(decode(llm, requests) for requests in (2, 7, 24, 70, 256)))
    show("Pure `generate`", prefill(llm, 300, pure), decode(llm, 1, pure), decode(llm, 24, pure))
    show("`llm.score`", prefill(llm, 1500, lambda llm, tokens, _: llm.score(tokens)))
    with serving("--model", folder) as (_, url):
        runs = {
            "`dsjax batch`": lambda llm, *work: batch_all(llm, bodies(*work)),
            "The server": lambda _, *work: asyncio.run(serve_all(url, bodies(*work))),
        }
        for through, run in runs.items():
            show(through, prefill(llm, 250, run), decode(llm, 1, run), decode(llm, 16, run))


def long_and_short(folder: Path) -> None:
    models = [dsjax.load(folder, max_context=context) for context in (4096, 1 << 20)]
    runs = [[seconds(lambda m=m: engine(m, prompts(m, 1, 16), 8), 0) for m in models] for _ in range(25)]
    ratio = np.median([long / short for short, long in runs[1:]])
    print(f"\nWith `max_context` at 1M and not 4K, a request of 16 + 8 tokens takes {ratio:.2f} times as long.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the slices are, or are to be written")
    names = {"v4-pro": "V4-Pro's widths", "v3": "V3's widths", "glm-bf16": "GLM in bf16"}
    parser.add_argument("--only", nargs="+", default=["interfaces", *names, "v4-vocabulary", "context"])
    arguments = parser.parse_args()
    folder = functools.partial(slice_in, arguments.folder)
    bandwidth, rate = measure_limits(jax.devices()[0])
    print(f"The machine moved {bandwidth / 1e9:.0f} GB/s and multiplied {rate / 1e9:,.0f} GFLOP/s.\n")
    print(f"| Model | Through | Work | Tokens/s | Of the roofline |\n{'|---' * 5}|")
    for part in arguments.only:
        gc.collect()
        if part == "interfaces":
            interfaces(folder("v4-slice"))
        elif part == "context":
            long_and_short(folder("v4-slice"))
        elif part == "v4-vocabulary":
            llm, sampled = dsjax.load(folder(part)), functools.partial(engine, temperature=1, top_p=0.9)
            report(llm, "V4, 129,280 ids", "`top_p=0.9`", *(decode(llm, requests, sampled) for requests in (1, 8, 64)))
        else:
            llm = dsjax.load(folder(part))
            report(
                llm,
                names[part],
                "`llm.generate`",
                *(prefill(llm, n) for n in (20, 900)),
                *(decode(llm, n) for n in (1, 12, 40)),
            )


if __name__ == "__main__":
    main()
