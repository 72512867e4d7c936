"""`dsjax plan`, and the profile."""

import json

import jax
import pytest
from typer.testing import CliRunner

import dsjax
from dsjax.analysis.hardware import Hardware
from dsjax.analysis.profile import PARTS, Span, share_time
from dsjax.cli.main import app
from dsjax.sharding.spec import parse_mesh


def run(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    return result.stdout


def held(arrays):
    """Bytes on each device."""
    shards = [shard for array in jax.tree.leaves(arrays) for shard in array.addressable_shards]
    return [sum(shard.data.nbytes for shard in shards if shard.device == device) for device in jax.devices()]


def assert_planned_as_loaded(folder, meshes=None):
    rows = dsjax.plan(folder / "config.json", "h100:8", batch=8, context=256)
    assert set(meshes or []) <= {row.mesh for row in rows}
    for row in rows:
        if meshes is None or row.mesh in meshes:
            slots = 8 // row.ranks
            llm = dsjax.load(folder, mesh=row.mesh, max_context=256, max_requests=slots, cache_tokens=256 * slots)
            state = llm.engine.runner.state
            assert held(llm.model) == [row.weight_bytes] * 8
            assert held((state.cache, state.adjustments)) == [row.cache_bytes] * 8


@pytest.mark.parametrize("family", ["v4", "glm"])
def test_bytes_are_what_a_loaded_model_holds(checkpoint, family):
    assert_planned_as_loaded(checkpoint(family), ["tp=4,ep=2", "dp=2,ep=4"])


@pytest.mark.parametrize("name", ["v4-mtp", "v4-dspark", "glm-dsa", "v3.2", "v3"])
@pytest.mark.parametrize("meshes", [["tp=2,ep=4"], pytest.param(None, marks=pytest.mark.full)])
def test_bytes_of_the_golden_models(shared_checkpoint, name, meshes):
    assert_planned_as_loaded(shared_checkpoint(f"golden/{name}.json"), meshes)


@pytest.mark.gpu_compiler
@pytest.mark.parametrize("layers", [2, pytest.param(None, marks=pytest.mark.full)])
def test_bytes_agree_with_the_compiler(layers):
    [row] = dsjax.plan("v4-flash", "h100:8", mesh="tp=8", compile=True, layers=layers)
    assert row.argument_bytes == pytest.approx(row.weight_bytes + row.cache_bytes, rel=0.01)
    assert 1e6 < row.temp_bytes < 4e9


def test_the_order_follows_the_work():
    """One request is fastest with everything split. Many long ones need the cache split instead."""
    one = dsjax.plan("glm-5.2", "h200:8", batch=1)
    many = dsjax.plan("glm-5.2", "h200:8", batch=64, context=32 << 10)
    assert (one[0].mesh, len(one)) == ("tp=8", 10)
    assert [row.mesh for row in many if row.fits] == ["ep=8"]
    assert many[0].cache_tokens >= 64 << 15 > many[1].cache_tokens
    assert "GB for 2,097,152 tokens of cache" in many[1].reason


def test_blocks_that_stand_for_their_kind_count_as_often():
    planned, attached = (dsjax.plan("tiny-v4", hardware, mesh="tp=2,ep=4")[0] for hardware in ("h100:8", None))
    assert (planned.weight_bytes, planned.collectives) == (attached.weight_bytes, attached.collectives) != (0, 0)


@pytest.mark.parametrize("kind", ["a100", "h100", "h200", "b200", "v5e", "tpu-v5p", "TPUv6e", "v7x"])
def test_hardware(kind):
    hardware = Hardware.parse(f"{kind}:4")
    assert hardware.count == 4
    assert hardware.bandwidth > hardware.link > hardware.network


def test_the_command(tmp_path):
    files = ["--save", tmp_path / "mesh.toml", "--plot", tmp_path / "plan.png"]
    [row] = json.loads(
        run("plan", "--model", "v4-flash", "--hardware", "h100:8", "--mesh", "split-experts-8", "--json", *files)
    )
    assert {"mesh", "fits", "weight_bytes", "cache_tokens"} <= row.keys()
    assert parse_mesh(tmp_path / "mesh.toml") == parse_mesh("split-experts-8")
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")
    text = run("plan", "--model", "v4-flash", "--hardware", "h100:4", "--context", "1K")
    assert "estimate" in text
    assert "dp=4               does not fit: each device has 80.7 GB" in text


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--hardware h101:8", "the kinds are a100"),
        ("--hardware h100:4 --mesh tp=8", "h100:4 has 4"),
        ("--hardware h100:3 --mesh tp=3", "does not divide"),
        ("--hardware h100 --measure", "attached devices"),
        ("--hardware v5e --compile", "only GPUs"),
        ("--hardware h100 --context 1M", "context"),
        ("--hardware h100 --batch 0", "batch"),
        ("--hardware h100 --save pyproject.toml", "exists"),
        ("--hardware h100 --plot nowhere/plan.png", "cannot write"),
    ],
)
def test_refusals(flags, cause):
    with pytest.raises(dsjax.DsjaxError, match=cause):
        run("plan", *flags.split())


def test_measuring():
    [row] = dsjax.plan("tiny-v3", mesh="tp=2", batch=1, context=32, measure=True, compile=True)
    assert min(row.decode_measured, row.prefill_measured, row.temp_bytes) > 0


def test_overlapping_instructions_share_their_time():
    spans = [Span(0, 4e9, "experts", "a", "1"), Span(2e9, 6e9, "router", "b", "2"), Span(8e9, 9e9, "experts", "c", "1")]
    assert share_time(spans) == pytest.approx({"experts": 4, "router": 3})


def test_a_profile_names_every_part(tmp_path):
    flags = "--model tiny-v4 --mesh tp=2 --kernels xla --batch 1 --depth 400 --prefill 0 --profile --json"
    [row] = json.loads(run("bench", *flags.split(), "--traces", tmp_path))
    assert [part for part, found in row["parts"].items() if found["seconds"] > 0] == list(PARTS)
    assert sum(found["bytes"] for found in row["parts"].values()) == pytest.approx(row["live_bytes"])
    events = json.loads(next(tmp_path.glob("*/parts.json")).read_text())["traceEvents"]
    assert {event["name"] for event in events if event["ph"] == "X"} == set(PARTS) - {"host"}
    assert b"compressor" in next(tmp_path.rglob("*.xplane.pb")).read_bytes()


@pytest.mark.full
def test_a_sweep_over_depths_and_forms(tmp_path):
    flags = "--model tiny-glm --batch 1 --depth 0,200 --prefill 0 --attention auto,dense --json"
    rows = json.loads(run("bench", *flags.split(), "--plot", tmp_path / "sweep.svg"))
    assert [(row["depth"], row["attention"]) for row in rows] == [
        (0, "auto"),
        (0, "dense"),
        (200, "auto"),
        (200, "dense"),
    ]
    assert "dense" in (tmp_path / "sweep.svg").read_text()


def test_drafts_add_only_bytes():
    [plain], [drafting] = (dsjax.plan("v3", "h200:8", mesh="tp=8", speculate=drafts) for drafts in (0, 2))
    assert drafting.decode_estimate == plain.decode_estimate
    assert drafting.weight_bytes > plain.weight_bytes
