"""The bytes and the arithmetic that a step needs on one device, from the model's own parameters and cache."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from dsjax.cache.pools import Pages, cache_shapes
from dsjax.cache.size import CacheSize
from dsjax.checkpoint.load import shard_bytes
from dsjax.config import SPARSE_RATIO, LatentConfig, V4Config
from dsjax.model.build import named_parameters
from dsjax.model.layers import Matrix
from dsjax.model.moe import Moe
from dsjax.model.transformer import Model

_PARTS = {
    r"\.compressor\.(ape|norm)": "compressor",
    r"\.indexer\.k_norm": "indexer",
    r"\.gate\.bias": "router",
    r"\.experts\.": "experts",
    r"hc_": "mixing",
    r"": "projections",
}


class Work(NamedTuple):
    """A step on one rank: `tokens` more for each of `requests`, which have `depth` in the cache."""

    requests: int
    tokens: int = 1
    depth: int = 0


class Cost(NamedTuple):
    bytes: float = 0  # that must be read
    flops: float = 0


def total(costs: Any) -> Cost:
    return Cost(*map(sum, zip(Cost(), *costs, strict=True)))


def step_costs(model: Model, work: Work) -> dict[str, Cost]:
    """By part. Routing is taken to be even, so a step touches the expected number of experts."""
    parts = defaultdict(list)
    for part, cost in (*_weights(model, work), *_cache(model, work)):
        parts[part].append(cost)
    return {part: total(costs) for part, costs in parts.items()}


def _scored(model: Model, work: Work, ratio: int) -> bool:
    indexer = getattr(model.config, "indexer", None)
    return indexer is not None and (work.depth + work.tokens) // ratio > indexer.top_k


def _weights(model: Model, work: Work) -> Iterator[tuple[str, Cost]]:
    moe, spec, tokens = model.config.moe, model.setup.layout.spec, work.requests * work.tokens
    visitors, chance = tokens * (spec.ep if spec.splits("ep", "experts") else 1), moe.chosen / moe.experts
    scored = _scored(model, work, SPARSE_RATIO if isinstance(model.config, V4Config) else 1)
    repeats = Counter(map(id, model.layers))
    for path, owner, parameter in named_parameters(model):
        if (
            path.startswith(("embed.", "drafter."))
            or path.endswith("tid2eid")
            or (not scored and ".indexer.wq_b." in path)
        ):
            continue
        part = next(part for pattern, part in _PARTS.items() if re.search(pattern, path))
        touched, uses = (1 - (1 - chance) ** visitors, visitors * chance) if part == "experts" else (1, tokens)
        multiplied = math.prod(owner.shard.shape) if isinstance(owner, Matrix) and parameter is owner.weight else 0
        flops = 2 * multiplied * (work.requests if owner is model.head else uses)
        times = repeats[id(model.layers[int(path.split(".")[1])])] if path.startswith("layers.") else 1
        yield part, Cost(times * touched * shard_bytes(parameter.get_value()), times * flops)


def _cache(model: Model, work: Work) -> Iterator[tuple[str, Cost]]:
    c, needs = model.config, model.cache_needs()[: model.config.layers]
    assert isinstance(c, V4Config | LatentConfig)
    heads, lengths = c.heads // model.setup.layout.spec.ways("heads"), work.depth + 1 + np.arange(work.tokens)
    for layer, pools in zip(
        needs, cache_shapes(needs, CacheSize(1, 1, 1), model.setup.cache_dtype).layers, strict=True
    ):
        for name, need in layer.items():
            row = sum(part.shape[-1] * part.dtype.itemsize for part in jax.tree.leaves(pools[name]))
            held = lengths // need.ratio if isinstance(need, Pages) else np.minimum(lengths, need.span)
            if name == "index" and c.indexer and isinstance(need, Pages):
                part, seen, each = "indexer", held * _scored(model, work, need.ratio), c.indexer.heads * need.width
            elif name.endswith("pending"):
                continue
            else:
                picked = c.indexer and (name == "latent" or (name == "compressed" and "index" in layer))
                seen = np.minimum(held, c.indexer.top_k) if picked and c.indexer else held
                part, each = "attention", heads * (need.width + getattr(c, "latent", need.width))
            yield (
                part,
                Cost(
                    work.requests * row * int(min(seen.sum(), held[-1] + work.tokens)),
                    2.0 * work.requests * each * int(seen.sum()),
                ),
            )


class Traffic(NamedTuple):
    collectives: int
    bytes: float  # that one device sends


def step_traffic(model: Model, work: Work) -> dict[str, Traffic]:
    """By mesh axis, for ring collectives."""
    c, spec, tokens = model.config, model.setup.layout.spec, work.requests * work.tokens
    routed = sum(isinstance(block.ffn, Moe) for block in model.layers)
    split = {name: spec.splits("tp", name) for name in ("heads", "mlp", "vocab")}
    sums = split["vocab"] + c.layers * split["heads"] + (c.layers - routed) * split["mlp"]
    sums += routed * spec.splits("tp", "mlp", "experts", "expert_mlp")
    over_tp = (2 * sums * tokens * c.hidden + split["vocab"] * work.requests * c.vocab) * 4 * (1 - 1 / spec.tp)
    exchanges = routed * spec.splits("ep", "experts")
    over_ep = exchanges * (spec.ep - 1) * tokens * (c.hidden * (model.setup.dtype.itemsize + 4) + 8 * c.moe.chosen)
    return {"tp": Traffic(sums + split["vocab"], over_tp), "ep": Traffic(2 * exchanges, over_ep)}
