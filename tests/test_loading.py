"""Reading checkpoints: names, formats, shards, and every way that one can be wrong."""

import json
import shutil
import time
import tracemalloc

import huggingface_hub
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import dsjax
from dsjax import progress
from dsjax.analysis.shapes import model_settings
from dsjax.checkpoint import load, source
from dsjax.checkpoint.quantize import to_fp8
from tests import tiny
from tests.conftest import SMALL
from tests.helpers import close

WEIGHT = "layers.1.attn.wq_b.weight"


def refuses(folder, message, error=dsjax.CheckpointError, **options):
    with pytest.raises(error, match=message) as caught:
        dsjax.load(folder, **options)
    assert "\n" not in str(caught.value)


def rename(pairs):
    def edit(tensors):
        for name in list(tensors):
            new = name
            for old, spelling in pairs:
                new = new.replace(old, spelling)
            tensors[new] = tensors.pop(name)

    return edit


def experts_as_fp8(tensors):
    """Every FP4 value times its scale is also an FP8 value times its block's, so this loses nothing."""
    for name in [name for name, tensor in tensors.items() if tensor.dtype == np.int8]:
        scale = name.replace("weight", "scale")
        values, exponents = to_fp8(tiny.widen(tensors[name], tensors[scale]), ml_dtypes.float8_e8m0fnu)
        tensors[name], tensors[scale] = values, exponents.astype(np.float32)


TRANSFORMERS_NAMES = [
    ("hc_head_", "model.hc_head.hc_"),
    ("embed.", "model.embed_tokens."),
    ("head.weight", "lm_head.weight"),
    ("layers.", "model.layers."),
    ("hc_attn_", "attn_hc."),
    ("hc_ffn_", "ffn_hc."),
    (".attn_norm.", ".input_layernorm."),
    (".ffn_norm.", ".post_attention_layernorm."),
    (".attn.", ".self_attn."),
    (".ffn.", ".mlp."),
    ("indexer.compressor.", "compressor.indexer."),
    ("indexer.weights_proj", "compressor.indexer.scorer.weights_proj"),
    ("indexer.wq_b", "compressor.indexer.q_b_proj"),
    (".norm.", ".kv_norm."),
    (".q_norm.", ".q_a_norm."),
    (".ape", ".position_bias"),
    (".attn_sink", ".sinks"),
    ("gate.bias", "gate.e_score_correction_bias"),
    *((f".w{old}.", f".{new}_proj.") for old, new in [("q_a", "q_a"), ("q_b", "q_b"), ("o_a", "o_a"), ("o_b", "o_b")]),
    *(
        (f".w{old}.", f".{new}_proj.")
        for old, new in [("kv", "kv"), ("gate", "gate"), (1, "gate"), (2, "down"), (3, "up")]
    ),
    ("_proj.scale", "_proj.weight_scale_inv"),
]


@pytest.mark.parametrize(
    ("family", "edit"),
    [("v4", rename(TRANSFORMERS_NAMES)), ("v4", experts_as_fp8), ("glm", rename([("weight_scale_inv", "scale")]))],
    ids=["transformers-names", "fp8-experts", "scale"],
)
def test_other_spellings_give_the_same_logits(checkpoint, tmp_path, family, edit):
    """Pitfall 21."""
    llm = dsjax.load(tiny.edited_copy(checkpoint(family), tmp_path, edit), **SMALL)
    close(llm.logits(tiny.TOKENS[:128]), tiny.reference(family)["logits"][:128])


def test_shards_that_cut_fp8_blocks(tmp_path):
    """Pitfall 22: a matrix of 576 rows, 448 rows for each head, and shards that are 192 wide."""
    widths = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 192, "v_head_dim": 256}
    folder = tiny.write_checkpoint(
        tiny.SETTINGS["glm"] | widths | {"intermediate_size": 768, "num_hidden_layers": 1}, tmp_path
    )
    stored, block = tiny.read_tensors(folder), dsjax.load(folder, mesh="tp=4").model.layers[0]

    def whole(name):
        return tiny.widen(stored[f"model.layers.0.{name}.weight"], stored[f"model.layers.0.{name}.weight_scale_inv"])

    heads = whole("self_attn.kv_b_proj").reshape(4, 448, 512)
    for layer, expected in [
        (block.attn.wkv_a, whole("self_attn.kv_a_proj_with_mqa")),
        (block.attn.wk_b, heads[:, :192].swapaxes(1, 2)),
        (block.attn.wv_b, heads[:, 192:]),
        (block.ffn.w1, whole("mlp.gate_proj")),
        (block.ffn.w2, whole("mlp.down_proj")),
    ]:
        for values, scales in zip(*(array.addressable_shards for array in layer.packed), strict=True):
            shard = layer.packed._replace(values=values.data, scales=scales.data)
            np.testing.assert_array_equal(shard.widen(jnp.float32), expected[values.index])


def test_weights_stay_packed_and_each_shard_is_read_once(checkpoint, monkeypatch):
    sizes, read_shard = [], load.read_shard
    monkeypatch.setattr(load, "read_shard", lambda *a: (shard := read_shard(*a), sizes.append(shard.nbytes))[0])
    model = dsjax.load(checkpoint("v4"), mesh="tp=2,ep=4").model
    assert sum(sizes) == sum(leaf.nbytes for leaf in jax.tree.leaves(model))
    assert sum(sizes) < 1.02 * sum(tensor.nbytes for tensor in tiny.read_tensors(checkpoint("v4")).values())
    assert {shard.data.shape for shard in model.layers[0].ffn.experts.w1.weight[...].addressable_shards} == {
        (1, 128, 64)
    }


def test_loading_holds_no_second_copy(tmp_path):
    folder = tiny.write_checkpoint(tiny.SETTINGS["v3"] | {"vocab_size": 65_536}, tmp_path)
    dsjax.load(folder)
    tracemalloc.start()
    dsjax.load(folder)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.2 * (folder / "model.safetensors").stat().st_size


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: t.clear(), "is missing"),
        (lambda t: t.pop(WEIGHT), f"{WEIGHT} is missing"),
        (lambda t: t.pop("layers.2.ffn.experts.5.w2.scale"), r"experts\.5\.w2\.scale is missing"),
        (lambda t: t.update({WEIGHT: t[WEIGHT][:-1]}), rf"{WEIGHT} has shape \[383, 64\], but should be \[384, 64\]"),
        (lambda t: t.update({WEIGHT: t[WEIGHT].astype(np.int32)}), f"{WEIGHT} has dtype I32"),
        (lambda t: t.update({WEIGHT: t[WEIGHT].astype(np.float64)}), f"{WEIGHT} has dtype F64"),
        (lambda t: t.update({"layers.1.attn.extra": t[WEIGHT]}), r"layers\.1\.attn\.extra is not part of the model"),
        (lambda t: t.update({"layers.3.attn.wq_b.weight": t[WEIGHT]}), r"layers\.3\.attn\.wq_b\.weight is not part"),
        (lambda t: t.update({"mtp.0.enorm.weight": t[WEIGHT].astype("f4")}), r"mtp\.0\.enorm\.weight has shape"),
        (lambda t: t.update({f"model.{WEIGHT}": t[WEIGHT]}), "twice"),
        (lambda t: t["layers.0.ffn.gate.tid2eid"].fill(8), "tid2eid names experts outside 0 to 7"),
    ],
)
def test_a_wrong_tensor_is_named(checkpoint, tmp_path, edit, message):
    refuses(tiny.edited_copy(checkpoint("v4"), tmp_path, edit), message)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("model.safetensors", lambda content: content[:-1], "truncated: tensor"),
        ("model.safetensors", lambda content: content[:100], "truncated inside its header"),
        ("model.safetensors", lambda content: b"", "truncated inside its header"),
        ("model.safetensors", lambda content: b"version https://git-lfs", "Git LFS"),
        ("model.safetensors", lambda content: content[:9] + b"}" + content[10:], "damaged header"),
        ("model.safetensors", None, r"cannot read .*model\.safetensors"),
        ("config.json", lambda content: content[:-9], "not valid JSON"),
        ("config.json", lambda content: content.replace(b'"hc_mult"', b'"other"'), "has no 'hc_mult'"),
        ("config.json", lambda content: content.replace(b'"hc_mult": 4', b'"hc_mult": "4"'), "hc_mult must be"),
        ("config.json", lambda content: content.replace(b'tok": 2', b'tok": 9'), "num_experts_per_tok must be"),
        ("config.json", None, r"cannot read .*config\.json"),
    ],
)
def test_a_damaged_file_is_named(checkpoint, tmp_path, file, change, message):
    path = shutil.copytree(checkpoint("v4"), tmp_path / "copy") / file
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    refuses(path.parent, message)


def test_a_config_saved_on_windows(checkpoint, tmp_path):
    path = shutil.copytree(checkpoint("v3"), tmp_path / "copy") / "config.json"
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert dsjax.load(path.parent).model.config == dsjax.load(checkpoint("v3")).model.config


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Stands in for the Hub's client: serves `hub.folder`, and notes the files that were asked for."""

    def download(repository, revision, allow_patterns):
        snapshot = tmp_path / "snapshots" / "0123abc"
        snapshot.mkdir(parents=True, exist_ok=True)
        if repository != "owner/model":
            raise OSError("404 Client Error.\nRepository Not Found")
        for name in allow_patterns:
            if (download.folder / name).exists():
                shutil.copy(download.folder / name, snapshot)
            download.asked.append((name, revision))
        return str(snapshot)

    download.asked, download.folder = [], tmp_path / "repository"
    download.folder.mkdir()
    download.weights = lambda: [pair for pair in download.asked if pair[0].endswith(".safetensors")]
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return download


def test_the_hub_supplies_only_the_files_that_are_needed(hub, checkpoint):
    tensors = tiny.read_tensors(checkpoint("v4"))
    files = {name: f"{name.split('.')[1] if name.startswith('layers') else 'rest'}.safetensors" for name in tensors}
    for file in set(files.values()):
        tiny.save_file({name: t for name, t in tensors.items() if files[name] == file}, hub.folder / file)
    (hub.folder / source.INDEX).write_text(json.dumps({"weight_map": files}))
    shutil.copy(checkpoint("v4") / "config.json", hub.folder)
    assert len(dsjax.load("owner/model", layers=1).model.layers) == 1
    assert hub.weights() == [("0.safetensors", "0123abc"), ("rest.safetensors", "0123abc")]
    close(dsjax.load("owner/model", **SMALL).logits(tiny.TOKENS[:64]), tiny.reference("v4")["logits"][:64])


V4_FLASH = model_settings("v4-flash") | {"num_hidden_layers": 4}
HUGE = V4_FLASH | {"n_routed_experts": 1024, "moe_intermediate_size": 1 << 17}


@pytest.mark.parametrize(
    ("settings", "options", "error", "message"),
    [
        ({"model_type": "llama"}, {}, dsjax.UnsupportedModelError, "model_type 'llama' is not supported"),
        (V4_FLASH | {"quantization_config": {"quant_method": "awq"}}, {}, dsjax.UnsupportedModelError, "awq"),
        (V4_FLASH, {"mesh": "tp=3"}, dsjax.MeshError, "3 does not divide the heads"),
        (HUGE, {"layers": 1, "mesh": "tp=2"}, dsjax.CapacityError, r"too large for mesh tp=2: .* GB for weights"),
        (HUGE, {"layers": 1}, dsjax.CapacityError, "too large for mesh tp=8"),
    ],
)
def test_refusals_come_before_any_weights_are_fetched(hub, settings, options, error, message):
    (hub.folder / "config.json").write_text(json.dumps(settings))
    refuses("owner/model", message, error, **options)
    assert not hub.weights()


def test_a_model_that_is_nowhere(hub, tmp_path):
    refuses("owner/other", "Repository Not Found")
    refuses(tmp_path / "absent", "is not a folder")
    refuses("./absent/model", "is not a folder")


def test_an_index_cannot_point_outside_its_folder(checkpoint, tmp_path):
    shutil.copy(checkpoint("v4") / "config.json", tmp_path)
    (tmp_path / source.INDEX).write_text(json.dumps({"weight_map": {"embed.weight": "../model.safetensors"}}))
    refuses(tmp_path, "in its own folder")


def test_only_long_work_shows_progress(checkpoint, monkeypatch, capsys):
    dsjax.load(checkpoint("v3"))
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(progress, "DELAY", 0)
    dsjax.load(checkpoint("v3"))
    with progress.elapsed("Compiling"):
        time.sleep(0.05)
    shown = capsys.readouterr()
    assert ("Loading weights" in shown.err, "Compiling: 00:00" in shown.err, shown.out) == (True, True, "")
