"""Conversion to Orbax and back."""

import json
import random
import shutil
import signal
import subprocess
import sys
import time

import jax
import ml_dtypes
import numpy as np
import pytest
from etils import epath
from flax.traverse_util import flatten_dict
from safetensors.numpy import load_file

import dsjax
from dsjax.checkpoint import convert as converter
from dsjax.checkpoint import files, orbax
from dsjax.checkpoint.source import JOURNAL, Source
from tests import tiny
from tests.conftest import SMALL
from tests.helpers import GREEDY, close, run_command

FORMAT_1 = tiny.REFERENCES / "orbax_format_1.tar.gz"


def stored(folder):
    """Each tensor's dtype, shape and bytes."""
    source = Source.find(folder)
    return {t.name: (t.dtype, t.shape, t.read().tobytes()) for t in source.tensors(source.config())}


def contents(folder):
    """Every file but the one that Orbax stamps with the time."""
    paths = (path for path in folder.rglob("*") if path.is_file() and path.name != orbax.DETAILS)
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(converter, "PIECE_BYTES", 200_000)


@pytest.mark.parametrize("family", tiny.SETTINGS)
def test_there_and_back_is_bit_identical(checkpoint, tmp_path, family):
    dsjax.convert(checkpoint(family), tmp_path / "orbax")
    dsjax.convert(tmp_path / "orbax", tmp_path / "back", to="safetensors")
    assert stored(checkpoint(family)) == stored(tmp_path / "orbax") == stored(tmp_path / "back")
    assert len(list((tmp_path / "back").glob("*.safetensors"))) > 2
    assert (tmp_path / "back/config.json").read_bytes() == (checkpoint(family) / "config.json").read_bytes()


@pytest.mark.parametrize(("family", "mesh"), [("v4", "tp=2,ep=4"), ("glm", "tp=4")])
def test_any_mesh_gets_the_same_weights(checkpoint, tmp_path, family, mesh):
    dsjax.convert(checkpoint(family), tmp_path)
    first, second = (
        jax.tree.leaves(dsjax.load(path, mesh=mesh, **SMALL).model) for path in (checkpoint(family), tmp_path)
    )
    for ours, theirs in zip(first, second, strict=True):
        assert ours.sharding == theirs.sharding
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize(
    "name", ["v4-mtp", *(pytest.param(n, marks=pytest.mark.full) for n in ("v4-dspark", "glm-dsa", "v3.2", "v3"))]
)
def test_golden_logits_and_draft_layers_survive(shared, shared_checkpoint, tmp_path, name):
    folder, golden = shared_checkpoint(f"golden/{name}.json"), np.load(shared / f"golden/{name}.npz")
    dsjax.convert(folder, tmp_path / "orbax")
    dsjax.convert(tmp_path / "orbax", tmp_path / "back", to="safetensors")
    assert stored(tmp_path / "back") == stored(folder)
    options = {"mesh": "tp=2,ep=2", "dtype": "float32", "prefill_chunk": 400, "max_requests": 1, "max_context": 512}
    direct, converted = (dsjax.load(path, **options).logits(golden["tokens"]) for path in (folder, tmp_path / "orbax"))
    np.testing.assert_array_equal(converted, direct)
    close(converted, golden["logits"], 1e-3)


def test_plain_orbax_opens_it(tmp_path):
    import orbax.checkpoint as ocp
    from orbax.checkpoint.experimental import v1

    dsjax.convert("demo", tmp_path / "demo")
    tensors = tiny.read_tensors(Source.find("demo").folder)
    for tree in (ocp.PyTreeCheckpointer().restore(tmp_path / "demo"), v1.load(tmp_path / "demo")):
        arrays = flatten_dict(tree, sep=".")
        for name in (
            "embed.weight",
            "layers.1.attn.wq_a.weight",
            "layers.1.attn.wq_a.scale",
            "layers.0.ffn.gate.tid2eid",
        ):
            assert (arrays[name].dtype, arrays[name].tobytes()) == (tensors[name].dtype, tensors[name].tobytes())
        np.testing.assert_array_equal(
            arrays["layers.2.ffn.experts.w2.weight"][5], tensors["layers.2.ffn.experts.5.w2.weight"]
        )
    assert dsjax.load(tmp_path / "demo", **SMALL).tokenizer.encode("Once") == Source.find("demo").tokenizer().encode(
        "Once"
    )


def test_a_shard_reads_only_its_own_experts(checkpoint, tmp_path):
    dsjax.convert(checkpoint("v4"), tmp_path)
    shutil.rmtree(tmp_path / "layers.1.ffn.experts.w1.weight/c/7")
    tensors = {t.name: t for t in orbax.read_tensors(epath.Path(tmp_path))}
    assert tensors["layers.1.ffn.experts.6.w1.weight"].read().any()
    with pytest.raises(dsjax.CheckpointError, match=r"cannot read the array .*layers.1.ffn.experts.w1.weight"):
        dsjax.load(tmp_path, **SMALL)


@pytest.mark.parametrize("family", ["v4", "glm"])
def test_widening(checkpoint, tmp_path, family):
    dsjax.convert(checkpoint(family), tmp_path, to="safetensors", dtype="bfloat16")
    before = tiny.read_tensors(checkpoint(family))
    after = {name: t for file in tmp_path.glob("*.safetensors") for name, t in load_file(file).items()}
    for name in [name for name in before if name.endswith((".scale", "_scale_inv"))]:
        weight = f"{name.rpartition('.')[0]}.weight"
        before[weight] = tiny.widen(before[weight], before.pop(name)).astype(ml_dtypes.bfloat16)
    assert {n: (t.dtype, t.tobytes()) for n, t in after.items()} == {
        n: (t.dtype, t.tobytes()) for n, t in before.items()
    }
    assert not {"quantization_config", "expert_dtype"} & json.loads((tmp_path / "config.json").read_text()).keys()


@pytest.mark.parametrize(("family", "form", "error"), [("v4", "fp4", 0), ("v3", "fp8", 0.04), ("v3", "fp4", 0.15)])
def test_quantising(checkpoint, tmp_path, monkeypatch, family, form, error):
    """V4's scales are powers of two, so packing its widened weights gives their values back."""
    monkeypatch.setattr("dsjax.checkpoint.recode._RECODED", 128)
    dsjax.convert(checkpoint(family), tmp_path / "wide", to="safetensors", dtype="bfloat16")
    dsjax.convert(tmp_path / "wide", tmp_path / "packed", quantize=form)
    dsjax.convert(tmp_path / "packed", tmp_path / "again", to="safetensors", dtype="bfloat16")
    wide, again = (tiny.read_tensors(tmp_path / name) for name in ("wide", "again"))
    errors = [
        np.linalg.norm(np.float32(again[n]) - np.float32(x)) / np.linalg.norm(np.float32(x)) for n, x in wide.items()
    ]
    assert error / 2 <= max(errors) <= error + 1e-4
    model = dsjax.load(tmp_path / "packed", **SMALL).model
    held = [m.weight[...].dtype for m in (model.layers[1].ffn.experts.w1, model.layers[1].attn.wq_a, model.head)]
    assert held == [np.uint8 if form == "fp4" else np.int8, np.int8, np.uint16]


def test_a_weight_that_is_not_finite_is_not_packed(checkpoint, tmp_path):
    name = "model.layers.0.mlp.up_proj.weight"
    damaged = tiny.edited_copy(checkpoint("v3"), tmp_path / "in", lambda tensors: tensors[name].fill(np.inf))
    with pytest.raises(dsjax.CheckpointError, match=name):
        dsjax.convert(damaged, tmp_path / "out", quantize="fp8")


class Killed(BaseException):
    pass


@pytest.mark.parametrize("to", ["orbax", "safetensors"])
def test_a_stop_before_any_file_is_put_in_place_resumes(checkpoint, tmp_path, monkeypatch, to):
    """Every rename of the journal, the companions and the final commit, in turn."""
    monkeypatch.setattr(converter, "PIECE_BYTES", 600_000)
    dsjax.convert(checkpoint("v3"), tmp_path / "whole", to=to)
    kind = type(epath.Path(tmp_path))
    replace, allowed = kind.replace, []

    def dying(path, target):
        if not allowed:
            raise Killed
        return allowed.pop() and replace(path, target)

    for count in range(100):
        folder, allowed[:] = tmp_path / str(count), [True] * count
        with monkeypatch.context() as patch:
            patch.setattr(kind, "replace", dying)
            try:
                dsjax.convert(checkpoint("v3"), folder, to=to)
                break
            except Killed:
                pass
        with pytest.raises(dsjax.CheckpointError, match=r"half written|config\.json"):
            dsjax.load(folder)
        dsjax.convert(checkpoint("v3"), folder, to=to)
        assert contents(folder) == contents(tmp_path / "whole")
    assert 6 < count < 99


@pytest.mark.parametrize(
    ("to", "kills"), [("orbax", 2), *(pytest.param(to, 12, marks=pytest.mark.full) for to in ("orbax", "safetensors"))]
)
def test_real_kills(checkpoint, tmp_path, to, kills):
    script = f"import dsjax.checkpoint.convert as c, sys; c.PIECE_BYTES = 200_000; c.convert(*sys.argv[1:], to={to!r})"
    dsjax.convert(checkpoint("v4"), tmp_path / "whole", to=to)
    for seed in range(kills):
        folder = tmp_path / str(seed)
        with subprocess.Popen([sys.executable, "-c", script, checkpoint("v4"), folder]) as process:
            while not (folder / JOURNAL).exists() and process.poll() is None:
                time.sleep(0.001)
            time.sleep(random.Random(seed).random() ** 3)
            process.send_signal(signal.SIGKILL)
        if (folder / JOURNAL).exists():
            dsjax.convert(checkpoint("v4"), folder, to=to)
        assert contents(folder) == contents(tmp_path / "whole")


def test_finished_pieces_are_not_written_again(checkpoint, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(converter, "_commit", lambda *_: (_ for _ in ()).throw(OSError(28, "No space left on device")))
        with pytest.raises(dsjax.CheckpointError, match="No space left on device; the same command resumes"):
            dsjax.convert(checkpoint("v4"), tmp_path)
    with pytest.raises(dsjax.CheckpointError, match="unfinished conversion of another source"):
        dsjax.convert(checkpoint("glm"), tmp_path)
    monkeypatch.setattr(orbax, "Writer", None)
    dsjax.convert(checkpoint("v4"), tmp_path)
    assert stored(tmp_path) == stored(checkpoint("v4"))


def test_nothing_is_overwritten_unasked(checkpoint, tmp_path, monkeypatch):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(dsjax.CheckpointError, match="not a checkpoint"):
        dsjax.convert(checkpoint("v4"), tmp_path, overwrite=True)
    folder = tmp_path / "model"
    dsjax.convert(checkpoint("v4"), folder)
    (folder / "notes.txt").write_text("mine")
    before = contents(folder)
    result = run_command("convert", checkpoint("glm"), folder)
    assert (result.returncode, result.stderr.count("\n"), "--overwrite" in result.stderr) == (1, 1, True)
    with pytest.raises(dsjax.CheckpointError, match="holds the source"):
        dsjax.convert(folder, folder, overwrite=True)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: type("Usage", (), {"free": -(10**9)}))
        with pytest.raises(dsjax.CheckpointError, match="has room for"):
            dsjax.convert(checkpoint("glm"), folder, overwrite=True)
    with converter.held(epath.Path(folder)), pytest.raises(dsjax.CheckpointError, match="another conversion"):
        dsjax.convert(checkpoint("glm"), folder, overwrite=True)
    assert contents(folder) == before

    dsjax.convert(checkpoint("glm"), folder, to="safetensors", overwrite=True)
    assert stored(folder) == stored(checkpoint("glm"))
    assert {p.name for p in folder.iterdir() if p.suffix != ".safetensors"} == {"notes.txt", "config.json", files.INDEX}


@pytest.mark.parametrize(
    "options", [{"to": "gguf"}, {"dtype": "float16"}, {"quantize": "int4"}, {"dtype": "bfloat16", "quantize": "fp8"}]
)
def test_bad_options_write_nothing(tmp_path, options):
    with pytest.raises(dsjax.InputError, match=next(iter(options))):
        dsjax.convert("demo", tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_format_1_opens(tmp_path):
    """The archive stands for what users have stored, and is never regenerated."""
    shutil.unpack_archive(FORMAT_1, tmp_path, filter="data")
    expected = json.loads((tmp_path / "expected.json").read_text())
    llm = dsjax.load(tmp_path / "model", **SMALL)
    close(llm.score([expected["prompt"]])[0], expected["scores"])
    assert llm.generate([expected["prompt"]], max_tokens=8, **GREEDY)[0].token_ids == expected["greedy"]

    details = tmp_path / "model" / orbax.DETAILS
    details.write_text(details.read_text().replace('"dsjax_format": 1', '"dsjax_format": 2'))
    with pytest.raises(dsjax.CheckpointError, match="format 2, of a later dsjax"):
        dsjax.load(tmp_path / "model")


def test_overwriting_spares_the_source_and_users_files(tmp_path):
    real = shutil.copytree(Source.find("demo").folder, tmp_path / "real")
    (view := tmp_path / "view").mkdir()
    for file in real.iterdir():
        (view / file.name).symlink_to(file)
    with pytest.raises(dsjax.CheckpointError, match="holds the source"):
        dsjax.convert(view, real, overwrite=True)
    (real / "evals.zarr").mkdir()
    own = [real / name for name in ("optimizer.safetensors", "evals.zarr/zarr.json", "LICENSE")]
    for file in own:
        file.write_text("mine")
    for to in ("orbax", "safetensors"):
        dsjax.convert("demo", real, to=to, overwrite=True)
    assert [file.read_text() for file in own] == ["mine"] * 3
    assert [entry.name for entry in real.iterdir() if entry.is_dir()] == ["evals.zarr"]


@pytest.mark.parametrize("to", ["orbax", "safetensors"])
def test_the_target_may_be_a_subdirectory_of_the_source(tmp_path, to):
    directory = tmp_path / "model"
    dsjax.convert("demo", directory, to=to)
    dsjax.convert(directory, directory / "orbax")
    source, target = Source.find(directory), Source.find(directory / "orbax")
    assert target.identities(target.config()) == source.identities(source.config())
