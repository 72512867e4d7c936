"""Makes the model that a config describes."""

from collections.abc import Iterator
from typing import Any

from flax import nnx

from dsjax.config import Config, LatentConfig, V4Config
from dsjax.errors import CheckpointError, InputError
from dsjax.model.drafters import make_drafter
from dsjax.model.latent import LatentModel
from dsjax.model.layers import Setup
from dsjax.model.transformer import Model
from dsjax.model.v4 import V4Model


def abstract_model(config: Config, setup: Setup) -> Model:
    """The model with shapes in place of its parameters."""
    assert isinstance(config, V4Config | LatentConfig)
    model = V4Model(config, setup) if isinstance(config, V4Config) else LatentModel(config, setup)
    if setup.speculate:
        _require_drafts(config, setup.speculate)
        model.drafter = make_drafter(config, setup)
    return model


def _require_drafts(config: Config, drafts: int) -> None:
    if not config.draft_layers:
        raise CheckpointError("speculate needs a draft layer, and this model's config.json lists none")
    if config.layers < config.stored_layers:
        raise InputError("speculate needs the whole model, so it cannot be combined with layers")
    if isinstance(config, V4Config) and config.dspark and drafts > config.dspark.block:
        raise InputError(
            f"speculate={drafts}, but this checkpoint's DSpark drafts {config.dspark.block} tokens at most"
        )


def named_parameters(module: nnx.Module) -> Iterator[tuple[str, nnx.Module, nnx.Param[Any]]]:
    """Each parameter's dotted path, the module that holds it, and itself."""
    for path, owner in nnx.iter_modules(module):
        for name, value in list(vars(owner).items()):
            if isinstance(value, nnx.Param):
                yield ".".join(map(str, (*path, name))), owner, value
