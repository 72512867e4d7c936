"""Streamed experts, locked weights, and swapping weights."""

import functools
import os
import resource
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.interpreters import mlir

import dsjax
from dsjax.analysis.hardware import Hardware
from dsjax.analysis.random_weights import random_model
from dsjax.analysis.shapes import model_settings, trace_step
from dsjax.cache.size import CacheSize
from dsjax.checkpoint.save import save_model
from dsjax.checkpoint.tensors import aligned
from dsjax.checkpoint.weights import Weights
from dsjax.config import parse_config
from dsjax.errors import parse_bytes
from dsjax.model.build import abstract_model
from dsjax.model.layers import Setup
from dsjax.ops.expert_cache import ExpertCache
from dsjax.ops.formats import Weight
from dsjax.serve.fit import weight_bytes
from dsjax.sharding.spec import MeshSpec
from tests import tiny
from tests.conftest import SMALL
from tests.helpers import GREEDY, close

EXPERT = {"v4": 3 * (128 * 64 + 128 * 4), "glm": 3 * (128 * 128 + 4), "v3": 3 * 128 * 128 * 2}  # bytes
PROMPT = tiny.TOKENS[:128]


@pytest.mark.parametrize(("family", "experts"), [("v4", 1), ("glm", 3), ("v3", 100)])
def test_streamed_equals_resident(llm, family, experts):
    """Pitfall 23: a chunk needs all eight experts and a decode step two, from a cache of as little as one."""
    streamed, resident = llm(family, expert_cache=experts * EXPERT[family]), llm(family)
    np.testing.assert_array_equal(streamed.logits(PROMPT), resident.logits(PROMPT))
    assert streamed.generate([PROMPT], max_tokens=9, **GREEDY) == resident.generate([PROMPT], max_tokens=9, **GREEDY)
    assert streamed._weights.cache.nbytes == min(experts, 8) * EXPERT[family]
    assert weight_bytes(streamed.model) < weight_bytes(resident.model) - 7 * EXPERT[family]
    stats = streamed.expert_stats
    assert stats.bytes_read == stats.misses * EXPERT[family] // 3
    assert (stats.misses == 24, resident.expert_stats) == (experts == 100, None)


def test_a_step_reads_only_what_it_chose(checkpoint, llm, tmp_path):
    """From Orbax, and through the pure functions."""
    dsjax.convert(checkpoint("v4"), tmp_path)
    streamed = dsjax.load(tmp_path, expert_cache="1MiB", **SMALL)
    assert streamed.expert_stats.bytes_read == 0
    logits, _ = dsjax.decode(streamed.model, dsjax.make_cache(streamed.model, 1, 8), np.int32(PROMPT[:1]))
    close(logits, llm("v4").logits(PROMPT)[:1])
    assert streamed.expert_stats.bytes_read == 3 * 2 * EXPERT["v4"]  # layers, choices


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=pytest.mark.full) for n in ("v4-mtp", "v4-dspark", "glm-dsa", "v3.2", "v3")]
)
def test_golden_models_with_a_cache_of_one_expert(shared, shared_checkpoint, name):
    folder, tokens = shared_checkpoint(f"golden/{name}.json"), np.load(shared / f"golden/{name}.npz")["tokens"]
    with pytest.raises(dsjax.CapacityError, match="must hold one expert") as refusal:
        dsjax.load(folder, expert_cache=1)
    one = int(str(refusal.value).split("which is ")[1].split()[0].replace(",", ""))
    for dtype in ("float32", "bfloat16"):
        streamed, resident = (dsjax.load(folder, **SMALL | {"dtype": dtype}, expert_cache=size) for size in (one, None))
        np.testing.assert_array_equal(streamed.logits(tokens), resident.logits(tokens))


@pytest.mark.parametrize("seed", range(10))
def test_no_slot_in_use_is_taken(seed):
    """Each slot holds its expert when its part is handed over, whatever was asked for before, failures included."""
    rng, like = np.random.default_rng(seed), (Weight(jax.ShapeDtypeStruct((1, 1), np.float32)),) * 3
    cache = ExpertCache(12 * (slots := int(rng.integers(1, 9))), [like] * 2, 6, aligned)

    def fetch(layer, expert, slot):
        slot.values[...] = -1
        if rng.random() < 0.05:
            raise dsjax.CheckpointError("unreadable")
        slot.values[...] = 10 * layer + expert

    cache.attach([[functools.partial(fetch, layer)] * 3 for layer in range(2)])
    for _ in range(100):
        layer, wanted, served = int(rng.integers(2)), rng.permutation(6)[: rng.integers(1, 7)].tolist(), []
        try:
            for part in cache._in_parts(layer, 0, list(wanted)):
                assert [cache.arrays[0][slot].item() for slot in part] == [10 * layer + e for e in part.values()]
                served += part.values()
        except dsjax.CheckpointError:
            continue
        assert sorted(served) == sorted(wanted)
    assert cache.nbytes == 12 * slots


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"expert_cache": "1GiB", "mesh": "tp=2"}, dsjax.MeshError, "one device"),
        ({"expert_cache": 1000}, dsjax.CapacityError, "must hold one expert"),
        ({"expert_cache": "lots"}, dsjax.InputError, "8GiB"),
        ({"expert_cache": -1}, dsjax.InputError, "expert_cache"),
    ],
)
def test_refusals(options, error, cause):
    with pytest.raises(error, match=cause):
        dsjax.load("demo", **options)


def test_sizes():
    sizes = [parse_bytes("size", size) for size in (5, "5", "8GiB", "1.5 gb", "2K", "3 MiB")]
    assert sizes == [5, 5, 8 << 30, 1_500_000_000, 2000, 3 << 20]


def test_a_checkpoint_that_disappears_is_named(checkpoint, tmp_path):
    shutil.copytree(checkpoint("v4"), tmp_path / "model")
    streamed = dsjax.load(tmp_path / "model", expert_cache=EXPERT["v4"], **SMALL)
    (tmp_path / "model/model.safetensors").unlink()
    with pytest.raises(dsjax.CheckpointError, match=r"^cannot read .*model\.safetensors"):
        streamed.logits(PROMPT[:64])


@pytest.mark.parametrize("to", ["safetensors", "orbax"])
def test_a_checkpoint_that_is_replaced_is_not_mixed_in(checkpoint, retrained, tmp_path, monkeypatch, to):
    monkeypatch.chdir(tmp_path)
    dsjax.convert(checkpoint("v4"), "model", to=to)
    streamed = dsjax.load("model", expert_cache=EXPERT["v4"], **SMALL | {"prefill_chunk": 1})
    monkeypatch.chdir("/")
    before = streamed.logits([5])
    dsjax.convert(retrained, tmp_path / "model", to=to, overwrite=True)
    with pytest.raises(dsjax.CheckpointError, match="has changed since"):
        streamed.logits([5])
    with pytest.raises(dsjax.CheckpointError, match="pass their checkpoint"):
        streamed.update_weights(dsjax.load(retrained, **SMALL).model)
    streamed.update_weights(tmp_path / "model")
    assert np.abs(streamed.logits([5]) - before).max() > 0.1


def test_weights_without_a_drafter_go_into_a_model_with_one(checkpoint, retrained):
    drafting, new = dsjax.load(checkpoint("v4+mtp"), speculate=1, **SMALL), dsjax.load(retrained, **SMALL)
    drafting.update_weights(new.model)
    np.testing.assert_array_equal(drafting.model.norm.weight[...], new.model.norm.weight[...])


def test_locking():
    """In a process of its own, which gives up root's right to lock any amount."""
    script = """
import os, re, resource, dsjax
locked = lambda: int(re.search(r"VmLck:\\s*(\\d+)", open("/proc/self/status").read())[1])
llm = dsjax.load("demo", lock_weights=True, expert_cache="256KiB", max_context=128)
print(locked())
resource.setrlimit(resource.RLIMIT_MEMLOCK, (4096, 4096))
if os.geteuid() == 0:
    os.seteuid(65534)
dsjax.checkpoint.lock.lock_in_memory(llm._weights.cache.arrays)
"""
    if os.geteuid() and 0 <= resource.getrlimit(resource.RLIMIT_MEMLOCK)[0] < 8 << 20:
        pytest.skip("this user may not lock the demo")
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert int(result.stdout) > 1500  # kB
    assert "may lock 4,096 bytes; raise the limit with `ulimit -l`" in result.stderr


def streamed_flash(devices):
    settings = model_settings("v4-flash")
    model = abstract_model(parse_config(settings), Setup.of(MeshSpec(), devices))
    return Weights(model, settings, 64 << 20, lock=False).model


@pytest.mark.gpu_compiler
@pytest.mark.parametrize("tokens", [1, 2048])
def test_v4_flash_lowers_for_one_gpu(tokens, monkeypatch):
    """JAX asks for the attached GPU's client when it lowers a callback, so it is given the stand-in's."""
    devices = Hardware.parse("h100").devices
    monkeypatch.setattr(mlir.ModuleContext, "get_backend", lambda *_, **__: devices[0].client)
    model = streamed_flash(devices)
    assert weight_bytes(model) < 16e9
    text = trace_step(model, CacheSize(4, 1024, 131_072), tokens).lower().as_text()
    assert "xla_ffi_python_gpu_callback" in text


@pytest.fixture(scope="module")
def retrained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("retrained")
    save_model(random_model(parse_config(tiny.SETTINGS["v4"]), tiny.setup(), seed=1), tiny.SETTINGS["v4"], folder)
    return folder


@pytest.mark.parametrize("options", [{}, {"expert_cache": EXPERT["v4"]}], ids=["resident", "streamed"])
def test_update_weights(checkpoint, llm, retrained, options):
    """With a prefix of the old weights in the cache, and with the old weights' experts."""
    changing, new = dsjax.load(checkpoint("v4"), **SMALL, **options), dsjax.load(retrained, **SMALL)

    def answer(model):
        return model.generate([tiny.TOKENS[:192]], max_tokens=4, logprobs=1, **GREEDY)

    old, compilations = answer(changing), changing.stats.compilations
    changing.update_weights(retrained)
    assert answer(changing) == answer(new) != old
    changing.update_weights(checkpoint("v4") if options else llm("v4").model)
    assert answer(changing) == old
    assert (changing.stats.compilations, changing.stats.reused_tokens) == (compilations, 0)


def test_weights_that_do_not_fit_change_nothing(checkpoint, llm, tmp_path, monkeypatch):
    model = dsjax.load(checkpoint("v4"), **SMALL)
    dsjax.convert(checkpoint("v4"), tmp_path, dtype="bfloat16")
    with pytest.raises(dsjax.CheckpointError, match="another model: model_type"):
        model.update_weights(checkpoint("glm"))
    with pytest.raises(dsjax.CheckpointError, match=r"in the loaded model and .* in the new weights"):
        model.update_weights(tmp_path)
    np.testing.assert_array_equal(model.logits(PROMPT), llm("v4").logits(PROMPT))

    with monkeypatch.context() as patch:
        patch.setattr("dsjax.checkpoint.load.read_shard", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            model.update_weights(checkpoint("v4"))
    with pytest.raises(dsjax.CheckpointError, match="failed part of the way"):
        model.logits(PROMPT)
    model.update_weights(checkpoint("v4"))
    np.testing.assert_array_equal(model.logits(PROMPT), llm("v4").logits(PROMPT))
