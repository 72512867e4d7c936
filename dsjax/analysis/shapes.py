"""Models without their weights: presets, and a model's parameters and engine step as shapes."""

import dataclasses
import os
import tomllib
from typing import Any

import jax
import jax.numpy as jnp
from etils.epath import Path

from dsjax.cache.size import CacheSize
from dsjax.checkpoint.files import read_json
from dsjax.checkpoint.shapes import shape_as_published
from dsjax.checkpoint.source import PRESETS, Source
from dsjax.config import Json, parse_config
from dsjax.errors import CheckpointError
from dsjax.model.build import abstract_model
from dsjax.model.layers import Setup
from dsjax.model.transformer import Model
from dsjax.serve import programs
from dsjax.serve.fit import Fitted, device_memory, fit_cache, fit_default_mesh
from dsjax.serve.runner import jit_program
from dsjax.serve.sampling import Settings
from dsjax.sharding.spec import MeshSpec, parse_mesh


def model_settings(model: str | os.PathLike[str]) -> dict[str, Any]:
    """The contents of config.json for a preset's name, that file itself, or whatever `load` takes."""
    if model in PRESETS:
        settings = tomllib.loads(PRESETS[str(model)].read_text())
        return (model_settings(settings.pop("like")) if "like" in settings else {}) | settings
    if (path := Path(model).expanduser()).exists() and not path.is_dir():
        return read_json(path)
    try:
        return Source.find(model).settings()
    except CheckpointError as error:
        raise CheckpointError(f"{error}; the presets are {', '.join(PRESETS)}") from None


def shaped_model(settings: Json, setup: Setup, layers: int | None = None) -> Model:
    """A model in the formats that its config.json implies, with shapes for weights."""
    config = parse_config(settings)
    model = abstract_model(config if layers is None else config.first(layers), setup)
    shape_as_published(model, settings)
    return model


def attached_model(model: str, mesh: str | None = None, layers: int | None = None, **options: Any) -> Model:
    """A model of shapes on the attached devices, over the mesh that `load` would choose unless one is given."""
    settings, spec = model_settings(model), None if mesh is None else parse_mesh(mesh)

    def fit(spec: MeshSpec) -> Fitted:
        spec.require_valid(parse_config(settings), jax.device_count())
        shaped = shaped_model(settings, Setup.of(spec, jax.devices(), **options), layers)
        return Fitted(shaped, fit_cache(shaped, device_memory(shaped.setup.layout.devices)))

    return (fit(spec) if spec else fit_default_mesh(parse_config(settings), fit)).model


def build_op_model(model: str, mesh: str | None = None, layers: int | None = None, **options: Any) -> Model:
    """A model of shapes for timing one device's ops. `mesh` only sets that device's share, so nothing has to fit."""
    settings, spec = model_settings(model), MeshSpec() if mesh is None else parse_mesh(mesh)
    spec.require_valid(parse_config(settings), spec.devices)
    backend = Setup.of(MeshSpec(), jax.local_devices(), **options).backend
    return shaped_model(settings, dataclasses.replace(Setup.of(spec, None, **options), backend=backend), layers)


def trace_step(model: Model, size: CacheSize, tokens: int) -> jax.stages.Traced:
    """The engine's step for `tokens` on each rank."""
    layout, (weights, tree) = model.setup.layout, jax.tree.flatten(model)

    def by_rank(x: Any) -> jax.ShapeDtypeStruct:
        shape = (layout.spec.ranks * x.shape[0], *x.shape[1:])
        return jax.ShapeDtypeStruct(shape, x.dtype, sharding=layout.sharding("requests"))

    state = jax.eval_shape(lambda: programs.initial_state(model, size))
    rows = jax.ShapeDtypeStruct((tokens, len(programs.Row._fields)), jnp.int32)
    arguments = jax.tree.map(by_rank, (state, rows, Settings.defaults(size.slots)))
    return jit_program(tree, programs.run_step, arguments).trace(weights, *arguments)
