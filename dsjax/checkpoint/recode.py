"""What a conversion does to each tensor: copy it, widen it to bf16, or pack it into FP8 or FP4."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from dsjax.checkpoint.layout import Placement
from dsjax.checkpoint.quantize import pack, widen
from dsjax.checkpoint.tensors import DTYPES, Tensor
from dsjax.config import Json, V4Config, parse_config
from dsjax.errors import CheckpointError
from dsjax.ops.formats import FP8_BLOCK

_COPIED, _RECODED = 4096, 1024  # rows at a time

Block = tuple[Tensor, int, np.ndarray]  # of which tensor, from which row on, and the rows


@dataclass(frozen=True)
class Recoding:
    """From one published tensor, with its scales if it has any, to another."""

    sources: list[Tensor]
    targets: list[Tensor]

    def blocks(self) -> Iterator[Block]:
        """The targets' contents, in order."""
        if self.sources[0].dtype != self.targets[0].dtype:
            yield from self._recoded()
            return
        for source, target in zip(self.sources, self.targets, strict=True):
            for start in range(0, source.shape[0], _COPIED):
                yield target, start, source.read(slice(start, start + _COPIED))

    def _recoded(self) -> Iterator[Block]:
        (source, *old), (target, *new), made = self.sources, self.targets, []
        scales = old[0].read() if old else None
        for first in range(0, source.shape[0], _COPIED):
            parts = []
            for start in range(first, min(first + _COPIED, source.shape[0]), _RECODED):
                values, each = (
                    source.read(slice(start, start + _RECODED)),
                    FP8_BLOCK if source.dtype == "F8_E4M3" else 1,
                )
                floats = values.astype(np.float32) if scales is None else widen(values, scales[start // each :])
                if not new:
                    parts.append(floats.astype(DTYPES[target.dtype]))
                    continue
                if not np.isfinite(floats).all():
                    raise CheckpointError(f"tensor {source.name} holds NaN or infinity, which cannot be quantised")
                codes, factors = pack(floats, target, new[0])
                parts.append(codes)
                made.append(factors)
            yield target, first, np.concatenate(parts)
        if new:
            yield new[0], 0, np.concatenate(made)


def recoded_settings(settings: Json, form: str | None) -> dict[str, Any]:
    """The config.json of a checkpoint that is converted to "bfloat16", "fp8" or "fp4"."""
    if form is None:
        return dict(settings)
    plain = {key: value for key, value in settings.items() if key not in ("quantization_config", "expert_dtype")}
    if form == "bfloat16":
        return plain | {key: form for key in ("dtype", "torch_dtype") if key in plain}
    blocks = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [FP8_BLOCK] * 2,
    }
    powers = {"scale_fmt": "ue8m0"} if isinstance(parse_config(settings), V4Config) else {}
    return plain | {"quantization_config": blocks | powers, "expert_dtype": form}


def recodings(placement: Placement, found: dict[str, Tensor], settings: Json | None) -> Iterator[Recoding]:
    """Gives matrices the formats that `settings` imply. With None, and for all else, the bytes stay as they are."""
    names, scales = placement.names(), placement.names("scale")
    packed = placement.matrix is not None and scales[0] in found
    wanted = placement.published(settings) if settings and placement.matrix else []
    for index, name in enumerate(names):
        own = [name, scales[index]] if packed else [name]
        sources, targets = [found[name] for name in own], wanted[index :: len(names)]
        # Unsigned FP4 is the same bytes. What a release leaves unquantised keeps whatever precision it has.
        unchanged = not targets or targets[0].dtype == sources[0].dtype.replace("U8", "I8")
        if unchanged or (len(own) == len(targets) == 1 and "quantization_config" in (settings or {})):
            targets = [dataclasses.replace(found[name], name=name, store=None) for name in own]
        yield Recoding(sources, targets)
