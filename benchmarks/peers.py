"""Times dsjax beside llama.cpp and transformers, on the same weights and the same CPU or GPU.

python -m benchmarks.peers CHECKPOINT --llama-cpp LLAMA_CPP --transformers
"""

import argparse
import functools
import json
import multiprocessing
import os
import resource
import statistics
import subprocess
from pathlib import Path

from benchmarks.to_llama import gguf_of
from benchmarks.workloads import WORKLOADS, Workload, tokens_per_second

THREADS = len(os.sched_getaffinity(0))
DECODE_TURNS = 5  # one request's decoding follows the memory's speed, which a virtual machine's neighbours change
Rates = dict[str, float]


def time_dsjax(checkpoint: Path, work: Workload, repeats: int) -> tuple[float, int]:
    import dsjax

    llm = dsjax.load(checkpoint)

    def generate(prompts: list[list[int]], new: int) -> None:
        llm.generate(prompts, max_tokens=new, temperature=0, ignore_eos=True)

    return tokens_per_second(generate, work, llm.model.config.vocab, repeats), peak_memory()


def time_transformers(checkpoint: Path, works: list[Workload]) -> Rates:
    """The deep workloads are left out: transformers runs out of memory on them."""
    import torch

    from scripts.reference_model import reference_model

    model = reference_model(checkpoint, torch.bfloat16).to("cuda" if torch.cuda.is_available() else "cpu")

    def generate(prompts: list[list[int]], new: int) -> None:
        ids = torch.tensor(prompts, device=model.device)
        model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=new, min_new_tokens=new, do_sample=False
        ).tolist()  # waits for a GPU

    most = 32 if torch.cuda.is_available() else 8
    works = [
        work._replace(steps=min(work.steps, most if work.requests == 1 else 4)) for work in works if not work.depth
    ]
    return {work.name: tokens_per_second(generate, work, model.config.vocab_size, 1) for work in works}


def _llama(program: Path, gguf: Path, flags: str) -> list[dict]:
    command = [program, "-m", gguf, "-t", str(THREADS), *flags.split()]
    lines = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()
    return [json.loads(line) for line in lines if line.startswith("{")]


@functools.cache
def _llama_at_depth(program: Path, gguf: Path, flags: str) -> list[dict]:
    """Filling the cache takes minutes, so the deep prefill and the deep decode come from one run."""
    return _llama(program, gguf, f"{flags} -p 512 -n 32")


def time_llama_cpp(binaries: Path, gguf: Path, work: Workload, repeats: int) -> float:
    if work.requests > 1:
        flags = f"-fa on -c 4096 -npp {work.prompt} -ntg {3 * work.steps} -npl {work.requests} --output-format jsonl"
        return _llama(binaries / "llama-batched-bench", gguf, flags)[-1]["speed_tg"]
    program, flags = binaries / "llama-bench", f"-fa 1 -d {work.depth} -r {repeats} -o jsonl"
    if work.depth:
        result = _llama_at_depth(program, gguf, flags)[bool(work.steps)]
    else:
        [result] = _llama(program, gguf, f"{flags} -p {0 if work.steps else work.prompt} -n {work.steps}")
    return statistics.median(result["samples_ts"])


def peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def in_own_process(function, *arguments):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument(
        "--llama-cpp", type=Path, help="its source, with llama-bench and llama-batched-bench in build/bin"
    )
    parser.add_argument("--transformers", action="store_true")
    parser.add_argument(
        "--work", nargs="+", choices=WORKLOADS, default=[name for name in WORKLOADS if "2048" not in name]
    )
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    works = [WORKLOADS[name] for name in arguments.work]

    gguf = arguments.llama_cpp and gguf_of(arguments.llama_cpp, arguments.checkpoint)
    ours, peers, memory = {}, dict[str, Rates](), 0
    for work in works:  # by turns, since a machine's speed drifts
        mine, llama = [], []
        for _ in range(DECODE_TURNS if gguf and work == WORKLOADS["decode"] else 1):
            rate, peak = in_own_process(time_dsjax, arguments.checkpoint, work, arguments.repeats)
            mine.append(rate)
            memory = max(memory, peak)
            if gguf:
                llama.append(time_llama_cpp(arguments.llama_cpp / "build/bin", gguf, work, arguments.repeats))
        ours[work.name] = statistics.median(mine)
        if gguf:
            peers.setdefault("llama.cpp", {})[work.name] = statistics.median(llama)
    if arguments.transformers:
        peers["transformers"] = in_own_process(time_transformers, arguments.checkpoint, works)

    print(
        f"| Tokens per second | {' | '.join(['dsjax', *peers])} | Over the faster peer |\n{'|---' * (len(peers) + 3)}|"
    )
    for name, rate in ours.items():
        theirs = [rates.get(name) for rates in peers.values()]
        ratio = f"{rate / max(filter(None, theirs)):.2f}x" if any(theirs) else "-"
        print(f"| {name} | {' | '.join(f'{x:.1f}' if x else '-' for x in (rate, *theirs))} | {ratio} |")
    stored = sum(file.stat().st_size for file in arguments.checkpoint.glob("*.safetensors"))
    print(
        f"\ndsjax's peak memory: {memory / 1e9:.2f} GB, for a checkpoint of {stored / 1e9:.2f} GB. Threads: {THREADS}."
    )


if __name__ == "__main__":
    main()
