"""Vector registers for Numba: the few instructions that the kernels are written in.

LLVM's vectoriser finds neither a register-tiled product nor a table lookup, so the kernels name
their vectors. An array's dtype says how it stores numbers: float32, uint16 (bf16), uint32 (bf16
pairs), int8 (FP8) or uint8 (FP4 pairs). Indices are flat, count stored elements and are unchecked.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import lower_builtin, type_callable

from dsjax.ops.cpu import llvm
from dsjax.ops.cpu.llvm import LANES, REGISTERS, Vector, instruction

compiled = njit(error_model="numpy", fastmath={"contract"}, no_cpython_wrapper=True, no_cfunc_wrapper=True)


def _overload(function: Callable[..., Any], emit: Callable[[Any, Any, Any], Any]) -> None:
    """Gives float vectors a lane-wise operator. A narrower right operand is repeated."""
    type_callable(function)(lambda _: lambda x, y: x if isinstance(x, Vector) and isinstance(y, Vector) else None)

    @lower_builtin(function, Vector, Vector)
    def lower(_: Any, b: Any, __: Any, operands: Any) -> Any:
        x, y = operands
        return emit(b, x, llvm.shuffle(b, y, (lane % y.type.count for lane in range(x.type.count))))


_overload(operator.add, lambda b, x, y: b.fadd(x, y))
_overload(operator.sub, lambda b, x, y: b.fsub(x, y))
_overload(operator.mul, lambda b, x, y: b.fmul(x, y))


@instruction
def maximum(x: Any, y: Any) -> Any:
    return x, lambda b, left, right: b.select(b.fcmp_ordered(">", left, right), left, right)


@instruction
def exp(x: Any) -> Any:
    """e to a power that is at most zero, to within float32 rounding. Below -87 it is zero."""

    def emit(b: Any, value: Any) -> Any:
        whole = b.fmul(value, llvm.fill(value, 1 / math.log(2)))
        whole = llvm.call(b, f"llvm.rint.v{LANES}f32", value.type, whole)
        rest = llvm.fma(b, whole, llvm.fill(value, -0.693359375), value)  # ln 2 in two parts, the first of them exact
        rest = llvm.fma(b, whole, llvm.fill(value, 0.693359375 - math.log(2)), rest)
        series = llvm.fill(value, 1 / math.factorial(7))
        for power in reversed(range(7)):
            series = llvm.fma(b, series, rest, llvm.fill(value, 1 / math.factorial(power)))
        exponent = b.fptosi(whole, ir.VectorType(llvm.I32, LANES))
        scale = llvm.cast(b, b.shl(b.add(exponent, llvm.fill(exponent, 127)), llvm.fill(exponent, 23)), llvm.F32)
        return b.select(
            b.fcmp_ordered("<", value, llvm.fill(value, -87.0)), llvm.fill(value, 0.0), b.fmul(series, scale)
        )

    return x, emit


@instruction
def splat(value: Any) -> Any:
    """A register with a float32 or a bf16 pair in every lane."""
    return Vector(value, LANES), llvm.splat


@instruction
def broadcast(array: Any, index: Any) -> Any:
    """A register with `array[index]` in every lane."""
    return Vector(array.dtype, LANES), lambda b, data, i: llvm.splat(b, b.load(b.gep(data, [i], inbounds=True)))


@instruction
def load(array: Any, index: Any) -> Any:
    """A register of 32-bit words."""
    return Vector(array.dtype, LANES), lambda b, data, i: llvm.load(b, data, i, LANES)


@instruction
def store(array: Any, index: Any, vector: Any) -> Any:
    """Writes a vector. Floats that go to an array of bf16 pairs are rounded, and take half as many words."""

    def emit(b: Any, data: Any, i: Any, value: Any) -> None:
        if vector.element == types.float32 and array.dtype == types.uint32:
            value = llvm.to_bf16(b, value)
        b.store(value, llvm.pointer(b, data, i, value.type), align=1)

    return types.void, emit


@instruction
def store_pair(array: Any, index: Any, stride: Any, first: Any, second: Any) -> Any:
    """Writes two registers that follow each other along a product's depth: as bf16 pairs, or `stride` apart."""

    def emit(b: Any, data: Any, i: Any, step: Any, one: Any, two: Any) -> None:
        if array.dtype == types.uint32:
            halves = b.bitcast(llvm.to_bf16(b, llvm.join(b, [one, two])), ir.VectorType(llvm.I16, 2 * LANES))
            writes = [(i, llvm.shuffle(b, halves, (lane // 2 + lane % 2 * LANES for lane in range(2 * LANES))))]
        else:
            writes = [(i, one), (b.add(i, step), two)]
        for at, value in writes:
            b.store(value, llvm.pointer(b, data, at, value.type), align=1)

    return types.void, emit


@instruction
def load_floats(array: Any, index: Any) -> Any:
    """A register of float32, from bf16 pairs or float32. `index` counts numbers."""

    def emit(b: Any, data: Any, i: Any) -> Any:
        if array.dtype == types.float32:
            return llvm.load(b, data, i, LANES)
        return llvm.high_bits(b, llvm.load(b, b.bitcast(data, llvm.I16.as_pointer()), i, LANES), 16)

    return llvm.floats(LANES), emit


@instruction
def registers(like: Any) -> Any:
    """A list of vectors, which stay in registers when the loops that index it unroll."""
    return types.CPointer(like), lambda b, value: cgutils.alloca_once(b, value.type, size=REGISTERS)


@instruction
def dot(total: Any, x: Any, y: Any) -> Any:
    """`total + x * y` by lane. A lane of bf16 pairs adds both of its products."""
    return total, lambda b, sums, left, right: llvm.dot(b, left, right, sums)


@instruction
def fold(x: Any, y: Any) -> Any:
    """The products of two wide vectors, summed into one register."""

    def emit(b: Any, left: Any, right: Any) -> Any:
        sums = ir.VectorType(llvm.F32, LANES)([-0.0] * LANES)
        for pair in zip(llvm.split(b, left), llvm.split(b, right), strict=True):
            sums = llvm.dot(b, *pair, sums)
        return sums

    return llvm.floats(LANES), emit


@instruction
def lane_sum(vector: Any) -> Any:
    def emit(b: Any, value: Any) -> Any:
        while (half := value.type.count // 2) > 0:
            value = b.fadd(llvm.shuffle(b, value, range(half)), llvm.shuffle(b, value, range(half, 2 * half)))
        return b.extract_element(value, llvm.I32(0))

    return types.float32, emit


@instruction
def transpose(source: Any, at: Any, stride: Any, target: Any, to: Any, target_stride: Any) -> Any:
    """Copies a square of LANES x LANES words, turning rows into columns."""

    def emit(b: Any, data: Any, i: Any, step: Any, out: Any, o: Any, out_step: Any) -> None:
        rows = [llvm.load(b, data, b.add(i, b.mul(step, step.type(row))), LANES) for row in range(LANES)]
        half = LANES // 2
        zips = [[start + lane // 2 + lane % 2 * LANES for lane in range(LANES)] for start in (0, half)]
        for _ in range(half.bit_length()):
            rows = [llvm.shuffle(b, rows[row], order, rows[row + half]) for row in range(half) for order in zips]
        for row, value in enumerate(rows):
            b.store(value, llvm.pointer(b, out, b.add(o, b.mul(out_step, out_step.type(row))), value.type), align=1)

    return types.void, emit


@instruction
def operand_word(x: Any, y: Any) -> Any:
    """A zero of the type in which `x` meets `y`: bf16 pairs where the CPU has them and neither is float32."""
    pairs = llvm.BF16_DOT and types.float32 not in (x.dtype, y.dtype)
    return (types.uint32, lambda *_: llvm.I32(0)) if pairs else (types.float32, lambda *_: llvm.F32(0))


@compiled
def scratch(size: int, like: Any) -> np.ndarray:
    """An uninitialised array of `like`'s type that starts on a cache line."""
    memory = np.empty(size + 16, type(like))
    return memory[-memory.ctypes.data % 64 // 4 :]
