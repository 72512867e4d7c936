"""How the model's parameters lie in a published checkpoint: which tensors hold each, and in what format."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from flax import nnx

from dsjax.checkpoint.names import published_name
from dsjax.checkpoint.tensors import Tensor
from dsjax.config import Config, Json, LatentConfig, V4Config
from dsjax.model.build import named_parameters
from dsjax.model.layers import Matrix
from dsjax.ops.formats import FP4_GROUP, FP8_BLOCK

_NEVER_QUANTIZED = re.compile(
    r"(^|\.)(embed|embed_tokens|head|gate|weights_proj|compressor\.\w+|eh_proj|\w+_head\.\w+)\.weight$"
)


@dataclass(frozen=True)
class Placement:
    """Where one parameter is stored: in one tensor, or in one for each expert."""

    path: str
    parameter: nnx.Param[Any]
    matrix: Matrix | None  # the owner, if this is a matrix that may be stored packed
    config: Config

    @property
    def stacked(self) -> bool:
        return ".experts." in self.path

    @property
    def shape(self) -> tuple[int, ...]:
        return self.matrix.shape if self.matrix else self.parameter.get_value().shape

    @property
    def head_rows(self) -> tuple[int, int] | None:
        """For the two halves of `kv_b_proj`: how many rows of keys, then of values, each head has there."""
        if isinstance(self.config, LatentConfig) and self.path.endswith(("wk_b.weight", "wv_b.weight")):
            return self.config.nope_width, self.config.value_width
        return None

    def names(self, suffix: str | None = None) -> list[str]:
        """The tensors' published names, or with the suffix "scale", those of their scales."""
        path = f"{self.path.rpartition('.')[0]}.{suffix}" if suffix else self.path
        name = published_name(path, self.config)
        return [name.replace(".experts.", f".experts.{e}.") for e in range(self.shape[0])] if self.stacked else [name]

    @property
    def stored_shape(self) -> tuple[int, ...]:
        if isinstance(self.config, LatentConfig) and self.head_rows:
            return self.config.heads * sum(self.head_rows), self.config.latent
        if self.stacked:
            return self.shape[1:]
        return (self.shape[0] * self.shape[1], self.shape[2]) if len(self.shape) == 3 else self.shape

    def view(self, stored: np.ndarray, groups: int | None = None) -> np.ndarray:
        """A stored tensor, or its first `groups` heads, or a grid of its scales, as the model holds it."""
        if self.stacked or len(self.shape) < 3:
            return stored
        grouped = stored.reshape(groups or self.shape[0], -1, stored.shape[-1])
        if not self.head_rows:
            return grouped
        keys = grouped.shape[1] * self.head_rows[0] // sum(self.head_rows)
        return grouped[:, :keys].swapaxes(1, 2) if "wk_b" in self.path else grouped[:, keys:]

    def packed_shapes(self, dtype: str) -> tuple[tuple[int, int], tuple[int, int]]:
        """The shapes of a stored matrix's values and scales, in FP8 ("F8_E4M3") or FP4."""
        rows, columns = self.stored_shape
        if dtype == "F8_E4M3":
            return (rows, columns), (math.ceil(rows / FP8_BLOCK), math.ceil(columns / FP8_BLOCK))
        return (rows, columns // 2), (rows, columns // FP4_GROUP)

    def published_dtype(self, settings: Json) -> str:
        """In a release with this config.json."""
        quantization = settings.get("quantization_config")
        if not (self.matrix and quantization) or _NEVER_QUANTIZED.search(self.path):
            rounded = self.matrix or self.path.endswith(("norm.weight", "norm.bias"))
            return "I64" if self.path.endswith("tid2eid") else "BF16" if rounded else "F32"
        fp4 = self.stacked and "fp4" in (settings.get("expert_dtype"), quantization.get("expert_dtype"))
        return "I8" if fp4 else "F8_E4M3"

    def published(self, settings: Json) -> list[Tensor]:
        """The tensors that a release with this config.json has for the parameter: the values, then any scales."""
        if (dtype := self.published_dtype(settings)) not in ("I8", "F8_E4M3"):
            return [Tensor(name, dtype, self.stored_shape) for name in self.names()]
        scale_dtype = "F8_E8M0" if dtype == "I8" or isinstance(self.config, V4Config) else "F32"
        shape, scale_shape = self.packed_shapes(dtype)
        values = [Tensor(name, dtype, shape) for name in self.names()]
        return values + [Tensor(name, scale_dtype, scale_shape) for name in self.names("scale")]


def placements(module: nnx.Module, config: Config, prefix: str = "") -> Iterator[Placement]:
    for path, owner, parameter in list(named_parameters(module)):
        matrix = owner if isinstance(owner, Matrix) else None
        if not (matrix and parameter is matrix.scale):
            yield Placement(prefix + path, parameter, matrix if matrix and parameter is matrix.weight else None, config)
