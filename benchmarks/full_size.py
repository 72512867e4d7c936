"""Compiles the full-size models for GPUs that are not there, and checks what the compiler made. Needs the `cuda` extra.

JAX_PLATFORMS=cpu python -m benchmarks.full_size
"""

import argparse
import sys
from typing import Any, NamedTuple

from benchmarks.compiled import CompiledStep
from dsjax.analysis.hardware import Hardware
from dsjax.analysis.plan import USABLE
from dsjax.analysis.shapes import model_settings, shaped_model
from dsjax.cache.size import CacheSize, pages_for
from dsjax.config import V4Config
from dsjax.model.layers import Setup
from dsjax.model.transformer import Model
from dsjax.sharding.spec import parse_mesh

CONTEXT, POOL = 128 << 10, 256 << 10  # tokens, for each rank
# Each step's tokens over all ranks, and the draft tokens of each request.
STEPS = {"decode-1": (1, 0), "decode-64": (64, 0), "speculative": (4, 3), "prefill": (2048, 0)}


class Case(NamedTuple):
    preset: str
    hardware: str
    mesh: str


CASES = [
    Case("v4-flash", "h100:4", "tp=4"),
    *(Case("v4-flash", "h100:8", mesh) for mesh in ("tp=8", "ep=8", "tp=2,ep=4")),
    *(Case("glm-5.2", "h200:8", mesh) for mesh in ("tp=8", "ep=8")),
    Case("v4-pro", "h200:16", "tp=8,ep=2"),
]


def build_model(case: Case, step: str, layers: int | None = None, **options: Any) -> tuple[Model, CacheSize, int]:
    """Returns the model as shapes, its cache size, and the step's tokens on each rank."""
    spec, (token_count, draft_count) = parse_mesh(case.mesh), STEPS[step]
    token_count = max(-(-token_count // spec.ranks), 1 + draft_count)
    setup = Setup.of(
        spec, Hardware.parse(case.hardware).devices, prefill_chunk=token_count, speculate=draft_count, **options
    )
    settings = model_settings(case.preset) | {"num_nextn_predict_layers": 1}
    settings["num_hidden_layers"] = layers or settings["num_hidden_layers"]
    pages = pages_for(POOL) + 1  # so that no activation has a pool's shape, and is taken for a copy of it
    return shaped_model(settings, setup), CacheSize(64, pages, CONTEXT, snapshots=16), token_count


def compile_case(case: Case, step: str, layers: int | None = None) -> tuple[CompiledStep, list[str]]:
    """The step's figures, and the limits that they break."""
    model, size, token_count = build_model(case, step, layers)
    (figures, _), spec = CompiledStep.of(model, size, token_count), model.setup.layout.spec
    max_kernels = 25 if isinstance(model.config, V4Config) else 20
    limits = {
        "fits": figures.peak_bytes < USABLE * Hardware.parse(case.hardware).memory,
        "temporaries": figures.temp_bytes < (4e9 if step == "prefill" else 1e9),
        "pools in place": not figures.copied_pools,
        "only activations gathered": not figures.gathered,
        "collectives": spec.ep > 1 or step == "speculative" or figures.collectives <= 2,
        "no host synchronization": not figures.host_syncs,
        "one graph": spec.devices > 1 or (figures.graphs, figures.ungraphed_launches) == (1, 0),
        # With few layers, the step's own kernels would dominate the average.
        "kernels": bool(layers) or not step.startswith("decode") or figures.kernels <= max_kernels,
    }
    return figures, [name for name, kept in limits.items() if not kept]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", nargs=3, metavar=("PRESET", "HARDWARE", "MESH"), help="instead of the standard ones")
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=["decode-1", "decode-64", "prefill"])
    parser.add_argument("--layers", type=int)
    arguments, broken = parser.parse_args(), False
    columns = "Model | Devices | Mesh | Step | Compile, s | Peak, GB | Temporaries, MB | Kernels | Collectives"
    print(f"| {columns} |\n{'|---' * 9}|")
    for case in [Case(*arguments.case)] if arguments.case else CASES:
        for step in arguments.steps:
            f, faults = compile_case(case, step, arguments.layers)
            sizes = f"{f.seconds:.0f} | {f.peak_bytes / 1e9:.1f} | {f.temp_bytes / 1e6:.0f}"
            print(
                f"| {' | '.join(case)} | {step} | {sizes} | {f.kernels:.1f} | {f.collectives:.1f} |",
                *faults,
                flush=True,
            )
            broken |= bool(faults)
    sys.exit(broken)


if __name__ == "__main__":
    main()
