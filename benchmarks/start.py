"""Times the start of the command, and loading beside a plain read of the files.

python -m benchmarks.start CHECKPOINT
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

import dsjax


def until_output(*arguments: str, **environment: str) -> float:
    start = time.perf_counter()
    command = [sys.executable, "-m", "dsjax", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | environment) as process:
        process.stdout.read(1)
        seconds = time.perf_counter() - start
        process.stdout.read()
    return seconds


def from_disk(read, files: list[Path]) -> float:
    """Seconds, with the files dropped from the page cache."""
    for file in files:
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return timed(read)


def timed(call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    checkpoint = parser.parse_args().checkpoint
    print(f"| On JAX {jax.__version__} | Seconds |\n|---|---|")
    print(f"| `dsjax --help` | {np.median([until_output('--help') for _ in range(5)]):.2f} |")
    with tempfile.TemporaryDirectory() as xla, tempfile.TemporaryDirectory() as numba:
        caches = {"JAX_COMPILATION_CACHE_DIR": xla, "NUMBA_CACHE_DIR": numba}
        cold, *warm = (until_output("generate", "Once upon a time", **caches) for _ in range(4))
    print(f"| The demo's first token, with empty caches | {cold:.1f} |\n| With warm ones | {np.median(warm):.1f} |")

    files = list(checkpoint.glob("*.safetensors"))
    calls = (lambda: [np.fromfile(file, np.uint8) for file in files]), lambda: dsjax.load(checkpoint)
    calls[1]()  # compiles the cache's allocation
    for where, measure in (("the disk", lambda call: from_disk(call, files)), ("the page cache", timed)):
        read, load = np.median([list(map(measure, calls)) for _ in range(3)], axis=0)
        print(f"| Loading the V4 slice from {where} | {load:.2f}, against {read:.2f} to read its files |")


if __name__ == "__main__":
    main()
