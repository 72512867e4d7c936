"""safetensors files. Their library cannot read FP8 without torch, nor write a file that is not in memory whole."""

import json
import math
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from etils.epath import Path

from dsjax.checkpoint.tensors import DTYPES, Index, Tensor
from dsjax.errors import CheckpointError

INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
_LARGEST_HEADER = 100_000_000  # the format's own limit


class Watch:
    """Streamed experts are read long after loading, when a file's name may stand for other weights."""

    def __init__(self, path: Path) -> None:
        self.path, self._stamp = path, self._now(path)

    @staticmethod
    def _now(path: Path) -> tuple[int, ...] | None:
        try:
            status = os.stat(path) if is_local(path) else None
        except OSError:
            return None
        return status and (status.st_size, status.st_mtime_ns)

    def require_unchanged(self) -> None:
        if self._now(self.path) != self._stamp:
            raise CheckpointError(f"{self.path} has changed since it was opened; load it again, or call update_weights")


class _File(Watch):
    def read(self, tensor: Tensor, index: Index, out: np.ndarray) -> None:
        whole_rows = out.shape[1:] == tensor.shape[1:]
        rows = out if whole_rows else np.empty((len(out), *tensor.shape[1:]), out.dtype)
        try:
            with self.path.open("rb") as file:
                file.seek(tensor.offset + index[0].start * math.prod(tensor.shape[1:]) * out.itemsize)
                count = file.readinto(rows.reshape(-1).view(np.uint8))  # type: ignore[attr-defined]
        except OSError as error:
            raise CheckpointError(f"cannot read {self.path}: {error.strerror}") from None
        self.require_unchanged()
        if count != rows.nbytes:
            raise CheckpointError(f"{self.path} is truncated inside tensor {tensor.name}")
        if not whole_rows:
            out[...] = rows[:, *index[1:]]


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} does not hold a JSON object")
    return content


def weight_files(folder: Path, wanted: Callable[[str], bool]) -> list[str]:
    """The names of the files that hold the wanted tensors."""
    if not (folder / INDEX).exists():
        return [SINGLE_FILE]
    files = read_json(folder / INDEX).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(f, str) and Path(f).name == f for f in files.values()):
        raise CheckpointError(f"{folder / INDEX} must have a weight_map from tensors to files in its own folder")
    return sorted({file for name, file in files.items() if wanted(name)})


def read_header(path: Path) -> list[Tensor]:
    try:
        store, size = _File(path), path.stat().length
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            if length > _LARGEST_HEADER:
                raise CheckpointError(f"{path} is not a safetensors file; a Git LFS pointer looks like this")
            if 8 + length > size:
                raise CheckpointError(f"{path} is truncated inside its header")
            header = json.loads(file.read(length))
        header.pop("__metadata__", None)
        return [_entry(store, size, 8 + length, name, entry) for name, entry in header.items()]
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from None
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"{path} has a damaged header: {error!r}") from None


def _entry(store: _File, size: int, data: int, name: str, entry: dict[str, Any]) -> Tensor:
    path, (start, end) = store.path, entry["data_offsets"]
    tensor = Tensor(name, entry["dtype"], tuple(entry["shape"]), store, data + start)
    if tensor.dtype not in DTYPES:
        raise CheckpointError(f"tensor {name} has dtype {tensor.dtype}, which dsjax does not read")
    if start < 0 or end - start != tensor.nbytes:
        raise CheckpointError(f"tensor {name} in {path} has {end - start} bytes, but its shape needs {tensor.nbytes}")
    if data + end > size:
        raise CheckpointError(f"{path} is truncated: tensor {name} ends at byte {data + end:,} of {size:,}")
    return tensor


def write_file(path: Path, tensors: Sequence[Tensor], contents: Iterable[np.ndarray]) -> None:
    """`contents` are the tensors' bytes, in order and in any pieces."""
    ends = np.cumsum([0, *(tensor.nbytes for tensor in tensors)]).tolist()
    entries = {
        t.name: {"dtype": t.dtype, "shape": t.shape, "data_offsets": ends[i : i + 2]} for i, t in enumerate(tensors)
    }
    header = json.dumps({"__metadata__": {"format": "pt"}, **entries}).encode()
    header += b" " * (-len(header) % 8)
    arrays = (np.ascontiguousarray(array).reshape(-1).view(np.uint8) for array in contents)
    write_atomically(path, len(header).to_bytes(8, "little") + header, arrays)


def write_atomically(path: Path, content: bytes, more: Iterable[Any] = ()) -> None:
    """After a kill or a power cut, the file is as it was or else whole."""
    partial = path.with_name(f"{path.name}.partial")
    with partial.open("wb") as file:
        file.write(content)
        file.writelines(more)
        if is_local(path):
            file.flush()
            os.fsync(file.fileno())
    partial.replace(path)


def is_local(path: Path) -> bool:
    return "://" not in str(path)
