"""Writes the checkpoints that the benchmarks run on: a few layers at real widths, random, in the published layout."""

import json
import math
from pathlib import Path

import jax
import numpy as np
from etils import epath

from dsjax.analysis.shapes import model_settings, shaped_model
from dsjax.checkpoint.files import SINGLE_FILE, write_file
from dsjax.checkpoint.layout import placements
from dsjax.checkpoint.tensors import DTYPES, Tensor
from dsjax.model.layers import Setup
from dsjax.sharding.spec import MeshSpec

_TWO_LAYERS = {"num_hidden_layers": 2, "n_routed_experts": 16, "vocab_size": 8192}
_CLASSES = {
    "deepseek_v4": "DeepseekV4ForCausalLM",
    "glm_moe_dsa": "GlmMoeDsaForCausalLM",
    "deepseek_v3": "DeepseekV3ForCausalLM",
}
SLICES = {
    "v4-slice": ("v4-slice", {}),
    "glm-slice": ("glm-slice", {}),
    "v4-large": ("v4-slice", {"n_routed_experts": 176}),
    "v4-pro": ("v4-pro", _TWO_LAYERS | {"compress_ratios": [4, 128], "num_hash_layers": 1}),
    "v3": ("v3", _TWO_LAYERS | {"first_k_dense_replace": 1}),
    "glm-bf16": ("glm-slice", {"num_hidden_layers": 2, "quantization_config": None}),
    "v4-vocabulary": ("v4-slice", _TWO_LAYERS | {"compress_ratios": [4, 128], "vocab_size": 129_280}),
}


def _values(tensor: Tensor, settings: dict, rng: np.random.Generator) -> np.ndarray:
    """Layers roughly keep their input's scale. A scale is 2**-6, or for FP4's larger codes 2**-8."""
    dtype, width = DTYPES[tensor.dtype], tensor.shape[-1]
    if tensor.name.endswith("tid2eid"):
        return rng.random((tensor.shape[0], settings["n_routed_experts"])).argsort()[:, :width]
    if tensor.name.endswith((".scale", "scale_inv")):
        return np.full(
            tensor.shape, 2.0 ** (-8 if tensor.dtype == "F8_E8M0" and ".experts." in tensor.name else -6), dtype
        )
    codes = np.frombuffer(rng.bytes(math.prod(tensor.shape)), np.uint8).reshape(tensor.shape)
    spread = 1 if tensor.dtype == "F8_E4M3" or "embed" in tensor.name else width**-0.5 if codes.ndim > 1 else 1e-3
    table = spread * np.append(draws := rng.normal(size=128), -draws) + tensor.name.endswith(("norm.weight", "_scale"))
    return codes if tensor.dtype == "I8" else table.astype(dtype)[codes]


def write_slice(settings: dict, folder: Path) -> None:
    model, rng = shaped_model(settings, Setup.of(MeshSpec(), jax.devices("cpu"))), np.random.default_rng(0)
    tensors = list(dict.fromkeys(t for place in placements(model, model.config) for t in place.published(settings)))
    folder.mkdir(parents=True, exist_ok=True)
    write_file(epath.Path(folder) / SINGLE_FILE, tensors, (_values(tensor, settings, rng) for tensor in tensors))
    (folder / "config.json").write_text(json.dumps(settings))


def _for_peers(settings: dict) -> dict:
    """Spells out what dsjax takes by default, and other engines do not."""
    v4 = settings["model_type"] == "deepseek_v4"
    defaults = {
        "architectures": [_CLASSES[settings["model_type"]]],
        "eos_token_id": 1,
        "norm_topk_prob": True,
        "n_group": 1,
        "topk_group": 1,
        "scoring_func": "sigmoid",
        "num_key_value_heads": 1 if v4 else settings["num_attention_heads"],
    }
    blocks = settings["quantization_config"] | {"weight_block_size": [128, 128]}
    return defaults | settings | {"num_nextn_predict_layers": 0, "quantization_config": blocks}


def slice_in(folder: Path, name: str) -> Path:
    """Writes it, unless it is there."""
    if not (folder / name / "config.json").exists():
        preset, changes = SLICES[name]
        settings = _for_peers(model_settings(preset)) | changes
        write_slice({key: value for key, value in settings.items() if value is not None}, folder / name)
    return folder / name
