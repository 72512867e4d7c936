"""Matches a checkpoint's tensors to a model's parameters, in both directions, without reading any of them."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from flax import nnx

from dsjax.checkpoint.drafts import unloaded_placements
from dsjax.checkpoint.layout import Placement, placements
from dsjax.checkpoint.names import layer_of, respell
from dsjax.checkpoint.shapes import fp8_block, shape_parameter
from dsjax.checkpoint.tensors import DTYPES, Index, Tensor
from dsjax.config import Config
from dsjax.errors import CheckpointError
from dsjax.model.transformer import Model
from dsjax.ops.formats import FP8_BLOCK

_FLOATS = ("F32", "BF16", "F16")


@dataclass(frozen=True)
class Read:
    """How to fill one parameter."""

    parameter: nnx.Param[Any]
    tensors: list[Tensor]  # one, or one for each expert
    placement: Placement
    decode: Callable[[np.ndarray], np.ndarray] | None = None  # for a small tensor that is not held as it is stored

    def copy(self, tensor: Tensor, index: Index, out: np.ndarray) -> None:
        """Reads a block of the parameter, or of one expert's share of it, from the tensor that has it."""
        view, (first, *rest) = self.placement.view, index
        as_bits = np.dtype(DTYPES[tensor.dtype]).itemsize == out.itemsize
        if self.decode:
            out[...] = view(self.decode(tensor.read()))[index]
        elif len(index) > len(tensor.shape):  # the first axis counts runs of the tensor's rows
            each = tensor.shape[0] // self.placement.shape[0]
            block = view(tensor.read(slice(first.start * each, first.stop * each)), len(out))[:, *rest]
            out[...] = block.view(out.dtype) if as_bits else block
        elif as_bits:
            tensor.read(*index, out=out)
        else:
            out[...] = tensor.read(*index)


def plan_reads(model: Model, tensors: Iterable[Tensor]) -> list[Read]:
    """Gives the abstract `model` the checkpoint's formats and its shardings, and says how to fill it."""
    return _plan(model, _by_published_name(tensors, model.config))[0]


def match_tensors(model: Model, tensors: Iterable[Tensor]) -> tuple[dict[str, Tensor], list[Placement]]:
    """The checked tensors by their published names, and the places of all of them, the draft layers' included."""
    found = _by_published_name(tensors, model.config)
    return found, list({id(read.placement): read.placement for reads in _plan(model, found) for read in reads}.values())


def _plan(model: Model, found: dict[str, Tensor]) -> tuple[list[Read], list[Read]]:
    """Every parameter must have its tensor, and every tensor its parameter. The second list is not loaded."""
    config = model.config
    layers = {layer_of(name, config) or 0 for name in found if ".experts." not in name}
    if model.drafter:
        _require_drafter(config, layers, found)
    reads = [read for placement in placements(model, config) for read in _match(placement, found, model)]
    drafts = [
        read
        for layer in sorted(layers & set(config.draft_layers))
        for placement in unloaded_placements(model, layer - config.stored_layers)
        if placement.names()[0] in found
        for read in _match(placement, found, model)
    ]
    used = {id(tensor) for read in reads + drafts for tensor in read.tensors}
    if unknown := [tensor.name for tensor in found.values() if id(tensor) not in used]:
        raise CheckpointError(f"tensor {unknown[0]} is not part of the model in config.json ({len(unknown)} in all)")
    return reads, drafts


def _require_drafter(config: Config, layers: set[int], found: dict[str, Tensor]) -> None:
    if config.stored_layers not in layers:
        raise CheckpointError("speculate needs the draft layers, and this checkpoint was saved without them")
    kinds = {True: "DSpark", False: "MTP"}
    held, described = kinds["mtp.0.main_proj.weight" in found], kinds[bool(getattr(config, "dspark", None))]
    if held != described:
        raise CheckpointError(f"the checkpoint holds a {held} drafter, but its config.json describes {described}")


def _by_published_name(tensors: Iterable[Tensor], config: Config) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    for stored in tensors:
        for name, tensor in _unfuse(stored):
            if found.setdefault(respell(name, config), tensor) is not tensor:
                raise CheckpointError(f"tensor {stored.name} is in the checkpoint twice")
    return found


def _unfuse(tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """transformers can save a layer's experts as two tensors, [E, gate and up, D] and [E, D, down]."""
    match = re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj(_scale_inv)?", tensor.name)
    if not match or len(tensor.shape) != 3:
        yield tensor.name, tensor
        return
    kinds, (experts, rows, columns) = match[2].split("_"), tensor.shape
    for index in range(experts * len(kinds)):
        name = f"{match[1]}.{index // len(kinds)}.{kinds[index % len(kinds)]}_proj.weight{match[3] or ''}"
        yield name, tensor.part(index, (rows // len(kinds), columns))


def _find(found: dict[str, Tensor], names: list[str], dtypes: tuple[str, ...], shape: tuple[int, ...]) -> list[Tensor]:
    for name in names:
        if name not in found:
            raise CheckpointError(f"tensor {name} is missing from the checkpoint")
        tensor = found[name]
        if tensor.dtype not in dtypes:
            raise CheckpointError(f"tensor {tensor.name} has dtype {tensor.dtype}, but should be {' or '.join(dtypes)}")
        if tensor.shape != shape:
            raise CheckpointError(f"tensor {tensor.name} has shape {list(tensor.shape)}, but should be {list(shape)}")
    return [found[name] for name in names]


def _match(placement: Placement, found: dict[str, Tensor], model: Model) -> Iterator[Read]:
    """The format is chosen by the tensor's own dtype: configs are not reliable about it."""
    names, matrix, target = placement.names(), placement.matrix, placement.parameter
    dtype = found[names[0]].dtype if names[0] in found else ""
    shape_parameter(placement, dtype, model)
    if placement.path.endswith("tid2eid"):
        tables = _find(found, names, ("I64", "I32"), placement.shape)
        yield Read(target, tables, placement, lambda table: _expert_ids(table, names[0], model))
    elif matrix and matrix.scale is not None:
        shape, scale_shape = placement.packed_shapes(dtype)
        yield Read(target, _find(found, names, (dtype,), shape), placement)
        if dtype != "F8_E4M3":
            yield Read(matrix.scale, _find(found, placement.names("scale"), ("F8_E8M0", "U8"), scale_shape), placement)
            return
        sides = zip(shape, fp8_block(placement, model), strict=True)
        pick = np.ix_(*(np.arange(0, size, side) // FP8_BLOCK for size, side in sides))
        scales = _find(found, placement.names("scale"), (*_FLOATS, "F8_E8M0"), scale_shape)
        yield Read(matrix.scale, scales, placement, lambda stored: stored.astype(np.float32)[pick])
    else:
        dtypes = (dtype,) if matrix and dtype == "BF16" else _FLOATS
        yield Read(target, _find(found, names, dtypes, placement.stored_shape), placement)


def _expert_ids(table: np.ndarray, name: str, model: Model) -> np.ndarray:
    if table.min() < 0 or table.max() >= model.config.moe.experts:
        raise CheckpointError(f"tensor {name} names experts outside 0 to {model.config.moe.experts - 1}")
    return table
