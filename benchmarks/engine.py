"""Measures the engine on mixed lengths: the host's share of the time, padding, and what a shared prefix saves.

python -m benchmarks.engine CHECKPOINT
"""

import argparse
import time
from pathlib import Path

import numpy as np

import dsjax


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--requests", type=int, default=96)
    arguments, rng = parser.parse_args(), np.random.default_rng(0)
    llm = dsjax.load(arguments.checkpoint)
    llm.warm_up()

    def prompt(length: int) -> list[int]:
        return rng.integers(2, llm.model.config.vocab, length).tolist()

    def timed(prompts: list[list[int]], **options) -> float:
        start = time.perf_counter()
        llm.generate(prompts, ignore_eos=True, **options)
        return time.perf_counter() - start

    lengths = np.exp(rng.uniform(np.log(8), np.log(600), arguments.requests)).astype(int)
    budgets = [{"max_tokens": int(count)} for count in rng.integers(4, 48, arguments.requests)]
    before, host = llm.stats, time.thread_time()  # XLA computes on threads of its own
    seconds = timed([prompt(length) for length in lengths], per_prompt=budgets, top_p=0.95)
    host, after = time.thread_time() - host, llm.stats
    prompts, padding = after.prompt_tokens - before.prompt_tokens, after.prefill_padding - before.prefill_padding
    print(f"| Measure | Result |\n|---|---|\n| The host thread's share of the time | {host / seconds:.1%} |")
    print(f"| Padding, over prompt tokens | {padding / prompts:.1%} |")
    print(f"| Compilations after `warm_up` | {after.compilations - before.compilations} |")

    prefix = prompt(4096)
    first, second = (timed([prefix + prompt(16)], max_tokens=1) for _ in range(2))
    print(
        f"| First token after a 4,096-token prefix | {first:.2f} s, and {second:.2f} s for a second request with it |"
    )


if __name__ == "__main__":
    main()
