"""Orbax checkpoints in format 1: a tree of the published tensors, with each layer's experts stacked.

Orbax writes the tree's metadata. The arrays go through TensorStore, the library that Orbax stores them with, because
Orbax itself saves and restores only whole arrays, and a stack of experts may be larger than the memory at hand.
"""

import ast
import functools
import itertools
import logging
import math
import re
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorstore
from etils.epath import Path
from flax.traverse_util import unflatten_dict

from dsjax.checkpoint.files import Watch, is_local, read_json, write_atomically
from dsjax.checkpoint.tensors import DTYPES, Index, Tensor
from dsjax.errors import CheckpointError

FORMAT = 1
TREE = "_METADATA"  # written last: without it, neither Orbax nor dsjax sees a checkpoint
DETAILS = "_CHECKPOINT_METADATA"
_EXPERT = re.compile(r"(?<=\.experts\.)(\d+)\.")
_TILE = 1024  # a dense matrix is read in squares of this side, so that a shard of either axis reads little else


@functools.cache
def _context() -> Any:
    return tensorstore.Context({"file_io_concurrency": {"limit": 16}})


def _open(folder: Path, name: str, **options: Any) -> Any:
    place = str(folder / name)
    spec = {
        "driver": "zarr3",
        "kvstore": {"driver": "file", "path": f"{place}/"} if is_local(folder) else f"{place}/",
        "store_data_equal_to_fill_value": True,
        "fill_missing_data_reads": False,
        "metadata": options.pop("metadata", {}),
    }
    return tensorstore.open(spec, context=_context(), **options).result()


@dataclass(frozen=True, eq=False)
class _Array:
    place: Path
    array: Any
    watch: Watch

    def read(self, tensor: Tensor, index: Index, out: np.ndarray) -> None:
        expert = (tensor.offset // tensor.nbytes,) if self.array.rank > len(index) else ()
        try:
            tensorstore.array(out, copy=False, write=True).write(self.array[expert + index]).result()
        except ValueError as error:
            raise _damaged(self.place, error) from None
        self.watch.require_unchanged()


def _damaged(place: Path, error: Exception) -> CheckpointError:
    return CheckpointError(f"cannot read the array {place}: {str(error).partition(' [')[0]}")


def read_tensors(folder: Path) -> list[Tensor]:
    """One for each published tensor."""
    version = (read_json(folder / DETAILS).get("custom_metadata") or {}).get("dsjax_format")
    if version != FORMAT:
        found = f"is in format {version}, of a later dsjax" if version else "was not written by dsjax convert"
        raise CheckpointError(f"the Orbax checkpoint in {folder} {found}; this one reads format {FORMAT}")
    try:
        watch, names = (
            Watch(folder / TREE),
            [".".join(ast.literal_eval(k)) for k in read_json(folder / TREE)["tree_metadata"]],
        )
    except (KeyError, SyntaxError, TypeError, ValueError) as error:
        raise CheckpointError(f"{folder / TREE} is damaged: {error!r}") from None
    kinds = {np.dtype(kind): name for name, kind in DTYPES.items()}

    def tensors(name: str) -> list[Tensor]:
        try:
            array = _open(folder, name, read=True)
        except ValueError as error:
            raise _damaged(folder / name, error) from None
        whole = Tensor(name, kinds[array.dtype.numpy_dtype], array.shape, _Array(folder / name, array, watch))
        if ".experts." not in name:
            return [whole]
        each = whole.part(1, whole.shape[1:])
        names = (name.replace(".experts.", f".experts.{expert}.") for expert in range(whole.shape[0]))
        return [Tensor(name, each.dtype, each.shape, each.store, e * each.offset) for e, name in enumerate(names)]

    with ThreadPoolExecutor(16) as pool:
        return list(itertools.chain.from_iterable(pool.map(tensors, names)))


def array_name(tensor: Tensor) -> str:
    return _EXPERT.sub("", tensor.name)


class Writer:
    """Fills the arrays that hold `tensors`. Threads may write different tensors at once."""

    def __init__(self, folder: Path, tensors: Iterable[Tensor], experts: int) -> None:
        firsts = {array_name(tensor): tensor for tensor in tensors}
        self._arrays = {name: self._create(folder, name, tensor, experts) for name, tensor in firsts.items()}

    @staticmethod
    def _create(folder: Path, name: str, tensor: Tensor, experts: int) -> Any:
        shape, codecs = tensor.shape, [{"name": "bytes", "configuration": {"endian": "little"}}]
        if name != tensor.name:
            shape, chunk = (experts, *shape), (1, *shape)
        else:  # a file holds a run of rows, in tiles
            tile = [math.gcd(size, _TILE) if size % 128 == 0 else min(size, _TILE) for size in shape]
            rows = min(4 * _TILE, shape[0])
            chunk = tuple(-(-size // side) * side for size, side in zip((rows, *shape[1:]), tile, strict=True))
            codecs = [{"name": "sharding_indexed", "configuration": {"chunk_shape": tile, "codecs": codecs}}]
        grid = {"name": "regular", "configuration": {"chunk_shape": chunk}}
        options = {"dtype": DTYPES[tensor.dtype], "shape": shape, "metadata": {"chunk_grid": grid, "codecs": codecs}}
        return _open(folder, name, create=True, open=True, **options)

    def write(self, blocks: Iterable[tuple[Tensor, int, np.ndarray]]) -> None:
        """Takes tensors' rows, each with the number of the first. Returns once they are on the disk."""
        for tensor, start, rows in blocks:
            expert = tuple(map(int, _EXPERT.findall(tensor.name)))
            target = self._arrays[array_name(tensor)][(*expert, slice(start, start + len(rows)))]
            target.write(rows, can_reference_source_data_indefinitely=True).result()


def commit(folder: Path, tensors: Iterable[Tensor]) -> None:
    """Has Orbax save a tree of the same structure with one byte in each leaf, and takes its metadata."""
    import orbax.checkpoint as ocp  # slow, and only needed here

    tree = unflatten_dict({array_name(tensor): np.zeros(1, np.uint8) for tensor in tensors}, sep=".")
    logger = logging.getLogger("absl")
    level = logger.level
    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch) / "model"
        try:
            logger.setLevel(logging.ERROR)  # it would warn that there is no OCDBT database to merge
            handler = ocp.PyTreeCheckpointHandler(use_ocdbt=False, use_zarr3=True)
            ocp.Checkpointer(handler).save(model, tree, custom_metadata={"dsjax_format": FORMAT})
        finally:
            logger.setLevel(level)
        for file in sorted((file for file in model.iterdir() if not file.is_dir()), key=lambda file: file.name == TREE):
            write_atomically(folder / file.name, file.read_bytes().replace(bytes(str(model), "utf-8"), b"this folder"))
