"""Tiny checkpoints of each family, with random weights, in the published layout.

Their prompt passes the window, both compression ratios, the indexer's top-k and YaRN's original length.
"""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from etils import epath
from safetensors.numpy import save_file

from dsjax.analysis.random_weights import random_model
from dsjax.checkpoint.files import read_header
from dsjax.checkpoint.save import save_model
from dsjax.config import parse_config
from dsjax.model.layers import Setup
from dsjax.ops.dispatch import CPU
from dsjax.sharding.layout import Layout
from dsjax.sharding.spec import parse_mesh

VOCAB = 96
TOKENS = np.random.RandomState(0).randint(2, VOCAB, 300).tolist()
GREEDY_FROM, GREEDY_TOKENS = 120, 16
REFERENCES = Path(__file__).parent / "data"

_YARN = {"type": "yarn", "factor": 8, "original_max_position_embeddings": 128, "beta_fast": 32, "beta_slow": 1}
_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 128,
    "num_attention_heads": 4,
    "q_lora_rank": 64,
    "qk_rope_head_dim": 32,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "routed_scaling_factor": 1.5,
    "norm_topk_prob": True,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 1024,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 1,
    "tie_word_embeddings": False,
    "quantization_config": _FP8,
}
_INDEXER = {"index_n_heads": 24, "index_head_dim": 64}
_LATENT = _COMMON | {
    "num_hidden_layers": 2,
    "num_key_value_heads": 4,
    "first_k_dense_replace": 1,
    "intermediate_size": 192,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 64,
    "v_head_dim": 32,
    "scoring_func": "sigmoid",
}
_DEEPSEEK = _LATENT | {
    "n_group": 4,
    "topk_group": 2,
    "rope_theta": 10000,
    "rope_scaling": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
}
SETTINGS = {
    "v4": _COMMON
    | _INDEXER
    | {
        "model_type": "deepseek_v4",
        "num_hidden_layers": 3,
        "compress_ratios": [0, 4, 128],
        "num_hash_layers": 1,
        "num_key_value_heads": 1,
        "head_dim": 96,
        "o_groups": 4,
        "o_lora_rank": 32,
        "sliding_window": 16,
        "index_topk": 8,
        "scoring_func": "sqrtsoftplus",
        "swiglu_limit": 1.0,
        "hc_mult": 4,
        "hc_sinkhorn_iters": 20,
        "hc_eps": 1e-6,
        "rope_theta": 10000,
        "compress_rope_theta": 160000,
        "rope_scaling": _YARN,
        "expert_dtype": "fp4",
    },
    "glm": _LATENT
    | _INDEXER
    | {
        "model_type": "glm_moe_dsa",
        "num_hidden_layers": 4,
        "first_k_dense_replace": 3,
        "indexer_types": ["full", "shared", "full", "shared"],
        "index_topk": 24,
        "n_group": 1,
        "topk_group": 1,
        "rope_parameters": {"rope_type": "default", "rope_theta": 50000},
    },
    "v3.2": _DEEPSEEK | _INDEXER | {"model_type": "deepseek_v32", "index_topk": 24},
    "v3": {key: value for key, value in _DEEPSEEK.items() if key != "quantization_config"}
    | {"model_type": "deepseek_v3"},
}

_DSPARK = {
    "dspark_block_size": 5,
    "dspark_noise_token_id": 95,
    "dspark_target_layer_ids": [1, 2],
    "dspark_markov_rank": 32,
}
# The same models, saved with draft layers.
DRAFTING = {f"{family}+mtp": settings | {"num_nextn_predict_layers": 1} for family, settings in SETTINGS.items()}
DRAFTING["glm+mtp"] |= {"index_share_for_mtp_iteration": True}
DRAFTING["v4+dspark"] = DRAFTING["v4+mtp"] | _DSPARK | {"compress_ratios": [0, 4, 128, 0, 0]}


def setup(mesh="tp=1", dtype="float32", backend=CPU, devices=None, speculate=0):
    layout = Layout.create(parse_mesh(mesh), devices or jax.devices())
    return Setup(layout, jnp.dtype(dtype), jnp.dtype(dtype), backend, prefill_chunk=64, speculate=speculate)


def write_checkpoint(settings, folder):
    drafts = settings.get("num_nextn_predict_layers", 0)
    save_model(random_model(parse_config(settings), setup(speculate=drafts), seed=0), settings, folder)
    return folder


def reference(family):
    """What transformers computes: see scripts/make_references.py."""
    return np.load(REFERENCES / f"{family}.npz")


def read_tensors(folder):
    return {t.name: t.read() for file in sorted(epath.Path(folder).glob("*.safetensors")) for t in read_header(file)}


def edited_copy(source, folder, edit=lambda tensors: None, **settings):
    """Copies a checkpoint, after `edit` has changed its tensors in place."""
    tensors = read_tensors(source)
    edit(tensors)
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | settings))
    return folder


def widen(values, scales):
    """A stored FP8 or FP4 matrix as float32, written without dsjax."""
    scales = scales.astype(np.float32)
    if values.dtype == np.int8:
        codes = np.stack([values.view(np.uint8) & 15, values.view(np.uint8) >> 4], -1).reshape(len(values), -1)
        return codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32) * scales.repeat(32, 1)
    return values.astype(np.float32) * scales.repeat(128, 0).repeat(128, 1)[: len(values), : values.shape[1]]
