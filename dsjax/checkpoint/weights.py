"""The weights of one loaded model: filling them from a checkpoint, and replacing them."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from dsjax.checkpoint.load import load_weights
from dsjax.checkpoint.lock import lock_in_memory
from dsjax.checkpoint.plan import Read, plan_reads
from dsjax.checkpoint.shapes import shape_as_published
from dsjax.checkpoint.source import Source
from dsjax.checkpoint.stream import expert_fetches, expert_shapes, number_layers, stream_experts
from dsjax.checkpoint.tensors import Tensor
from dsjax.config import Config, Json
from dsjax.errors import CheckpointError, InputError
from dsjax.model.build import abstract_model, named_parameters
from dsjax.model.moe import mixtures
from dsjax.model.transformer import Model


class Weights:
    def __init__(self, model: Model, stored: Sequence[Tensor] | Json, expert_cache: int | None, *, lock: bool) -> None:
        """Shapes an abstract model for the `stored` tensors, or for those that a config.json implies."""
        self.model, self._lock, self._reads = model, lock, []
        if isinstance(stored, Mapping):
            shape_as_published(model, stored)
        else:
            self._reads = plan_reads(model, stored)
        self._fetches = expert_fetches(model, self._reads) if self._reads and expert_cache is not None else []
        self.cache = None if expert_cache is None else stream_experts(model, expert_cache)

    def load(self) -> None:
        if self.cache:
            number_layers(self.model)
            lock_in_memory(self.cache.arrays if self._lock else [])
        self._fill(self._reads, self._fetches)
        self._reads = []

    def _fill(self, reads: Sequence[Read], fetches: Any) -> None:
        load_weights([read for read in reads if not (self.cache and read.placement.stacked)], lock=self._lock)
        if self.cache:
            self.cache.attach(fetches)

    def change_to(self, new: Model | Source) -> Callable[[], None]:
        """Checks that new weights are shaped as these are, and returns the function that swaps them in.

        It replaces one parameter at a time, so the devices need no room for a second model.
        """
        if isinstance(new, Model):
            _require_same_model(self.model.config, new.config)
            if {getattr(moe.experts, "cache", None) for moe in mixtures(new)} - {self.cache}:
                raise CheckpointError("streamed experts are not part of a model; pass their checkpoint instead")
            return functools.partial(self._assign, [(old, p.get_value()) for old, p in self._paired(new)])
        config = new.config()
        config = config.first(min(config.layers, self.model.config.layers)) if self._is_cut else config
        _require_same_model(self.model.config, config)
        shaped = abstract_model(self.model.config, self.model.setup)
        reads = plan_reads(shaped, new.tensors(config))
        if self.cache and expert_shapes(shaped) != self.cache.layers:
            raise CheckpointError("the new weights' experts are in another format; dsjax convert can change it")
        ours = {id(parameter): old for old, parameter in self._paired(shaped)}
        moved = [dataclasses.replace(read, parameter=ours.get(id(read.parameter), read.parameter)) for read in reads]
        return functools.partial(self._fill, moved, self.cache and expert_fetches(shaped, reads))

    @property
    def _is_cut(self) -> bool:
        return self.model.config.layers < self.model.config.stored_layers

    def _paired(self, new: Model) -> list[tuple[Any, Any]]:
        """Each of our parameters with the new model's. Streamed experts are not parameters.

        A drafter that only one has stays as it is, since its drafts are verified.
        """
        skipped = [".experts."] * bool(self.cache) + ["drafter."] * (not (self.model.drafter and new.drafter))
        ours, theirs = (
            {path: p for path, _, p in named_parameters(model) if not any(part in path for part in skipped)}
            for model in (self.model, new)
        )
        for path, parameter in theirs.items():
            _require_not_deleted(path, parameter.get_value())
        for path in ours | theirs:
            old, changed = (_describe(parameters.get(path)) for parameters in (ours, theirs))
            if old != changed:
                raise CheckpointError(
                    f"{path} is {old} in the loaded model and {changed} in the new weights; "
                    "they must be in one format, which for a checkpoint dsjax convert can change"
                )
        return [(ours[path], theirs[path]) for path in ours]

    def _assign(self, values: list[tuple[Any, Any]]) -> None:
        """Copies each value, so that its owner may donate or mutate it afterwards."""
        for parameter, value in values:
            sharding = self.model.setup.layout.sharding(*parameter.dimensions)
            parameter.set_value(jax.device_put(value, sharding, may_alias=False))
            lock_in_memory([parameter.get_value()] if self._lock else [])

    def shard_parameters(self) -> None:
        """Gives the values that a user has assigned to parameters the sharding and memory lock of loaded ones."""
        for path, _, parameter in named_parameters(self.model):
            if not parameter.has_metadata("dimensions"):
                raise InputError(f"{path} was replaced by a new nnx.Param; assign to its value with `[...] =` instead")
            value, sharding = parameter.get_value(), self.model.setup.layout.sharding(*parameter.dimensions)
            _require_not_deleted(path, value)
            if isinstance(value, jax.Array) and value.committed and value.sharding == sharding:
                lock_in_memory([value] if self._lock else [])
            else:
                self._assign([(parameter, value)])


def _require_not_deleted(path: str, value: Any) -> None:
    if isinstance(value, jax.Array) and value.is_deleted():
        raise InputError(f"parameter {path} was deleted by buffer donation; use the model that the function returned")


def _describe(parameter: Any) -> str:
    value = None if parameter is None else parameter.get_value()
    return "absent" if value is None else f"{value.dtype}{list(value.shape)}"


def _require_same_model(ours: Config, theirs: Config) -> None:
    """Compiled programs have the config built in, so it must not change. The defaults for generating stay ours."""
    for name, value in vars(ours).items():
        if name not in ("eos_ids", "sampling_defaults", "draft_layers") and value != vars(theirs).get(name):
            raise CheckpointError(
                f"the new weights are of another model: {name} is {vars(theirs).get(name)}, not {value}"
            )
