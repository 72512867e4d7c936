"""Converts FP4 and FP8 to bf16 by bit operations on pairs, which are faster than the conversion instructions."""

import triton
import triton.language as tl

# One multiply copies a nibble to bits 12-15 and 6-9 of a bf16. Masked, that is the E2M1 value times 2**-126.
_FP4_ASM = tl.constexpr("""{
.reg .b32 high, a, zero;
mov.b32 zero, 0x80008000;
shr.u32 high, $4, 8;
and.b32 a, $4, 0x000F000F; mul.lo.u32 a, a, 0x1040; and.b32 a, a, 0x81C081C0; fma.rn.bf16x2 $0, a, $5, zero;
and.b32 a, $4, 0x00F000F0; mul.lo.u32 a, a, 0x104; and.b32 a, a, 0x81C081C0; fma.rn.bf16x2 $1, a, $5, zero;
and.b32 a, high, 0x000F000F; mul.lo.u32 a, a, 0x1040; and.b32 a, a, 0x81C081C0; fma.rn.bf16x2 $2, a, $5, zero;
and.b32 a, high, 0x00F000F0; mul.lo.u32 a, a, 0x104; and.b32 a, a, 0x81C081C0; fma.rn.bf16x2 $3, a, $5, zero;
}""")
FP4_CORRECTION = tl.constexpr(2.0**64)


@triton.jit
def dequantize_fp4(words, exponents):
    """Returns nibble j of each int16 of `words` as tile j, scaled by its E8M0 exponent and divided by FP4_CORRECTION.

    An exponent above 192 (a scale of 2**65) saturates to infinity, so that the result is not finite.
    """
    scales = (tl.minimum(exponents.to(tl.int32) + 62, 255) << 7).to(tl.int16).to(tl.bfloat16, bitcast=True)
    operands = [words, repeat_columns(scales, words.shape)]
    return tl.inline_asm_elementwise(_FP4_ASM, "=&r,=&r,=&r,=&r,r,r", operands, (tl.bfloat16,) * 4, True, 2)


@triton.jit
def repeat_columns(x, shape):
    """Repeats each element along the last axis, until `x` has `shape`."""
    repeats = tl.zeros([shape[-1] // x.shape[-1]], tl.int32)
    return tl.reshape(tl.broadcast(tl.expand_dims(x, -1), repeats)[0], shape)


@triton.jit
def compute_once(x):
    """An opaque identity on bf16, without which Triton recomputes `x` in every warp of the matmul that uses it."""
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], tl.bfloat16, False, 2)


@triton.constexpr_function
def _build_fp8_asm(pack, is_scaled):
    """A sign-extended byte, shifted and masked, is the E4M3 value times 2**-120 as a bf16."""
    count = pack // 2
    lines = [".reg .b32 codes, a, low, zero, unit", "mov.b32 zero, 0x80008000", "mov.b32 unit, 0x7B807B80"]
    lines.append(f"{'mov.b32' if pack == 4 else 'cvt.u32.u16'} codes, ${count}")
    for pair, selector in enumerate(("0x9180", "0xB3A2")[:count]):
        lines += [f"prmt.b32 a, codes, 0, {selector}", "shl.b32 a, a, 4", "and.b32 a, a, 0x87F087F0"]
        if is_scaled:
            lines.append(f"fma.rn.bf16x2 low, a, ${2 * count + 1 + pair}, zero")
        lines.append(f"fma.rn.bf16x2 ${pair}, a, " + (f"${count + 1 + pair}, low" if is_scaled else "unit, zero"))
    return "{" + "; ".join(lines) + ";}"


@triton.constexpr_function
def _build_fp8_constraints(pack, is_scaled):
    return ",".join(["=&r"] * (pack // 2) + ["r" if pack == 4 else "h"] + ["r"] * (pack * is_scaled))


@triton.jit
def convert_fp8(codes, PACK: tl.constexpr):
    """PACK is how many adjacent codes a thread holds, 2 or 4. The other value is correct too, but slower."""
    asm: tl.constexpr = _build_fp8_asm(PACK, False)
    return tl.inline_asm_elementwise(asm, _build_fp8_constraints(PACK, False), [codes], tl.bfloat16, True, PACK)


@triton.jit
def dequantize_fp8(codes, scales, PACK: tl.constexpr):
    """Rounds `codes * scales` to bf16. Each float32 scale, which must be below 256, is applied as a sum of two bf16."""
    high = (scales * 2.0**120).to(tl.bfloat16)
    low = (scales * 2.0**120 - high.to(tl.float32)).to(tl.bfloat16)
    operands = [codes, tl.broadcast_to(high, codes.shape), tl.broadcast_to(low, codes.shape)]
    asm: tl.constexpr = _build_fp8_asm(PACK, True)
    return tl.inline_asm_elementwise(asm, _build_fp8_constraints(PACK, True), operands, tl.bfloat16, True, PACK)
