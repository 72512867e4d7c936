"""Reads the machine code of every kernel in a step: its resources and its inner loops. Needs the `cuda` extra, no GPU.

JAX_PLATFORMS=cpu python -m benchmarks.machine_code --hardware h100 --step decode-1
"""

import argparse
import collections
import functools
import importlib.metadata
import re
import subprocess
import tempfile
from typing import Any, NamedTuple

import triton

from benchmarks.full_size import STEPS, Case, build_model
from dsjax.analysis.shapes import trace_step
from dsjax.ops.gpu.launch import KernelSpec, compile_kernels

type Loop = collections.Counter[str]  # instruction counts by opcode, with its modifiers

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+ +)?([\w.]+)([^;]*);")
_MIN_LOOP_LENGTH = 16  # a shorter loop only waits for a barrier


class KernelCode(NamedTuple):
    spec: KernelSpec
    register_count: int
    shared_bytes: int
    inner_loops: list[Loop]
    is_serialized: bool  # whether ptxas made each asynchronous matrix instruction wait for the previous one

    @property
    def spill_count(self) -> int:
        """Accesses to local memory in the inner loops."""
        return sum(count_opcodes(loop, "LDL|STL") for loop in self.inner_loops)

    @property
    def instructions_per_weight(self) -> float | None:
        """The worst of the loops that dequantize. Each such loop has one HMUL2 for every two weights."""
        if self.spec.kernel.__name__ not in ("linear_kernel", "experts_kernel"):
            return None
        counts = [(loop.total(), 2 * count_opcodes(loop, "HMUL2")) for loop in self.inner_loops]
        return max((total / weight_count for total, weight_count in counts if weight_count), default=None)


def count_opcodes(loop: Loop, pattern: str) -> int:
    return sum(count for opcode, count in loop.items() if re.match(pattern, opcode))


def disassemble_kernel(spec: KernelSpec, compiled: Any) -> KernelCode:
    """Assembles the PTX with the `ptxas` that JAX uses at run time, which is not Triton's."""
    ptxas = importlib.metadata.distribution("nvidia-cuda-nvcc").locate_file("nvidia/cu13/bin/ptxas")
    architecture = re.findall(r"\.target (\w+)", compiled.asm["ptx"])[0]
    run = functools.partial(subprocess.run, capture_output=True, text=True, check=True)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        log = run(
            [str(ptxas), "-v", f"--gpu-name={architecture}", "-o", cubin.name, "-"], input=compiled.asm["ptx"]
        ).stderr
        text = run([triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", cubin.name]).stdout
    instructions = _INSTRUCTION.findall(text)
    indices = {int(address, 16): index for index, (address, _, _) in enumerate(instructions)}
    # Code after the last exit holds the slow paths of barriers, whose jumps back are not loops.
    last_exit = max(index for index, (_, opcode, _) in enumerate(instructions) if opcode == "EXIT")
    branches = (
        range(indices[int(re.findall(r"0x([0-9a-f]+)", operands)[-1], 16)], index + 1)
        for index, (_, opcode, operands) in enumerate(instructions[:last_exit])
        if opcode.startswith("BRA")
    )
    loops = [loop for loop in branches if len(loop) >= _MIN_LOOP_LENGTH]
    inner = [
        loop for loop in loops if not any(other != loop and other[0] in loop and other[-1] in loop for other in loops)
    ]
    counts = [collections.Counter(instructions[index][1] for index in loop) for loop in inner]
    return KernelCode(
        spec, int(re.findall(r"REG:(\d+)", text)[0]), compiled.metadata.shared, counts, "serialized" in log
    )


def disassemble_step(case: Case, step: str, layers: int = 4, **options: Any) -> list[KernelCode]:
    kernels = compile_kernels(trace_step(*build_model(case, step, layers, **options)).jaxpr)
    return [disassemble_kernel(spec, compiled) for spec, compiled in kernels.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="v4-flash")
    parser.add_argument("--hardware", default="h100")
    parser.add_argument("--mesh", default="tp=1")
    parser.add_argument("--step", choices=STEPS, default="decode-1")
    parser.add_argument("--cache-dtype")
    arguments = parser.parse_args()
    case = Case(arguments.model, arguments.hardware, arguments.mesh)
    print(f"{'kernel':26}registers  shared KiB  longest inner loop  spills in inner loops  instructions per weight")
    for code in disassemble_step(case, arguments.step, cache_dtype=arguments.cache_dtype):
        resources = f"{code.spec.kernel.__name__:26}{code.register_count:9}{code.shared_bytes >> 10:12}"
        per_weight = f"{code.instructions_per_weight:25.2f}" if code.instructions_per_weight else ""
        longest = max((loop.total() for loop in code.inner_loops), default=0)
        print(f"{resources}{longest:20}{code.spill_count:23}{per_weight}")


if __name__ == "__main__":
    main()
