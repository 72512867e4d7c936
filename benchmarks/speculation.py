"""Measures drafts: how many stand and what they save on the demo, and what verifying costs at real widths.

python -m benchmarks.speculation
"""

import time

import numpy as np

import dsjax
from dsjax.analysis.bench import Bench, seconds_per_call
from dsjax.analysis.costs import Work
from dsjax.analysis.shapes import attached_model

PROMPTS = ["Once upon a time", "Long ago", "Pip was a", "The fox was", "Hazel was a brave", "The owl was quiet"]


def tokens_per_second(llm: dsjax.LLM, **options) -> float:
    start = time.perf_counter()
    outs = [llm.generate(prompt, max_tokens=160, **options)[0] for prompt in PROMPTS]
    return sum(len(out.token_ids) for out in outs) / (time.perf_counter() - start)


def main() -> None:
    print(f"| Temperature | Drafts | Accepted, by position | Tokens a step | Tokens/s | Speed-up |\n{'|---' * 6}|")
    for temperature in (0, 0.7):
        models = {drafts: dsjax.load("demo", speculate=drafts) for drafts in (0, 1, 2, 4)}
        turns = [[tokens_per_second(m, temperature=temperature, seed=n) for m in models.values()] for n in range(12)]
        rates = np.median(turns[1:], axis=0)
        for (drafts, llm), rate in zip(models.items(), rates, strict=True):
            accepted, each = (
                ", ".join(f"{x:.0%}" for x in llm.stats.acceptance),
                llm.stats.generated_tokens / llm.stats.steps,
            )
            print(f"| {temperature} | {drafts} | {accepted} | {each:.1f} | {rate:,.0f} | {rate / rates[0]:.2f}x |")

    works = [Work(1, 1, 1024), Work(1, 3, 1024)]
    bench = Bench(attached_model("v4-slice"), [*works, Work(3)])  # so that three rows can sample
    one, three = seconds_per_call(*(bench.steps(work, sampled=work.tokens) for work in works))
    print(f"\nV4 slice: a step takes {1e3 * one:.1f} ms, and verifying three tokens {three / one:.2f} times that")


if __name__ == "__main__":
    main()
