"""Random weights, with which layers keep their input's scale."""

import functools
import math
import zlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from dsjax.config import Config
from dsjax.model.build import abstract_model, named_parameters
from dsjax.model.layers import Matrix, Setup
from dsjax.model.transformer import Model
from dsjax.ops import noise


def _mean_and_spread(path: str, shape: tuple[int, ...]) -> tuple[float, float]:
    if len(shape) == 1:
        return float(path.endswith(("norm.weight", "scale"))), 0.2
    return 0, 1 if path == "embed.weight" else 1 / math.sqrt(shape[-1])


def random_model(config: Config, setup: Setup, seed: int) -> Model:
    """A small model, in float32, whose parameters depend only on the seed and their names."""
    model = abstract_model(config, setup)
    for path, _, parameter in named_parameters(model):
        random, shape = np.random.RandomState([seed, zlib.crc32(path.encode())]), parameter.get_value().shape
        if path.endswith("tid2eid"):
            value = np.argsort(random.rand(config.vocab, config.moe.experts))[:, : shape[1]].astype(np.int32)
        else:
            value = random.normal(*_mean_and_spread(path, shape), shape).astype(np.float32)
        parameter.set_value(jax.device_put(value, setup.layout.sharding(*parameter.dimensions)))
    return model


def fill_randomly(model: Model) -> Model:
    """For a model of any size: in its published formats, made on its devices. Its routers spread tokens evenly."""
    for path, owner, parameter in list(named_parameters(model)):
        if not isinstance(owner, Matrix) or all(parameter is not own for own in (owner.weight, owner.scale)):
            _fill([parameter], path, functools.partial(_plain, path=path, like=parameter.get_value(), model=model))
        elif parameter is owner.weight:
            make = functools.partial(
                noise.weight, like=owner.shard, width=1 if owner is model.embed else owner.shape[-1]
            )
            _fill([own for own in (owner.weight, owner.scale) if own is not None], path, make)
    return model


def _plain(seed: int, path: str, like: Any, model: Model) -> list[jax.Array]:
    shape, experts = like.sharding.shard_shape(like.shape), model.config.moe.experts
    if path.endswith("tid2eid"):  # evenly spaced, so that they differ
        return [(noise.integers(seed, (shape[0], 1), experts) + experts // shape[1] * jnp.arange(shape[1])) % experts]
    mean, spread = (0, 1e-3) if path.endswith("gate.bias") else _mean_and_spread(path, shape)
    return [mean + spread * noise.floats(seed, shape)]


def _fill(parameters: list[nnx.Param[Any]], path: str, make: Callable[[int], Any]) -> None:
    """`make(seed)` gives one device's share of each. Devices that hold the same share get the same seed."""
    first, shards = parameters[0].get_value(), []
    for device, index in first.sharding.addressable_devices_indices_map(first.shape).items():
        with jax.default_device(device):
            shards.append(jax.block_until_ready(make(zlib.crc32(f"{path} {index}".encode()) >> 2)))
    for parameter, parts in zip(parameters, zip(*shards, strict=True), strict=False):
        like = parameter.get_value()
        parameter.set_value(jax.make_array_from_single_device_arrays(like.shape, like.sharding, list(parts)))
