"""Packs float matrices into the published FP8 and FP4 formats, and widens them again, on the host."""

import ml_dtypes
import numpy as np

from dsjax.checkpoint.tensors import DTYPES, Tensor
from dsjax.ops.formats import FP4_GROUP, FP8_BLOCK

_BYTES = np.arange(256, dtype=np.uint8)
_FP8 = _BYTES.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
_FP4 = np.stack([_BYTES & 15, _BYTES >> 4], axis=1).view(ml_dtypes.float4_e2m1fn).astype(np.float32)


def _scales(peaks: np.ndarray, largest: float, dtype: np.typing.DTypeLike) -> np.ndarray:
    exact = np.maximum(peaks, 1e-30) / largest
    return (np.exp2(np.ceil(np.log2(exact))) if dtype == ml_dtypes.float8_e8m0fnu else exact).astype(dtype)


def to_fp8(matrix: np.ndarray, scale_dtype: np.typing.DTypeLike) -> tuple[np.ndarray, np.ndarray]:
    """E4M3 values, and a scale for each 128 x 128 block. The last blocks may be partial."""
    peaks = np.abs(matrix)
    for axis, size in enumerate(matrix.shape):
        peaks = np.maximum.reduceat(peaks, np.arange(0, size, FP8_BLOCK), axis)
    scales = _scales(peaks, 448, scale_dtype)
    spread = scales.astype(np.float32)[np.ix_(*(np.arange(size) // FP8_BLOCK for size in matrix.shape))]
    return np.clip(matrix / spread, -448, 448).astype(ml_dtypes.float8_e4m3fn), scales


def to_fp4(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """E2M1 codes, two to a byte with the low nibble first, and an E8M0 scale for every 32 inputs."""
    groups = matrix.reshape(len(matrix), -1, FP4_GROUP)
    scales = _scales(np.abs(groups).max(axis=-1), 6, ml_dtypes.float8_e8m0fnu)
    codes = (groups / scales.astype(np.float32)[..., None]).astype(ml_dtypes.float4_e2m1fn).view(np.uint8)
    codes = codes.reshape(matrix.shape)
    return (codes[:, 0::2] | codes[:, 1::2] << 4).view(np.int8), scales


def widen(values: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Stored FP8 or FP4 rows as float32. `scales` start at the same row, and may go on past them."""
    rows, codes = len(values), values.view(np.uint8)
    if values.dtype == ml_dtypes.float8_e4m3fn:
        spread = scales[: -(-rows // FP8_BLOCK)].astype(np.float32).repeat(FP8_BLOCK, axis=1).repeat(FP8_BLOCK, axis=0)
        return _FP8.take(codes) * spread[:rows, : values.shape[1]]
    factors = scales[:rows].view(ml_dtypes.float8_e8m0fnu).astype(np.float32)
    return (_FP4.take(codes, axis=0).reshape(rows, -1, FP4_GROUP) * factors[..., None]).reshape(rows, -1)


def pack(floats: np.ndarray, values: Tensor, scales: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """In the formats of these two tensors."""
    return to_fp4(floats) if values.dtype == "I8" else to_fp8(floats, DTYPES[scales.dtype])
