"""Gives an abstract model's parameters the formats in which tensors are stored, and their shardings."""

import math
from typing import Any

import jax
import numpy as np
from flax import nnx

from dsjax.checkpoint.layout import Placement, placements
from dsjax.config import Json
from dsjax.model.layers import Embedding, parameter
from dsjax.model.transformer import Model
from dsjax.ops.formats import FP8_BLOCK

_HELD = {"BF16": np.uint16, "F8_E4M3": np.int8, "I8": np.uint8, "U8": np.uint8}  # how a matrix's dtype is kept


def shape_as_published(model: Model, settings: Json) -> None:
    """Gives the abstract `model` its shardings, and the formats of a release with this config.json."""
    for placement in placements(model, model.config):
        shape_parameter(placement, placement.published_dtype(settings), model)


def _is_packed(placement: Placement, dtype: str) -> bool:
    if dtype == "F8_E4M3":
        return placement.matrix is not None and not isinstance(placement.matrix, Embedding)
    return dtype in ("I8", "U8") and placement.stacked


def fp8_block(placement: Placement, model: Model) -> tuple[int, int]:
    """A head, a shard or the matrix's end may cut a block. Its scale is then repeated over smaller blocks."""
    rows, columns = model.setup.layout.sharding(*placement.parameter.dimensions).shard_shape(placement.shape)[-2:]
    if placement.head_rows:
        rows, columns = math.gcd(*placement.head_rows), placement.stored_shape[1]
    return math.gcd(FP8_BLOCK, rows), math.gcd(FP8_BLOCK, columns)


def shape_parameter(placement: Placement, dtype: str, model: Model) -> None:
    """Shapes a parameter, and a matrix's scales, to hold tensors of this dtype."""

    def hold(target: nnx.Param[Any], stored: tuple[int, ...], kind: Any) -> None:
        shape = (*placement.shape[: placement.stacked], *placement.view(np.broadcast_to(0, stored)).shape)
        target.set_value(jax.ShapeDtypeStruct(shape, kind, sharding=model.setup.layout.sharding(*target.dimensions)))

    matrix, stored = placement.matrix, placement.stored_shape
    if not (matrix and _is_packed(placement, dtype)):
        plain = np.uint16 if matrix and dtype == "BF16" else np.float32
        hold(placement.parameter, stored, np.int32 if placement.path.endswith("tid2eid") else plain)
        return
    values, scales = placement.packed_shapes(dtype)
    matrix.scale = parameter((), matrix.dimensions)
    hold(placement.parameter, values, _HELD[dtype])
    if dtype == "F8_E4M3":
        hold(matrix.scale, tuple(np.floor_divide(stored, fp8_block(placement, model)).tolist()), np.float32)
    else:
        hold(matrix.scale, scales, np.uint8)
