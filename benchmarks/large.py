"""Converts and streams a large checkpoint. It needs room for one copy, which it deletes as it goes.

python -m benchmarks.large CHECKPOINT SMALLER
"""

import argparse
import hashlib
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.peers import in_own_process, peak_memory
from benchmarks.workloads import WORKLOADS, tokens_per_second


def timed(command: list[object]) -> tuple[float, int]:
    """Seconds until what it wrote is on the disk, and its peak memory."""
    start = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(list(map(str, command))).pid, 0)
    assert status == 0
    os.sync()
    return time.perf_counter() - start, usage.ru_maxrss * 1024


def contents(folder: Path) -> str:
    from dsjax.checkpoint.source import Source

    source, digest = Source.find(folder), hashlib.sha1()
    for tensor in sorted(source.tensors(source.config()), key=lambda tensor: tensor.name):
        digest.update(f"{tensor.name} {tensor.dtype} {tensor.shape}".encode() + tensor.read().tobytes())
    return digest.hexdigest()


def kill_when(command: list[object], ready: Callable[[], bool]) -> None:
    with subprocess.Popen(list(map(str, command))) as process:
        while process.poll() is None and not ready():
            time.sleep(0.0005)
        process.kill()


def convert(source: Path, target: Path) -> None:
    command, rng = [sys.executable, "-m", "dsjax", "convert", source, target], random.Random(0)
    for file in source.iterdir():  # so that both read from the page cache
        subprocess.run(["cat", file], stdout=subprocess.DEVNULL, check=True)
    copying, _ = timed(["cp", "-rL", source, target])
    shutil.rmtree(target)
    converting, memory = timed(command)
    shutil.rmtree(target)
    print(f"`cp` takes {copying:.1f} s. `dsjax convert` takes {converting:.1f} s, which is", end=" ")
    print(f"{copying / converting:.2f} of its speed, in at most {memory / 1e9:.2f} GB of memory.")
    for _ in range(3):
        end = time.monotonic() + rng.uniform(0.2, 0.4) * converting
        kill_when(command, lambda end=end: time.monotonic() > end)
    kill_when(command, (target / "_CHECKPOINT_METADATA").exists)  # the first file of the final commit
    if (target / "dsjax-convert.json").exists():
        timed(command)
    same = in_own_process(contents, target) == in_own_process(contents, source)
    print(f"Killed three times at random and once in the final commit, it resumed to the same tensors: {same}.\n")


def generating(llm) -> Callable[[list[list[int]], int], object]:
    run = lambda prompts, new: llm.generate(prompts, max_tokens=new, temperature=0, ignore_eos=True)  # noqa: E731
    tokens_per_second(run, WORKLOADS["prefill"], llm.model.config.vocab, 1)  # reads nearly every expert
    return run


def with_a_small_cache(source: Path) -> str:
    import dsjax
    from dsjax.serve.fit import weight_bytes

    llm = dsjax.load(source, expert_cache="2GiB")
    rate = tokens_per_second(generating(llm), WORKLOADS["decode"], llm.model.config.vocab, 3)
    return (
        f'With `expert_cache="2GiB"`, {weight_bytes(llm.model) / 1e9:.2f} GB of weights are resident and the peak is '
        f"{peak_memory() / 1e9:.2f} GB. It decodes {rate:.0f} tokens/s, with {llm.expert_stats.hit_rate:.0%} hits."
    )


def with_every_expert_cached(source: Path) -> str:
    """By turns, since the machine's speed drifts."""
    import dsjax

    runs = [generating(dsjax.load(source, expert_cache=size)) for size in (None, "1TiB")]
    rates = np.array([[tokens_per_second(run, WORKLOADS["decode"], 8192, 1) for run in runs] for _ in range(9)])
    share = np.median(rates[:, 1] / rates[:, 0])
    return f"With every expert cached, the V4 slice decodes at {share:.0%} of resident speed."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("smaller", type=Path, help="one that fits in memory twice")
    parser.add_argument("--parts", nargs="+", choices=["convert", "stream"], default=["convert", "stream"])
    arguments = parser.parse_args()
    if "convert" in arguments.parts:
        with tempfile.TemporaryDirectory(dir=arguments.checkpoint.parent) as folder:
            convert(arguments.checkpoint, Path(folder) / "copy")
    if "stream" in arguments.parts:
        print(in_own_process(with_a_small_cache, arguments.checkpoint))
        print(in_own_process(with_every_expert_cached, arguments.smaller))


if __name__ == "__main__":
    main()
