"""Model configs, read from a checkpoint's config.json and generation_config.json."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from dsjax.errors import (
    CheckpointError,
    InputError,
    UnsupportedModelError,
    require_choice,
    require_count,
    validate_number,
)

Json = Mapping[str, Any]

MODEL_TYPES = ("deepseek_v4", "glm_moe_dsa", "deepseek_v32", "deepseek_v3")
SPARSE_RATIO = 4  # V4 layers that compress this much have an indexer, and groups that overlap
_FLOAT32_MAX = 3.4e38

# The sampling options whose defaults generation_config.json may set.
SAMPLING_VALIDATORS: dict[str, Callable[[str, object], None]] = {
    "temperature": partial(validate_number, minimum=0, maximum=1e6),
    "top_k": partial(require_count, least=-1),
    "top_p": partial(validate_number, minimum=0, maximum=1, exclusive=True),
    "min_p": partial(validate_number, minimum=0, maximum=1),
    "repetition_penalty": partial(validate_number, minimum=1e-6, maximum=1e6),
}


@dataclass(frozen=True)
class Yarn:
    factor: float
    original_length: int
    beta_fast: float
    beta_slow: float


@dataclass(frozen=True)
class Rope:
    width: int
    theta: float
    yarn: Yarn | None = None
    magnitude: float = 1.0


@dataclass(frozen=True)
class MoeConfig:
    experts: int
    chosen: int
    width: int
    shared_width: int
    scoring: str
    normalize: bool
    scale: float
    groups: int
    chosen_groups: int
    limit: float | None  # SwiGLU's clamp

    def __post_init__(self) -> None:
        require_count("topk_group", self.chosen_groups, most=self.groups)
        if self.experts % self.groups or self.groups > max(1, self.experts // 2):
            raise ValueError(f"n_group={self.groups} does not divide {self.experts} experts into groups of two or more")
        require_count("num_experts_per_tok", self.chosen, most=self.experts // self.groups * self.chosen_groups)


@dataclass(frozen=True)
class IndexerConfig:
    heads: int
    width: int
    top_k: int


@dataclass(frozen=True)
class DSparkConfig:
    block: int  # tokens that it drafts at once
    noise_token: int
    targets: tuple[int, ...]  # the layers whose outputs it reads
    rank: int  # of its Markov head


@dataclass(frozen=True)
class Config:
    """What every family has."""

    model_type: str
    vocab: int
    hidden: int
    layers: int
    stored_layers: int  # in the checkpoint, which `layers` may stop short of
    draft_layers: range  # numbered on from the stored layers
    heads: int
    query_rank: int
    norm_eps: float
    max_positions: int
    rope: Rope
    moe: MoeConfig
    eos_ids: tuple[int, ...]
    sampling_defaults: tuple[tuple[str, Any], ...]

    def first(self, layers: int) -> Self:
        """The same model, cut to its first layers."""
        require_count("layers", layers)
        if layers > self.layers:
            raise InputError(f"layers={layers}, but the model has only {self.layers}")
        return dataclasses.replace(self, layers=layers)

    def splittable(self) -> dict[str, dict[str, int]]:
        """For each logical dimension, the sizes that a mesh must divide to split it."""
        return {
            "heads": {"heads": self.heads},
            "mlp": {"shared expert's width": self.moe.shared_width},
            "vocab": {"vocabulary": self.vocab},
            "experts": {"experts": self.moe.experts},
            "expert_mlp": {"experts' width in groups of 32": self.moe.width // math.gcd(self.moe.width, 32)},
        }


@dataclass(frozen=True)
class V4Config(Config):
    head_width: int
    output_groups: int
    output_rank: int
    window: int
    ratios: tuple[int, ...]  # by layer: how many tokens make one compressed row, or 0 for none
    compressed_rope: Rope
    indexer: IndexerConfig
    hashed: tuple[bool, ...]  # by layer: whether the token's id picks its experts
    streams: int
    sinkhorn_iterations: int
    stream_eps: float
    dspark: DSparkConfig | None  # without it, a draft layer is MTP

    def splittable(self) -> dict[str, dict[str, int]]:
        return super().splittable() | {"heads": {"heads": self.heads, "output groups": self.output_groups}}


@dataclass(frozen=True)
class LatentConfig(Config):
    """GLM-DSA, DeepSeek-V3.2 and DeepSeek-V3."""

    latent: int
    nope_width: int
    value_width: int
    softmax_scale: float
    dense_width: int
    dense: tuple[bool, ...]  # by layer: one MLP instead of experts
    indexer: IndexerConfig | None
    indexed: tuple[bool, ...]  # by layer: has an indexer. Other layers reuse the last selection, if any
    indexer_interleaved: bool
    drafts_share_picks: bool  # whether the draft layer selects once for a whole round of drafts

    def splittable(self) -> dict[str, dict[str, int]]:
        sizes = super().splittable()
        if any(self.dense):
            sizes["mlp"]["dense layers' width"] = self.dense_width
        return sizes


def parse_config(config: Json, generation: Json | None = None) -> Config:
    """Reads the contents of config.json, and of generation_config.json if the checkpoint has one."""
    try:
        eos_ids, sampling_defaults = _read_eos_ids(generation or {}), _read_sampling_defaults(generation or {})
    except InputError as error:
        raise CheckpointError(f"generation_config.json is not valid: {error}") from None
    try:
        _require_supported(config)
        family = _v4 if config["model_type"] == "deepseek_v4" else _latent
        return family(config, _common(config, eos_ids) | {"sampling_defaults": sampling_defaults})
    except KeyError as error:
        raise CheckpointError(f"config.json has no {error}") from None
    except (AttributeError, TypeError, ValueError) as error:
        raise CheckpointError(f"config.json is not valid: {error}") from None


def _require_supported(c: Json) -> None:
    quantization = c.get("quantization_config") or {}
    for name, value, supported in (
        ("model_type", c["model_type"], MODEL_TYPES),
        ("quant_method", quantization.get("quant_method", "fp8"), ("fp8",)),
        ("weight_block_size", quantization.get("weight_block_size", [128, 128]), ([128, 128],)),
        ("hidden_act", c.get("hidden_act", "silu"), ("silu",)),
        ("scoring_func", c.get("scoring_func", "sigmoid"), ("sigmoid", "sqrtsoftplus")),
        ("topk_method", c.get("topk_method", "noaux_tc"), ("noaux_tc",)),
        ("attention_bias", c.get("attention_bias", False), (False,)),
        ("tie_word_embeddings", c.get("tie_word_embeddings", False), (False,)),
        ("rope_interleave", c.get("rope_interleave", True), (True,)),
        ("moe_layer_freq", c.get("moe_layer_freq", 1), (1,)),
    ):
        if value not in supported:
            choices = ", ".join(map(str, supported))
            raise UnsupportedModelError(f"{name} {value!r} is not supported; dsjax runs {choices}")


def _size(c: Json, key: str) -> int:
    require_count(key, c[key])
    return int(c[key])


def _read_count(source: Json, key: str, default: int, minimum: int = 0) -> int:
    value = default if source.get(key) is None else source[key]
    require_count(key, value, least=minimum)
    return int(value)


def _read_float(source: Json, key: str, default: float | None = None, *, positive: bool = True) -> float:
    """Without a `default`, `key` is required. The value must be finite, and may be zero only if not `positive`."""
    value = default if default is not None and source.get(key) is None else source[key]
    validate_number(key, value, 0, _FLOAT32_MAX, exclusive=positive)
    return float(value)


def _read_flag(source: Json, key: str, default: bool) -> bool:
    require_choice(key, value := source.get(key, default), (True, False, None))
    return bool(value)


def _read_eos_ids(source: Json) -> list[int]:
    value = source.get("eos_token_id")
    token_ids = [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
    for token_id in token_ids:
        require_count("eos_token_id", token_id, least=0)
    return token_ids


def _read_sampling_defaults(generation: Json) -> tuple[tuple[str, Any], ...]:
    """`do_sample: false` selects greedy decoding, whatever `temperature` the file has."""
    defaults = {name: generation[name] for name in SAMPLING_VALIDATORS if generation.get(name) is not None}
    for name, value in defaults.items():
        SAMPLING_VALIDATORS[name](name, value)
    require_choice("do_sample", generation.get("do_sample"), (True, False, None))
    if generation.get("do_sample") is False:
        defaults["temperature"] = 0.0
    return tuple(defaults.items())


def _by_layer(c: Json, key: str) -> list[Any]:
    values, layers = list(c[key]), c["num_hidden_layers"]
    if len(values) < layers:
        raise ValueError(f"{key} has {len(values)} entries for {layers} layers")
    return values[:layers]


def _common(c: Json, generation_eos_ids: list[int]) -> dict[str, Any]:
    # DSpark releases still say that they have one draft layer, but list a ratio for each of their three.
    listed = len(c.get("compress_ratios", ())) - _size(c, "num_hidden_layers")
    drafts = max(_read_count(c, "num_nextn_predict_layers", 1), listed)
    return {
        "model_type": c["model_type"],
        "vocab": _size(c, "vocab_size"),
        "hidden": _size(c, "hidden_size"),
        "layers": _size(c, "num_hidden_layers"),
        "stored_layers": c["num_hidden_layers"],
        "draft_layers": range(c["num_hidden_layers"], c["num_hidden_layers"] + drafts),
        "heads": _size(c, "num_attention_heads"),
        "query_rank": _size(c, "q_lora_rank"),
        "norm_eps": _read_float(c, "rms_norm_eps"),
        "max_positions": _size(c, "max_position_embeddings"),
        "moe": MoeConfig(
            experts=_size(c, "n_routed_experts"),
            chosen=_size(c, "num_experts_per_tok"),
            width=_size(c, "moe_intermediate_size"),
            shared_width=c["moe_intermediate_size"] * _size(c, "n_shared_experts"),
            scoring=c.get("scoring_func", "sigmoid"),
            normalize=_read_flag(c, "norm_topk_prob", True),
            scale=_read_float(c, "routed_scaling_factor", positive=False),
            groups=_read_count(c, "n_group", 1) or 1,
            chosen_groups=_read_count(c, "topk_group", 1) or 1,
            limit=_read_float(c, "swiglu_limit", 0, positive=False) or None,
        ),
        "eos_ids": tuple(sorted({*_read_eos_ids(c), *generation_eos_ids})),
    }


def _rope_parameters(c: Json) -> Json:
    return c.get("rope_parameters") or c.get("rope_scaling") or {}


def _yarn(parameters: Json) -> Yarn | None:
    kind = parameters.get("rope_type", parameters.get("type", "default"))
    if kind == "default":
        return None
    if kind != "yarn":
        raise UnsupportedModelError(f"rope type {kind!r} is not supported; dsjax runs default, yarn")
    length = _size(parameters, "original_max_position_embeddings")
    beta_fast, beta_slow = _read_float(parameters, "beta_fast", 32), _read_float(parameters, "beta_slow", 1)
    return Yarn(_read_float(parameters, "factor"), length, beta_fast, beta_slow)


def _indexer(c: Json) -> IndexerConfig:
    return IndexerConfig(_size(c, "index_n_heads"), _size(c, "index_head_dim"), _size(c, "index_topk"))


def _dspark(c: Json) -> DSparkConfig:
    targets = tuple(c["dspark_target_layer_ids"])
    for layer_index in targets:
        require_count("dspark_target_layer_ids", layer_index, least=0)
    require_count("dspark_noise_token_id", c["dspark_noise_token_id"], least=0)
    return DSparkConfig(
        _size(c, "dspark_block_size"), c["dspark_noise_token_id"], targets, _size(c, "dspark_markov_rank")
    )


def _v4(c: Json, common: dict[str, Any]) -> V4Config:
    # Each setting has DeepSeek's spelling, and the one that transformers writes when it saves a model.
    if "compress_ratios" in c:
        ratios = _by_layer(c, "compress_ratios")
    else:
        rates = {"sliding_attention": 0, **c["compress_rates"]}
        ratios = [rates[kind] for kind in _by_layer(c, "layer_types")]
    if not set(ratios) <= {0, SPARSE_RATIO, 128}:
        raise UnsupportedModelError(f"compress_ratios {sorted(set(ratios))} are not supported; dsjax runs 0, 4, 128")
    if "num_hash_layers" in c:
        hashed = [layer < _read_count(c, "num_hash_layers", 0) for layer in range(len(ratios))]
    else:
        hashed = [kind == "hash_moe" for kind in _by_layer(c, "mlp_layer_types")]
    width = _read_count(c, "qk_rope_head_dim", 0) or int(c["head_dim"] * _read_float(c, "partial_rotary_factor"))
    parameters = _rope_parameters(c)
    return V4Config(
        **common,
        rope=Rope(width, _read_float(c, "rope_theta")),
        compressed_rope=Rope(
            width, _read_float(c, "compress_rope_theta"), _yarn(parameters.get("compress", parameters))
        ),
        head_width=_size(c, "head_dim"),
        output_groups=_size(c, "o_groups"),
        output_rank=_size(c, "o_lora_rank"),
        window=_size(c, "sliding_window"),
        ratios=tuple(ratios),
        indexer=_indexer(c),
        hashed=tuple(hashed),
        streams=_size(c, "hc_mult"),
        sinkhorn_iterations=_size(c, "hc_sinkhorn_iters"),
        stream_eps=_read_float(c, "hc_eps", positive=False),
        dspark=_dspark(c) if c.get("dspark_block_size") else None,
    )


def _indexed_layers(c: Json) -> list[bool]:
    layers = range(c["num_hidden_layers"])
    if c["model_type"] != "glm_moe_dsa":
        return [c["model_type"] == "deepseek_v32" for _ in layers]
    if key := next((key for key in ("indexer_types", "index_topk_pattern") if c.get(key)), None):
        indexed = [kind in ("full", "F") for kind in _by_layer(c, key)]
        if not indexed[0]:
            raise ValueError(f"{key} starts with a layer that shares a selection")
        return indexed
    every, offset = _read_count(c, "index_topk_freq", 1, minimum=1), _read_count(c, "index_skip_topk_offset", 2)
    return [max(layer - offset + 1, 0) % every == 0 for layer in layers]


def _latent(c: Json, common: dict[str, Any]) -> LatentConfig:
    parameters = _rope_parameters(c)
    yarn = _yarn(parameters)

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(yarn.factor) if yarn and yarn.factor > 1 else 1.0

    # YaRN's gain goes on the whole score (`mscale_all_dim`), on the rotated part alone, or on both.
    rotated, whole, attention_factor = (
        _read_float(parameters, key, 0, positive=False) for key in ("mscale", "mscale_all_dim", "attention_factor")
    )
    magnitude = attention_factor or (gain(rotated) / gain(whole) if rotated and whole else gain(1))
    theta = _read_float(parameters if "rope_theta" in parameters else c, "rope_theta")
    rope = Rope(_size(c, "qk_rope_head_dim"), theta, yarn, magnitude)
    if c.get("mlp_layer_types"):
        dense = [kind == "dense" for kind in _by_layer(c, "mlp_layer_types")]
    else:
        require_count("first_k_dense_replace", c["first_k_dense_replace"], least=0)
        dense = [layer < c["first_k_dense_replace"] for layer in range(common["layers"])]
    indexed = _indexed_layers(c)
    return LatentConfig(
        **common,
        rope=rope,
        latent=_size(c, "kv_lora_rank"),
        nope_width=_size(c, "qk_nope_head_dim"),
        value_width=_size(c, "v_head_dim"),
        softmax_scale=gain(whole) ** 2 / math.sqrt(c["qk_nope_head_dim"] + rope.width),
        dense_width=_size(c, "intermediate_size"),
        dense=tuple(dense),
        indexer=_indexer(c) if any(indexed) else None,
        indexed=tuple(indexed),
        indexer_interleaved=_read_flag(c, "indexer_rope_interleave", c["model_type"] == "glm_moe_dsa"),
        drafts_share_picks=_read_flag(c, "index_share_for_mtp_iteration", False),
    )
