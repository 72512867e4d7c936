"""Leaves a model's routed experts in its checkpoint, to be read as steps choose them."""

import functools
from collections.abc import Sequence

import jax
import numpy as np

from dsjax.checkpoint.plan import Read
from dsjax.checkpoint.tensors import aligned
from dsjax.errors import MeshError, UnsupportedModelError
from dsjax.model.moe import ExpertStacks, Moe, StreamedExperts, mixtures
from dsjax.model.transformer import Model
from dsjax.ops import cpu
from dsjax.ops.expert_cache import ExpertCache, Fetch, Shapes
from dsjax.ops.formats import Weight


def expert_shapes(model: Model) -> list[Shapes]:
    """One expert's, for each layer that has experts."""

    def first(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(x.shape[1:], x.dtype)

    return [jax.tree.map(first, tuple(matrix.shard for matrix in _stacks(moe).matrices)) for moe in mixtures(model)]


def expert_fetches(model: Model, reads: Sequence[Read]) -> list[list[Fetch]]:
    by_parameter = {id(read.parameter): read for read in reads}
    return [
        [
            functools.partial(_fetch, [by_parameter[id(p)] for p in (matrix.weight, matrix.scale) if p is not None])
            for matrix in _stacks(moe).matrices
        ]
        for moe in mixtures(model)
    ]


def stream_experts(model: Model, capacity: int) -> ExpertCache:
    """Takes the stacks out of a shaped model, and gives it a cache instead, which has yet to be attached."""
    layout, shapes = model.setup.layout, expert_shapes(model)
    if layout.spec.devices > 1:
        raise MeshError(f"expert_cache runs on one device, not on mesh {layout.spec}; leave out one of the two")
    if not all(cpu.supports_weight(matrix) for layer in shapes for matrix in layer):
        raise UnsupportedModelError("expert_cache needs experts whose widths are multiples of 128")
    cache = ExpertCache(capacity, shapes, model.config.moe.experts, aligned)
    for moe in mixtures(model):
        moe.experts = StreamedExperts(model.config, cache)
        moe.experts.layer.set_value(jax.ShapeDtypeStruct((), np.int32, sharding=layout.sharding()))
    return cache


def number_layers(model: Model) -> None:
    """Fills the one parameter of streamed experts."""
    for layer, moe in enumerate(mixtures(model)):
        assert isinstance(moe.experts, StreamedExperts)
        moe.experts.layer.set_value(jax.device_put(np.int32(layer), model.setup.layout.sharding()))


def _stacks(moe: Moe) -> ExpertStacks:
    assert isinstance(moe.experts, ExpertStacks)
    return moe.experts


def _fetch(reads: Sequence[Read], expert: int, slot: Weight) -> None:
    for read, out in zip(reads, slot, strict=False):
        read.copy(read.tensors[expert], (slice(None), slice(None)), out)  # type: ignore[arg-type]
