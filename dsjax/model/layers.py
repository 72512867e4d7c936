"""The layers that every family is built from. A new module holds shapes; a loader fills them in."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from dsjax.cache.size import MOST_DRAFTS
from dsjax.errors import require_choice, require_count
from dsjax.ops.attention import AttentionForm
from dsjax.ops.dispatch import XLA, Backend, select_backend
from dsjax.ops.formats import Weight, from_bits
from dsjax.ops.linear import Projection, project
from dsjax.ops.norm import Norm, VectorTransform, transform_vectors
from dsjax.ops.norm.reference import apply_norm
from dsjax.sharding.layout import Layout
from dsjax.sharding.spec import MeshSpec

Dimensions = tuple[str | None, ...]
Notes = dict[str, Array]  # intermediates that a layer offers by name. Those that nobody takes are never computed

_DTYPES = {"bfloat16": jnp.bfloat16, "float32": jnp.float32, "fp8": jnp.float8_e4m3fn}


@dataclass(frozen=True)
class Setup:
    """How a model runs, as opposed to what it computes."""

    layout: Layout
    dtype: jnp.dtype
    cache_dtype: jnp.dtype
    backend: Backend
    prefill_chunk: int
    speculate: int = 0  # tokens to draft
    attention: AttentionForm = "auto"  # the others are for timing

    @classmethod
    def of(
        cls,
        spec: MeshSpec,
        devices: Sequence[Any] | None,
        dtype: str = "bfloat16",
        cache_dtype: str | None = None,
        kernels: str = "auto",
        prefill_chunk: int | None = None,
        speculate: int = 0,
    ) -> Self:
        """From `load`'s options. With no `devices`, it is for an accelerator that is only planned for."""
        require_choice("dtype", dtype, ("bfloat16", "float32"))
        require_choice("cache_dtype", cache_dtype or dtype, tuple(_DTYPES))
        require_choice("kernels", kernels, ("auto", "xla"))
        if prefill_chunk is None:  # an accelerator's experts need more tokens than a CPU's to stay busy
            prefill_chunk = 512 if devices and devices[0].platform == "cpu" else max(512, 2048 // spec.ep)
        require_count("prefill_chunk", prefill_chunk)
        require_count("speculate", speculate, least=0, most=MOST_DRAFTS)
        compute, cached = (jnp.dtype(_DTYPES[name]) for name in (dtype, cache_dtype or dtype))
        backend = select_backend(devices[0]) if devices and kernels == "auto" else XLA
        return cls(Layout.create(spec, devices), compute, cached, backend, prefill_chunk, speculate)

    def project(self, x: Array, *projections: Projection | None) -> list[Any]:
        """Runs projections that share the input `x` together. None stands for an absent one, and gives None."""
        outputs = iter(project(x.astype(self.dtype), *filter(None, projections), backend=self.backend))
        return [projection and next(outputs) for projection in projections]

    def transform(self, *transforms: VectorTransform) -> tuple[Any, ...]:
        return transform_vectors(*transforms, dtype=self.dtype, backend=self.backend)


def parameter(shape: tuple[int, ...], dimensions: Dimensions = (), dtype: DTypeLike = jnp.float32) -> nnx.Param[Any]:
    """A parameter's shape, with the logical names of its leading dimensions for the rules table."""
    return nnx.Param(jax.ShapeDtypeStruct(shape, dtype), dimensions=dimensions)


class Matrix(nnx.Module):
    """Weights [..., N, K] that stay as published: see `Weight`. Without a loader they are float32."""

    def __init__(self, shape: tuple[int, ...], dimensions: Dimensions = ()) -> None:
        self.shape = shape
        self.dimensions = dimensions + (None,) * (len(shape) - len(dimensions))
        self.weight = parameter(shape, self.dimensions)
        self.scale: nnx.Param[Any] | None = nnx.data(None)

    @property
    def packed(self) -> Weight:
        return Weight(self.weight[...], None if self.scale is None else self.scale[...])

    @property
    def shard(self) -> Weight:
        """The shapes that one device holds."""
        whole = Weight(*(p.get_value() for p in (self.weight, self.scale) if p is not None))
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.sharding.shard_shape(x.shape), x.dtype), whole)


class Linear(Matrix):
    """Gives float32 by default. If the mesh splits its inputs, that is a partial sum."""

    def __init__(self, setup: Setup, shape: tuple[int, ...], dimensions: Dimensions = ()) -> None:
        super().__init__(shape, dimensions)
        self.setup = setup

    def __call__(self, x: Array, dtype: DTypeLike = jnp.float32) -> Array:
        return self.setup.project(x, self.get_projection(dtype))[0]

    def get_projection(self, dtype: DTypeLike = jnp.float32, is_needed: Array | None = None) -> Projection:
        return Projection((self.packed,), dtype, is_needed=is_needed)


class Embedding(Matrix):
    def __init__(self, setup: Setup, vocab: int, hidden: int) -> None:
        super().__init__((vocab, hidden), ("vocab",))
        self.setup = setup

    def __call__(self, tokens: Array) -> Array:
        """Padding (-1) embeds as zeros, and stays zeros through every layer."""
        layout, table = self.setup.layout, self.weight[...]
        rows = tokens - layout.index("vocab") * len(table)
        here = (rows >= 0) & (rows < len(table))
        vectors = from_bits(table.at[rows].get(mode="clip")).astype(jnp.float32)
        return layout.sum(jnp.where(here[:, None], vectors, 0), "vocab").astype(self.setup.dtype)


class RMSNorm(nnx.Module):
    def __init__(self, width: int, eps: float) -> None:
        self.weight = parameter((width,))
        self.eps = eps

    def __call__(self, x: Array) -> Array:
        return apply_norm(x, self.get_norm())

    def get_norm(self) -> Norm:
        """For an op that fuses the norm with other work."""
        return Norm(len(self.weight[...]), self.eps, self.weight[...])


class LayerNorm(RMSNorm):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__(width, eps)
        self.bias = parameter((width,))

    def get_norm(self) -> Norm:
        return replace(super().get_norm(), bias=self.bias[...])
