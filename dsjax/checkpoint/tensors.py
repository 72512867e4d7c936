"""A checkpoint's tensors, whatever holds them."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, Protocol

import ml_dtypes
import numpy as np

DTYPES: dict[str, Any] = {
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "I8": np.int8,
    "U8": np.uint8,
    "I32": np.int32,
    "I64": np.int64,
}

Index = tuple[slice, ...]


class Store(Protocol):
    def read(self, tensor: "Tensor", index: Index, out: np.ndarray) -> None: ...


@dataclass(frozen=True)
class Tensor:
    """A stored tensor, or with no `store`, the description of one."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    store: Store | None = None
    offset: int = 0  # in bytes, among the store's tensors laid end to end

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(DTYPES[self.dtype]).itemsize

    def read(self, *index: slice, out: np.ndarray | None = None) -> np.ndarray:
        """A block of it, by default the whole. `out` is contiguous, and of any dtype of the same size."""
        assert self.store is not None
        index += (slice(None),) * (len(self.shape) - len(index))
        index = tuple(slice(*part.indices(size)[:2]) for part, size in zip(index, self.shape, strict=True))
        shape = tuple(part.stop - part.start for part in index)
        block = np.empty(shape, DTYPES[self.dtype]) if out is None else out.view(DTYPES[self.dtype]).reshape(shape)
        self.store.read(self, index, block)
        return block

    def part(self, index: int, shape: tuple[int, ...]) -> "Tensor":
        """One of the equal pieces that the tensor's bytes divide into."""
        piece = dataclasses.replace(self, shape=shape)
        return dataclasses.replace(piece, offset=self.offset + index * piece.nbytes)


def aligned(shape: tuple[int, ...], dtype: np.typing.DTypeLike) -> np.ndarray:
    """Memory that a CPU device adopts without a copy."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size].view(dtype).reshape(shape)
