"""Measures everything in docs/performance.md again, and rewrites its tables and plots. It takes under two hours.

python -m benchmarks.report FOLDER --llama-cpp LLAMA_CPP
"""

import argparse
import json
import os
import re
import subprocess
import sys
from collections.abc import Callable
from datetime import date
from importlib.metadata import version
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.peers import THREADS
from benchmarks.slices import slice_in

DOCS = Path(__file__).parent.parent / "docs"
# Over the faster peer, in the order of `benchmarks.peers`' rows.
GOALS = {"V4": (2, 1.5, 2.5, 4, 1.6), "GLM": (1.25, 1.5, 3, 5, 2)}


AVX2 = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
}


def run(module: str, *arguments: object, **environment: str) -> str:
    command = list(map(str, [sys.executable, "-m", module, *arguments]))
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, env=os.environ | environment).stdout


def rewrite(page: Path, name: str, text: str) -> None:
    """Puts `text` between the marks of this name."""
    start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
    before, _, rest = page.read_text().partition(start)
    page.write_text(f"{before}{start}\n{text.strip()}\n{end}{rest.partition(end)[2]}")


def machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]
    return f"Measured on {date.today():%-d %B %Y}, on {THREADS} cores of an {model}, with JAX {version('jax')}."


def beside_peers(checkpoint: Path, *flags: object, **environment: str) -> tuple[list[list[str]], str]:
    """The cells of `benchmarks.peers`' rows, and dsjax's peak memory."""
    _, _, *lines, _, memory = run("benchmarks.peers", checkpoint, *flags, **environment).splitlines()
    return [line.strip("| ").split(" | ") for line in lines], re.search(r"[0-9.]+ GB", memory)[0]


def table(header: list[str], rows: list[list[object]]) -> str:
    return "".join(f"| {' | '.join(map(str, row))} |\n" for row in [header, ["---"] * len(header), *rows])


def goals(folder: Path, llama_cpp: Path) -> str:
    rows, memory = [], []
    for family, targets in GOALS.items():
        checkpoint = slice_in(folder, f"{family.lower()}-slice")
        cells, peak = beside_peers(checkpoint, "--llama-cpp", llama_cpp, "--transformers")
        rows += [[family, *row, f"{goal}x"] for row, goal in zip(cells, targets, strict=True)]
        memory.append(f"{peak} for {family}")
    engines = ["dsjax", "llama.cpp", "transformers"]
    both = [[*v4[1:5], *glm[2:5]] for v4, glm in zip(rows, rows[len(rows) // 2 :], strict=False)]
    rewrite(DOCS.parent / "README.md", "goals", table(["", *(f"{f}: {e}" for f in GOALS for e in engines)], both))
    figure = Figure(figsize=(8, 4.2), layout="constrained")
    axes, names = figure.subplots(), [f"{row[0]}: {row[1]}" for row in rows]
    reached, wanted = ([float(row[column][:-1]) for row in rows] for column in (-2, -1))
    axes.bar_label(axes.barh(names, reached, label="measured"), fmt="%.2f", label_type="center", color="white")
    axes.plot(wanted, names, "k|", markersize=20, markeredgewidth=2, label="goal")
    axes.set(xlabel="dsjax over the faster peer", ylim=(len(rows) - 0.4, -0.6))
    axes.legend(markerscale=0.5)
    figure.savefig(DOCS / "goals.png", dpi=90)
    header = ["Slice", "Tokens per second", *engines, "Over the faster peer", "Goal"]
    return f"{table(header, rows)}\ndsjax's peak memory was {' and '.join(memory)}."


def without_avx512(folder: Path) -> str:
    flags = "--work", "prefill", "decode", "decode-16", "--repeats", 1
    columns = [beside_peers(slice_in(folder, f"{family.lower()}-slice"), *flags, **AVX2)[0] for family in GOALS]
    return table(["Tokens per second", *GOALS], [[*v4[:2], glm[1]] for v4, glm in zip(*columns, strict=True)])


def profile() -> str:
    flags = ["--batch", "1,16", "--depth", "1K", "--prefill", 512, "--profile", "--json"]
    works = [
        work
        for name in ("v4-slice", "glm-slice")
        for work in json.loads(run("dsjax", "bench", "--model", name, *flags))
    ]
    header = ["Milliseconds", *(f"{w['model'][:-6].upper()} {w['kind']} {w['requests'] * w['tokens']}" for w in works)]
    parts = {part: [work["parts"][part]["seconds"] for work in works] for part in works[0]["parts"]}
    parts |= {
        "All parts": list(map(sum, zip(*parts.values(), strict=True))),
        "The step, unprofiled": [w["seconds"] for w in works],
    }
    return table(header, [[part, *(f"{1e3 * x:,.1f}" for x in times)] for part, times in parts.items() if any(times)])


def attention() -> str:
    from dsjax.analysis.bench import Timing
    from dsjax.analysis.plots import plot_depths

    def sweep(*flags: object) -> list[dict]:
        return json.loads(run("dsjax", "bench", "--model", "glm-slice", "--json", *flags))

    decoding = sweep("--batch", 1, "--prefill", 0, "--depth", "0,1K,2K,3K,4K,8K,16K,32K", "--attention", "auto,dense")
    prompts = sweep("--batch", 0, "--prefill", 512, "--depth", "0,2K,8K", "--attention", "auto,dense,expanded")
    timings = [Timing(**{name: row[name] for name in Timing.__annotations__}) for row in decoding + prompts]
    plot_depths(timings, "The GLM slice: sparse and absorbed (auto), against dense and expanded").savefig(
        DOCS / "attention.png", dpi=90
    )
    sparse, dense = decoding[::2], decoding[1::2]
    ratios = [f"{a['seconds'] / b['seconds']:.2f}" for a, b in zip(sparse, dense, strict=True)]
    return table(
        ["Depth", *(f"{row['depth']:,}" for row in sparse)], [["Sparse decoding's time over dense's", *ratios]]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the slices, about 45 GB")
    parser.add_argument("--llama-cpp", type=Path, required=True, help="its source, with the binaries in build/bin")
    parser.add_argument("--only", nargs="+", help="the tables to measure, by the names of their marks on the page")
    arguments = parser.parse_args()
    folder = arguments.folder
    sections: dict[str, Callable[[], str]] = {
        "machine": machine,
        "goals": lambda: goals(folder, arguments.llama_cpp),
        "profile": profile,
        "wide": lambda: run("benchmarks.wide", folder),
        "avx2": lambda: without_avx512(folder),
        "attention": attention,
        "start": lambda: run("benchmarks.start", slice_in(folder, "v4-slice")),
        "engine": lambda: run("benchmarks.engine", slice_in(folder, "v4-slice")),
        "server": lambda: run("benchmarks.server", slice_in(folder, "v4-slice")),
        "speculation": lambda: run("benchmarks.speculation"),
        "large": lambda: run("benchmarks.large", slice_in(folder, "v4-large"), slice_in(folder, "v4-slice")),
        "full_size": lambda: run("benchmarks.full_size"),
    }
    for name in arguments.only or sections:
        rewrite(DOCS / "performance.md", name, measured := sections[name]())
        print(measured, flush=True)


if __name__ == "__main__":
    main()
