"""Tensor names, as tables of regular expressions."""

import functools
import re

from dsjax.config import Config, V4Config

Table = tuple[tuple[str, str], ...]

# From a parameter's path in the model to its published name.
_V4_PUBLISHED: Table = ((r"(hc_\w+)\.(fn|base|scale)$", r"\1_\2"), (r"^drafter\.stages\.", "mtp."))
_LATENT_PUBLISHED: Table = (
    (r"^embed\.", "embed_tokens."),
    (r"^(layers\.\d+)\.norm\.", r"\1.shared_head.norm."),
    (r"^(?!head\.)", "model."),
    (r"^head\.", "lm_head."),
    (r"\.attn_norm\.", ".input_layernorm."),
    (r"\.ffn_norm\.", ".post_attention_layernorm."),
    (r"\.attn\.wq_([ab])\.", r".attn.q_\1_proj."),
    (r"\.(q|kv)_norm\.", r".\1_a_layernorm."),
    (r"\.wkv_a\.", ".kv_a_proj_with_mqa."),
    (r"\.w[kv]_b\.", ".kv_b_proj."),
    (r"\.wo\.", ".o_proj."),
    (r"\.attn\.", ".self_attn."),
    (r"\.ffn\.", ".mlp."),
    (r"\.gate\.bias$", ".gate.e_score_correction_bias"),
    (r"\.w1\.", ".gate_proj."),
    (r"\.w2\.", ".down_proj."),
    (r"\.w3\.", ".up_proj."),
    (r"\.scale$", ".weight_scale_inv"),
)

# From the other spellings that checkpoints use, transformers' above all, to the published name.
_V4_SPELLINGS: Table = (
    (r"^model\.", ""),
    (r"^embed_tokens\.", "embed."),
    (r"^lm_head\.", "head."),
    (r"^hc_head\.hc_", "hc_head_"),
    (r"\.(attn|ffn)_hc\.", r".hc_\1_"),
    (r"\.input_layernorm\.", ".attn_norm."),
    (r"\.post_attention_layernorm\.", ".ffn_norm."),
    (r"\.self_attn\.", ".attn."),
    (r"\.mlp\.", ".ffn."),
    (r"\.sinks$", ".attn_sink"),
    (r"\.q_([ab])_proj\.", r".wq_\1."),
    (r"\.o_([ab])_proj\.", r".wo_\1."),
    (r"\.q_a_norm\.", ".q_norm."),
    (r"\.kv_proj\.", ".wkv."),
    (r"\.compressor\.indexer\.(?:scorer\.)?(?=wq_b|weights_proj)", ".indexer."),
    (r"\.compressor\.indexer\.", ".indexer.compressor."),
    (r"\.compressor\.gate_proj\.", ".compressor.wgate."),
    (r"\.compressor\.kv_norm\.", ".compressor.norm."),
    (r"\.attn\.norm\.", ".attn.kv_norm."),
    (r"\.position_bias$", ".ape"),
    (r"\.e_score_correction_bias$", ".bias"),
    (r"\.gate_proj\.", ".w1."),
    (r"\.down_proj\.", ".w2."),
    (r"\.up_proj\.", ".w3."),
    (r"\.weight_scale_inv$", ".scale"),
)
_LATENT_SPELLINGS: Table = ((r"\.scale$", ".weight_scale_inv"),)


def _rewrite(name: str, table: Table) -> str:
    """A layer's hundreds of experts share one pass through the table."""
    if expert := re.search(r"\.experts\.\d+\.", name):
        return _apply(name.replace(expert[0], ".experts."), table).replace(".experts.", expert[0])
    return _apply(name, table)


@functools.lru_cache(maxsize=1 << 14)
def _apply(name: str, table: Table) -> str:
    for pattern, replacement in table:
        name = re.sub(pattern, replacement, name)
    return name


def published_name(path: str, config: Config) -> str:
    if isinstance(config, V4Config):
        return _rewrite(path, _V4_PUBLISHED)
    path = re.sub(r"^drafter\.stages\.(\d+)", lambda stage: f"layers.{config.stored_layers + int(stage[1])}", path)
    return _rewrite(path, _LATENT_PUBLISHED)


def respell(name: str, config: Config) -> str:
    """The published name of a tensor that a checkpoint may spell another way."""
    return _rewrite(name, _V4_SPELLINGS if isinstance(config, V4Config) else _LATENT_SPELLINGS)


def layer_of(name: str, config: Config) -> int | None:
    """The layer that a tensor belongs to. Draft layers count on from the last of the model's own."""
    match = re.match(r"(?:model\.)?(layers|mtp)\.(\d+)\.", name)
    return match and int(match[2]) + (config.stored_layers if match[1] == "mtp" else 0)
