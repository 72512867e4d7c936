"""Teaches Numba about vectors, and has the pieces of LLVM code that the instructions are built from.

Throughout, `b` is an LLVM IR builder.
"""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, models, register_model

FEATURES = (get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")
AVX512 = "+avx512bw" in FEATURES
BF16_DOT = "+avx512bf16" in FEATURES and "+avx512vbmi" in FEATURES
LANES = 16 if AVX512 else 8
REGISTERS = 32 if AVX512 else 16

F32, I16, I32 = ir.FloatType(), ir.IntType(16), ir.IntType(32)


class Vector(types.Type):
    """A fixed number of lanes. LLVM spreads one that is wider than a register over several."""

    def __init__(self, element: types.Type, lanes: int) -> None:
        self.element, self.lanes = element, lanes
        super().__init__(f"{element}x{lanes}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.element).get_value_type(), vector.lanes))


def floats(lanes: int) -> Vector:
    return Vector(types.float32, lanes)


def instruction(rule: Callable[..., Any]) -> Any:
    """Makes an intrinsic of `rule(*types) -> (result type, emit)`, where `emit(builder, *values)` gives the result."""

    def typer(*arguments: Any) -> Any:
        result, emit = rule(*arguments)

        def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
            unwrapped = (
                context.make_array(kind)(context, builder, value).data if isinstance(kind, types.Array) else value
                for kind, value in zip(arguments, values, strict=True)
            )
            value = emit(builder, *unwrapped)
            return context.get_dummy_value() if result is types.void else value

        return result(*arguments), lower

    def definition(_: Any, *arguments: Any) -> Any:
        return typer(*arguments)

    # Numba reads the arity from the signature, after the typing context.
    parameters = list(inspect.signature(rule).parameters.values())
    context = inspect.Parameter("typing_context", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    definition.__signature__ = inspect.Signature([context, *parameters])  # type: ignore[attr-defined]
    definition.__name__, definition.__doc__ = rule.__name__, rule.__doc__
    return intrinsic(prefer_literal=True)(definition)


def call(b: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return b.call(cgutils.get_or_insert_function(b.module, signature, name), arguments)


def shuffle(b: Any, first: Any, order: Iterable[int], second: Any = None) -> Any:
    lanes = list(order)
    return b.shuffle_vector(first, first if second is None else second, ir.VectorType(I32, len(lanes))(lanes))


def split(b: Any, vector: Any) -> list[Any]:
    return [shuffle(b, vector, range(at, at + LANES)) for at in range(0, vector.type.count, LANES)]


def join(b: Any, parts: list[Any]) -> Any:
    while len(parts) > 1:
        parts = [shuffle(b, x, range(2 * x.type.count), y) for x, y in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def fill(like: Any, value: float) -> Any:
    return like.type([value] * like.type.count)


def cast(b: Any, vector: Any, element: Any) -> Any:
    return b.bitcast(vector, ir.VectorType(element, vector.type.count))


def pointer(b: Any, data: Any, index: Any, vector: Any) -> Any:
    return b.bitcast(b.gep(data, [index], inbounds=True), vector.as_pointer())


def load(b: Any, data: Any, index: Any, lanes: int) -> Any:
    return b.load(pointer(b, data, index, ir.VectorType(data.type.pointee, lanes)), align=1)


def splat(b: Any, scalar: Any) -> Any:
    return shuffle(b, b.insert_element(ir.VectorType(scalar.type, 1)(ir.Undefined), scalar, I32(0)), [0] * LANES)


def fma(b: Any, x: Any, y: Any, total: Any) -> Any:
    return call(b, f"llvm.fmuladd.v{x.type.count}f32", x.type, x, y, total)


def high_bits(b: Any, codes: Any, shift: int) -> Any:
    words = b.zext(codes, ir.VectorType(I32, codes.type.count))
    return cast(b, b.shl(words, fill(words, shift)), F32)


def to_bf16(b: Any, vector: Any) -> Any:
    """Rounds to nearest even, two registers at a time."""
    parts, halves = split(b, vector), ir.VectorType(_Bfloat(), 2 * LANES)
    pairs = zip(parts[::2], parts[1::2], strict=True)
    rounded = (call(b, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", halves, high, low) for low, high in pairs)
    return join(b, [b.bitcast(part, ir.VectorType(I32, LANES)) for part in rounded])


class _Bfloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Bfloat)

    def __hash__(self) -> int:
        return hash(_Bfloat)


def dot(b: Any, x: Any, y: Any, total: Any) -> Any:
    if x.type.element == F32:
        return fma(b, x, y, total)
    halves = ir.VectorType(_Bfloat(), 2 * LANES)
    return call(b, "llvm.x86.avx512bf16.dpbf16ps.512", total.type, total, b.bitcast(x, halves), b.bitcast(y, halves))
