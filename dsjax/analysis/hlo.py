"""Reads a compiled program: what it launches, what it sends between devices, and which arrays it writes."""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier", "after-all"}
_COLLECTIVE = r"all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute"
_INSTRUCTION = re.compile(r"\s*(?:ROOT )?%(\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*)")


class Instruction(NamedTuple):
    name: str
    result: str
    operation: str
    rest: str

    @property
    def arrays(self) -> list[tuple[int, tuple[int, ...]]]:
        """Each result's bytes for an element, and its shape."""
        found = re.findall(r"\b[a-z]+(\d*)\w*\[([\d,]+)\]", self.result)
        return [(int(bits or 8) // 8, tuple(map(int, sizes.split(",")))) for bits, sizes in found]

    @property
    def size(self) -> int:
        """Of its largest result, in elements."""
        return max((math.prod(shape) for _, shape in self.arrays), default=1)

    @property
    def scope(self) -> str:
        """The path of jitted functions and named scopes that it came from."""
        return match[1] if (match := re.search(r'op_name="([^"]*)"', self.rest)) else ""

    def called(self, attribute: str) -> list[str]:
        lists = re.findall(rf"\b(?:{attribute})=(\{{.*?\}}|%[\w.-]+)", self.rest)
        return re.findall(r"%([\w.-]+)", " ".join(lists))


class Program:
    def __init__(self, compiled: Any) -> None:
        self.computations: dict[str, list[Instruction]] = {}
        for line in compiled.as_text().splitlines():
            if header := re.match(r"(ENTRY )?%(\S+) \(.*\{$", line):
                body = self.computations[header[2]] = []
                self._entry = header[2] if header[1] else getattr(self, "_entry", "")
            elif match := _INSTRUCTION.match(line):
                body.append(Instruction(*match.groups()))

    def launches(self, computation: str | None = None) -> list[Instruction]:
        """The kernels, copies and collectives of one run, in order, with the longest branch of each conditional.

        A loop's body is repeated by its trip count. One whose count follows the live context is counted once.
        """
        found: list[Instruction] = []
        for step in self.computations[computation or self._entry]:
            if step.operation == "while":
                known = re.search(r'"known_trip_count":\{"n":"(\d+)"', step.rest)
                test, body = (self.launches(*step.called(part)) for part in ("condition", "body"))
                found += body * int(known[1]) if known else test + body + test
            elif step.operation == "conditional":
                branches = step.called("branch_computations|true_computation|false_computation")
                found += sorted(map(self.launches, branches), key=len)[-1]
            elif step.operation in ("call", "async-start"):
                found += self.launches(*step.called("to_apply|calls"))
            elif step.operation not in _FREE and not step.operation.endswith("-done"):
                found.append(step)
        return found

    def collectives(self) -> list[Instruction]:
        return [step for step in self.launches() if self.is_collective(step)]

    def is_collective(self, step: Instruction) -> bool:
        return any(re.match(_COLLECTIVE, name) for name in self._inside(step))

    def updates(self, step: Instruction) -> bool:
        """Whether an instruction writes into its operand, as opposed to making a new array."""
        return "output_to_operand_aliasing" in step.rest or bool(
            self._inside(step) & {"scatter", "dynamic-update-slice"}
        )

    def _inside(self, step: Instruction) -> set[str]:
        """Its operation, and those that are fused into it."""
        fused = (inner for name in step.called("calls") for inner in self.computations[name])
        return {step.operation}.union(*map(self._inside, fused))

    def writes(self) -> Iterator[Instruction]:
        """Everything that puts an array in memory, in any branch, as opposed to computing it inside a fusion."""
        steps = [step for body in self.computations.values() for step in body]
        fused = {name for step in steps if step.operation.startswith("fusion") for name in step.called("calls")}
        passing = _FREE | {"while", "conditional", "call"}
        for name, body in self.computations.items():
            if name not in fused:
                yield from (step for step in body if step.operation not in passing)
