"""Instructions that widen packed weights, a *line* at a time: a register of FP8 or FP4, or two of floats."""

import functools
from typing import Any

import ml_dtypes
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from dsjax.ops.cpu import llvm
from dsjax.ops.cpu.llvm import LANES, Vector, instruction

_FP4_VALUES = [sign * value for sign in (1.0, -1.0) for value in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
_FP8_PAIR_ORDER = np.arange(64).reshape(4, 2, 8).swapaxes(0, 1).reshape(2, 32)  # x86 interleaves within 16 bytes


def _from_half(b: Any, bits: Any) -> Any:
    return b.fpext(llvm.cast(b, bits, ir.HalfType()), ir.VectorType(llvm.F32, bits.type.count))


def _from_fp4(b: Any, words: Any) -> Any:
    """The value of each lane's lowest nibble."""
    if llvm.AVX512:
        table = ir.VectorType(llvm.F32, 16)(_FP4_VALUES)
        return llvm.call(b, "llvm.x86.avx512.permvar.sf.512", table.type, table, words)
    sign = b.and_(b.shl(words, llvm.fill(words, 28)), llvm.fill(words, 1 << 31))
    if "+avx2" in llvm.FEATURES:
        table = ir.VectorType(llvm.F32, 8)(_FP4_VALUES[:8])
        magnitude = llvm.call(b, "llvm.x86.avx2.permps", table.type, table, words)
    else:
        half = b.trunc(b.shl(b.and_(words, llvm.fill(words, 7)), llvm.fill(words, 9)), ir.VectorType(llvm.I16, LANES))
        magnitude = _from_half(b, half)
        magnitude = b.fmul(magnitude, llvm.fill(magnitude, 2.0**14))
    return llvm.cast(b, b.or_(llvm.cast(b, magnitude, llvm.I32), sign), llvm.F32)


def _bf16_bits(values: Any) -> np.ndarray:
    return np.float32(values).astype(ml_dtypes.bfloat16).view(np.uint16)


def _fp4_pairs(b: Any, codes: Any, scale: Any = None) -> list[Any]:
    """Looks up each nibble. For a `scale`, the table has the largest exponents that bf16 allows, and they are lowered.

    That subtraction stops at zero, so a zero stays one, provided that it has no sign.
    """
    halves, top = b.bitcast(codes, ir.VectorType(llvm.I16, 32)), 1.0 if scale is None else 2.0**125
    table = halves.type(_bf16_bits([top * value or 0 for value in _FP4_VALUES * 2]).tolist())
    nibbles = (b.lshr(halves, llvm.fill(halves, shift)) for shift in range(0, 16, 4))
    parts = [llvm.call(b, "llvm.x86.avx512.permvar.hi.512", halves.type, table, nibble) for nibble in nibbles]
    if scale is None:
        return parts
    minus = functools.partial(llvm.call, b, "llvm.usub.sat.v32i16", halves.type)
    bits = llvm.shuffle(b, b.bitcast(scale, halves.type), (lane | 1 for lane in range(32)))
    nothing, drop = b.icmp_unsigned("==", bits, llvm.fill(bits, 0)), minus(llvm.fill(bits, int(_bf16_bits(top))), bits)
    return [minus(part, b.select(nothing, llvm.fill(bits, 0xFFFF), drop)) for part in parts]


def _fp8_pairs(b: Any, codes: Any, scale: Any = None) -> list[Any]:
    """Looks up each magnitude's low and high byte, and interleaves them. A `scale` goes into the table."""
    values = np.arange(128, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32) / 256
    if scale is None:
        table = ir.VectorType(codes.type.element, 256)(_bf16_bits(values).view(np.uint8).tolist())
    else:
        scaled = b.fmul(ir.VectorType(llvm.F32, 128)(values.tolist()), llvm.shuffle(b, scale, [0] * 128))
        table = b.bitcast(llvm.to_bf16(b, scaled), ir.VectorType(codes.type.element, 256))

    def look_up(byte: int) -> Any:
        first, second = (llvm.shuffle(b, table, range(start + byte, start + 128, 2)) for start in (0, 128))
        return llvm.call(b, "llvm.x86.avx512.vpermi2var.qi.512", codes.type, first, codes, second)

    low, high = look_up(0), b.xor(look_up(1), b.and_(codes, llvm.fill(codes, 0x80)))
    orders = ((at + half for at in part.tolist() for half in (0, 64)) for part in _FP8_PAIR_ORDER)
    return [llvm.shuffle(b, low, order, high) for order in orders]


def _as_words(b: Any, parts: list[Any]) -> Any:
    return llvm.join(b, [b.bitcast(part, ir.VectorType(llvm.I32, LANES)) for part in parts])


def _line(weights: Any) -> int:
    return LANES * {types.uint8: 8, types.int8: 4}.get(weights.dtype, 2)


def _constant(value: int) -> Any:
    return types.int64, lambda *_: ir.IntType(64)(value)


@instruction
def line_length(weights: Any) -> Any:
    return _constant(_line(weights))


@instruction
def per_element(array: Any) -> Any:
    """How many numbers one element of `array` holds."""
    return _constant(2 if array.dtype in (types.uint8, types.uint32) else 1)


def _load_line(array: Any, weights: Any) -> Any:
    lanes = _line(weights)

    def emit(b: Any, data: Any, i: Any, *_: Any) -> Any:
        if array.dtype == types.uint8:
            words = b.bitcast(llvm.load(b, data, i, lanes // 2), ir.VectorType(llvm.I32, LANES))
            return llvm.join(b, [_from_fp4(b, b.lshr(words, llvm.fill(words, shift))) for shift in range(0, 32, 4)])
        codes = llvm.load(b, data, i, lanes)
        if array.dtype == types.int8:
            bits = b.sext(codes, ir.VectorType(llvm.I16, lanes))
            return _from_half(b, b.and_(b.shl(bits, llvm.fill(bits, 7)), llvm.fill(bits, 0xBF80)))
        return llvm.high_bits(b, codes, 16) if array.dtype == types.uint16 else codes

    return llvm.floats(lanes), emit


@instruction
def load_line(array: Any, index: Any, weights: Any) -> Any:
    """As many numbers as a line of `weights` has, as float32.

    FP8 comes out 256 times too small, which `line_scale` undoes. FP4 comes out in the order of `in_line_order`.
    """
    return _load_line(array, weights)


def _prefetch(b: Any, data: Any, offset: Any, level: int) -> None:
    hints = [llvm.I32(hint) for hint in (0, 4 - level, 1)]  # to be read, how near, and data
    llvm.call(b, "llvm.prefetch.p0", ir.VoidType(), b.gep(b.bitcast(data, cgutils.voidptr_t), [offset]), *hints)


@instruction
def prefetch_line(weights: Any, index: Any, ahead: Any) -> Any:
    """Asks the nearest cache for the line `ahead` bytes after an element. It may be past the array's end."""

    def emit(b: Any, data: Any, i: Any, offset: Any) -> None:
        for byte in range(0, LANES * (8 if weights.dtype == types.float32 else 4), 64):
            _prefetch(b, b.gep(data, [i]), b.add(offset, offset.type(byte)), 1)

    return types.void, emit


@instruction
def prefetch_byte(array: Any, offset: Any) -> Any:
    """Asks the second cache for a byte, which may be past the array's end."""
    return types.void, lambda b, data, at: _prefetch(b, data, at, 2)


def _load_operand(array: Any, weights: Any, word: Any) -> Any:
    if word == types.float32:
        line, load = _load_line(array, weights)
        spread = [lane % LANES for lane in range(line.lanes)]
        return (
            line,
            lambda b, data, i, scale: (
                load(b, data, i) if scale is None else b.fmul(load(b, data, i), llvm.shuffle(b, scale, spread))
            ),
        )
    words = _line(weights) // 2

    def emit(b: Any, data: Any, i: Any, scale: Any) -> Any:
        if array.dtype in (types.uint16, types.uint32):
            return llvm.load(b, b.bitcast(b.gep(data, [i]), llvm.I32.as_pointer()), llvm.I32(0), words)
        widen = _fp4_pairs if array.dtype == types.uint8 else _fp8_pairs
        return _as_words(b, widen(b, llvm.load(b, data, i, 4 * LANES), scale))

    return Vector(types.uint32, words), emit


@instruction
def load_operand(array: Any, index: Any, weights: Any, word: Any) -> Any:
    """Like `load_line`, but in the type of `word`. As bf16 pairs, FP8 and FP4 are widened by table."""
    operand, emit = _load_operand(array, weights, word)
    return operand, lambda b, data, i, *_: emit(b, data, i, None)


@instruction
def load_scaled(weights: Any, index: Any, scale: Any, word: Any) -> Any:
    """`load_operand` times its `line_scale`. Lines of FP8 with one scale share a table."""
    operand, emit = _load_operand(weights, weights, word)
    return operand, lambda b, data, i, factor, _: emit(b, data, i, factor)


@instruction
def in_line_order(line: Any, weights: Any, word: Any) -> Any:
    """Reorders inputs to meet a line of `weights` that was widened to the type of `word`."""
    order: np.ndarray = np.arange(line.lanes)
    if weights.dtype == types.uint8:  # the first nibble of every word or half-word, then the second, ...
        order = order.reshape(-1, 8 if word == types.float32 else 4).T
    elif weights.dtype == types.int8 and word == types.uint32:
        order = _FP8_PAIR_ORDER
    return line, lambda b, value, *_: llvm.shuffle(b, value, order.ravel().tolist())


@instruction
def line_scale(scales: Any, index: Any, weights: Any) -> Any:
    """What each register of a line of `weights` is multiplied by."""

    def emit(b: Any, data: Any, i: Any, _: Any) -> Any:
        if weights.dtype == types.uint8:  # E8M0 exponents, one for every four words
            return llvm.shuffle(
                b, llvm.high_bits(b, llvm.load(b, data, i, LANES // 4), 23), (lane // 4 for lane in range(LANES))
            )
        if weights.dtype == types.int8:
            return llvm.splat(b, b.fmul(b.load(b.gep(data, [i], inbounds=True)), llvm.F32(256)))
        return llvm.splat(b, llvm.F32(1))

    return llvm.floats(LANES), emit
