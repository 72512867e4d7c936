"""Writes a model with float parameters, such as one that was just trained, in the published layout."""

import json
from pathlib import Path

import numpy as np
from etils import epath

from dsjax.checkpoint.files import SINGLE_FILE, write_file
from dsjax.checkpoint.layout import placements
from dsjax.checkpoint.quantize import pack
from dsjax.checkpoint.tensors import DTYPES, Tensor
from dsjax.config import Json
from dsjax.model.transformer import Model


def save_model(model: Model, settings: Json, folder: Path) -> None:
    """`settings` becomes config.json, and says what to quantise. The whole model passes through host memory."""
    floats: dict[str, np.ndarray] = {}
    tensors: dict[Tensor, np.ndarray] = {}
    for placement in placements(model, model.config):
        value, described = np.asarray(placement.parameter.get_value()), placement.published(settings)
        parts = value if placement.stacked else value[None]
        for index, (tensor, part) in enumerate(zip(described, parts, strict=False)):
            # Two parameters may share a tensor, which is whole once the second has been written into it.
            stored = floats.setdefault(tensor.name, np.zeros(placement.stored_shape, value.dtype))
            placement.view(stored)[...] = part
            if len(described) == len(parts):
                tensors[tensor] = stored.astype(DTYPES[tensor.dtype])
            else:
                scale = described[len(parts) + index]
                tensors[tensor], tensors[scale] = pack(stored, tensor, scale)
    folder.mkdir(parents=True, exist_ok=True)
    write_file(epath.Path(folder) / SINGLE_FILE, list(tensors), tensors.values())
    (folder / "config.json").write_text(json.dumps(settings, indent=2) + "\n")
