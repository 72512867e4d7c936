import numpy as np
import pytest

import dsjax
from dsjax.analysis.shapes import model_settings
from dsjax.config import parse_config
from dsjax.sharding.spec import PRESETS, MeshSpec, Rules, parse_mesh
from tests import tiny
from tests.conftest import SMALL
from tests.helpers import close

TOML = '[mesh]\ntp = 2\nep = 2\n\n[rules]\nexperts = "ep"\nexpert_mlp = ["tp"]\nmlp = []\nvocab = []\n'


@pytest.mark.parametrize(("family", "mesh"), [("v4", "tp=4,ep=2"), ("glm", "dp=2,tp=2,ep=2")])
def test_a_mesh_gives_one_devices_scores(llm, family, mesh):
    """Pitfall 24: each head keeps its own sink. The prompts differ in length, and every rank gets some."""
    logprobs = tiny.reference(family)["logits"] - np.log(np.exp(tiny.reference(family)["logits"]).sum(1, keepdims=True))
    lengths = [64, 128, 192, 256]
    for length, scores in zip(lengths, llm(family, mesh=mesh).score([tiny.TOKENS[:n] for n in lengths]), strict=True):
        close(scores, logprobs[np.arange(length - 1), tiny.TOKENS[1:length]])


def test_rules_from_a_file(checkpoint, tmp_path):
    path = tmp_path / "mine.toml"
    path.write_text(TOML, encoding="utf-8-sig", newline="\r\n")
    llm = dsjax.load(checkpoint("v3.2"), mesh=path, **SMALL)
    assert llm.model.layers[1].ffn.experts.w2.weight[...].addressable_shards[0].data.shape == (4, 128, 64)
    close(llm.logits(tiny.TOKENS[:128]), tiny.reference("v3.2")["logits"][:128])


def test_all_tokens_on_one_shards_experts(checkpoint, tmp_path):
    """Pitfall 25."""
    folder = tiny.edited_copy(
        checkpoint("v3"), tmp_path, lambda t: t["model.layers.1.mlp.gate.e_score_correction_bias"][6:].fill(50)
    )
    prompts = [tiny.TOKENS[start : start + 64] for start in range(4)]
    close(*(np.stack(dsjax.load(folder, mesh=mesh, **SMALL).score(prompts)) for mesh in ("ep=4", "tp=1")))


@pytest.mark.parametrize(
    ("settings", "mesh", "message"),
    [
        ({}, "tp=8", r"8 does not divide the heads \(4\); try tp=4,ep=2 or tp=2,ep=4"),
        ({"o_groups": 2}, "tp=4", r"output groups \(2\); try tp=2,ep=2"),
        ({"vocab_size": 97}, "tp=2", r"vocabulary \(97\); try ep=2 or dp=2"),
        ({}, "ep=3", r"experts \(8\); try dp=3"),
        ({}, "tp=4,ep=4", "needs 16 devices and JAX sees 8; try tp=4,ep=2"),
    ],
)
def test_a_mesh_that_cannot_split_the_model(settings, mesh, message):
    """Pitfall 24."""
    with pytest.raises(dsjax.MeshError, match=message):
        parse_mesh(mesh).require_valid(parse_config(tiny.SETTINGS["v4"] | settings), 8)


def test_mesh_strings():
    assert parse_mesh(" ep = 4, tp=2") == MeshSpec(ep=4, tp=2)
    for text in ("", "tp", "tp=0", "tp=-1", "tp=2,tp=2", "xp=2", "tp=2;ep=2", "absent.toml", 4):
        with pytest.raises(dsjax.MeshError):
            parse_mesh(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[mesh\n", "not valid TOML"),
        ("tp = 2\n", r"must hold a \[mesh\] table"),
        ('[mesh]\ntp = "2"\n', "must have a size"),
        ('[mesh]\n[rules]\nhead = ["tp"]\n', "unknown dimension 'head'"),
        ('[mesh]\n[rules]\nheads = ["ep"]\n', "heads can be split by tp"),
        ('[mesh]\n[rules]\nexpert_mlp = ["tp"]\n', "cannot split both"),
    ],
)
def test_a_wrong_file(tmp_path, text, message):
    (tmp_path / "mesh.toml").write_text(text)
    with pytest.raises(dsjax.MeshError, match=message):
        parse_mesh(tmp_path / "mesh.toml")


def test_presets_split_the_full_size_models():
    assert parse_mesh("balanced-8") == MeshSpec(ep=4, tp=2, rules=Rules())
    for path in PRESETS.glob("*.toml"):
        spec = parse_mesh(path.stem)
        assert spec.devices == int(path.stem.rpartition("-")[2])
        assert [spec.obstacle(parse_config(model_settings(name))) for name in ("v4-flash", "glm-5.2")] == [None, None]
