"""`dsjax check` and `dsjax bench`, and the check of kernels at load."""

import dataclasses
import functools
import json
import math
import re

import jax
import numpy as np
import pytest
from typer.testing import CliRunner

import dsjax
from benchmarks.slices import write_slice
from dsjax.analysis import check
from dsjax.analysis.costs import Work, step_costs, total
from dsjax.analysis.hardware import Hardware
from dsjax.analysis.hlo import Program
from dsjax.analysis.op_bench import CallTimer, compute_call_cost, record_work_calls
from dsjax.analysis.random_weights import fill_randomly
from dsjax.analysis.shapes import build_op_model, model_settings, shaped_model
from dsjax.analysis.tune import TUNED_WORKS
from dsjax.cli.main import app
from dsjax.model.checks import check_ops, record_op_calls, select_checked_calls
from dsjax.ops.dispatch import IMPLEMENTATIONS, XLA, import_implementation, select_backend
from tests import tiny
from tests.helpers import run_command


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


@pytest.mark.full
def test_the_whole_check():
    result = run_command("check")
    assert result.returncode == 0, result.stdout + result.stderr
    assert len(re.findall("^ok ", result.stdout, re.MULTILINE)) > 30


def test_a_tiny_model_is_checked_on_all_devices():
    [outcome] = check.check_family("tiny-v3")
    assert outcome.name.endswith("tp=8")
    assert 0 < outcome.error <= outcome.limit


@pytest.fixture
def broken_backend(gpu, monkeypatch):
    """A GPU backend whose kernels are the references, with too few Sinkhorn iterations to converge."""
    modules = {op: import_implementation(op, "gpu") for op in IMPLEMENTATIONS}  # some import functions from others
    for op, module in modules.items():
        changes = {"iterations": 2} if op == "mix_streams" else {}
        reference = getattr(import_implementation(op, "reference"), op)
        kernel = functools.partial(
            lambda function, changes, *x, gpu, **o: function(*x, **o | changes), reference, changes
        )
        monkeypatch.setattr(module, op, kernel)
    # It differs from `gpu`, so that the two share no traces.
    return dataclasses.replace(gpu, gpu=dataclasses.replace(gpu.gpu, multiprocessor_count=1))


@pytest.mark.gpu_compiler
def test_a_wrong_kernel_is_refused_at_load(broken_backend, monkeypatch):
    monkeypatch.setattr(dsjax.model.layers, "select_backend", lambda device: broken_backend)
    with pytest.raises(dsjax.ComputationError, match=r'hyper_connection.*kernels="xla"'):
        dsjax.load("demo", layers=1)
    assert dsjax.load("demo", kernels="xla").model.setup.backend == XLA


@pytest.mark.gpu_compiler
def test_only_a_wrong_kernel_fails_its_check(broken_backend):
    model = shaped_model(model_settings("tiny-v4"), tiny.setup(dtype="bfloat16", backend=broken_backend), layers=2)
    results = {(outcome.name.partition(",")[0], outcome.passed) for outcome in check_ops(model, [3])}
    assert results == {(name, name != "hyper_connection") for name, _ in IMPLEMENTATIONS.values() if name != "mla"}


@pytest.mark.gpu_compiler
def test_the_checks_at_load_and_the_tuner_use_every_table_entry(gpu):
    checked, tuned = set(), set()
    for preset, cache_dtype in (("v4-flash", "bfloat16"), ("glm-5.2", "fp8")):
        model = build_op_model(preset, layers=4, cache_dtype=cache_dtype).replace_setup(backend=gpu)
        checked.update(*(entries for entries, _ in select_checked_calls(model)))
        tuned.update(*(call.find_table_entries(gpu.gpu) or () for call in record_work_calls(model, TUNED_WORKS)))
    assert checked == tuned == set(dict(gpu.gpu.table))


def test_bench_times_each_op_beside_xla_and_its_roofline():
    flags = [
        "--model",
        "tiny-glm",
        "--layers",
        "1",
        "--mesh",
        "tp=2",
        "--batch",
        "1",
        "--depth",
        "300",
        "--prefill",
        "0",
    ]
    records = {record["op"]: record for record in json.loads(invoke("bench", "--ops", "--json", *flags))}
    assert {name.partition(",")[0] for name in records} == {"norm", "linear", "indexer", "mla", "sampling"}
    assert "linear, FP8 256x1024" in records  # half of the output projection
    assert all(min(r["seconds"], r["xla_seconds"], r["roofline_seconds"]) > 0 for r in records.values())


@pytest.mark.gpu_compiler
@pytest.mark.parametrize("op", ["norm, 2048", "experts"])
def test_a_timed_program_launches_every_repeat_and_copies_no_operand(op):
    [device] = Hardware.parse("h100").devices
    calls = record_op_calls(build_op_model("glm-5.2", layers=4), 1, 1, 128 << 10)
    timer = CallTimer(next(call for call in calls if call.describe().startswith(op)))
    compiled = timer.compile_program(select_backend(device), jax.sharding.SingleDeviceSharding(device))
    launch_count = sum("dsjax_triton_call" in step.scope for step in Program(compiled).launches())
    assert launch_count == timer.repeat_count * (2 if op == "experts" else 1) > 1
    memory = compiled.memory_analysis()
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes < 1 << 20


def test_an_ops_cost_counts_only_the_experts_and_entries_that_it_reads():
    calls = record_op_calls(build_op_model("v4-flash", layers=3), 1, 1, 100_000)
    costs = {call.describe(): compute_call_cost(call) for call in calls}
    weight_count = 6 * 3 * 2048 * 4096
    assert costs["experts, FP4 256x2048x4096"] == pytest.approx((weight_count * 17 / 32, 2 * weight_count), rel=1e-3)
    assert costs["indexer, all entries"] == pytest.approx((25_000 * 256, 25_000 * 2 * 64 * 128), rel=1e-2)
    assert costs["attention, top 512 + window 128"] == pytest.approx(((640 + 128) * 1024, 640 * 64 * 2048), rel=1e-2)


def test_perplexity(llm, tmp_path):
    text = "Once upon a time there was a fox.\nIt lived in a wood.\n" * 30
    (tmp_path / "saved.txt").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    flags = [
        "--dtype",
        "float32",
        "--prefill-chunk",
        "64",
        "--max-requests",
        "4",
        "--max-context",
        "512",
        "--cache-tokens",
        "1024",
    ]
    printed = invoke("check", "--model", "demo", "--text", tmp_path / "saved.txt", *flags)
    tokens = llm("demo").tokenizer.encode(text)
    scores = np.concatenate(llm("demo").score([tokens[at : at + 512] for at in range(0, len(tokens) - 1, 511)]))
    found = re.findall(r"kernels=(\w+): perplexity ([\d.]+) over ([\d,]+)", printed)
    assert [(kernels, count) for kernels, _, count in found] == [(k, f"{len(tokens) - 1:,}") for k in ("auto", "xla")]
    assert [float(value) for _, value, _ in found] == pytest.approx([math.exp(-scores.mean())] * 2, rel=1e-3)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["check", "--model", "demo"], "needs --text"),
        (["check", "--text", "missing.txt"], "cannot read missing.txt"),
        (["bench", "--batch", "0", "--prefill", "0"], "nothing to time"),
        (["bench", "--depth", "1,x"], "--depth must be"),
        (["bench", "--depth", "8K"], "takes 4,096 tokens"),
        (["bench", "--tune"], "needs an NVIDIA GPU"),
        (["bench", "--ops", "--profile"], "take no --profile"),
        (["bench", "--model", "v5"], "the presets are"),
        (["bench", "--model", "v4-pro"], "too large"),
    ],
)
def test_mistakes(arguments, cause):
    with pytest.raises(dsjax.DsjaxError, match=cause):
        invoke(*arguments)


def test_bench_reports_each_work():
    flags = ["--model", "tiny-glm", "--mesh", "ep=2", "--batch", "4", "--depth", "0,300", "--prefill", "0", "--json"]
    rows = json.loads(invoke("bench", *flags))
    assert [(row["kind"], row["requests"], row["depth"]) for row in rows] == [("decode", 8, 0), ("decode", 8, 300)]
    assert 0 < rows[0]["live_bytes"] < rows[1]["live_bytes"]
    for row in rows:
        assert row["tokens_per_second"] == pytest.approx(8 / row["seconds"])
        assert row["bandwidth_share"] == pytest.approx(row["live_bytes"] / row["seconds"] / row["bandwidth"])


@pytest.mark.parametrize(("preset", "gigabytes", "gigaflops"), [("v4-slice", 1.08, 2.4), ("glm-slice", 2.13, 4.1)])
def test_a_tokens_cost(preset, gigabytes, gigaflops):
    """Against figures that were worked out from the checkpoints' tensors, which count the indexer's matrices."""
    model = shaped_model(model_settings(preset), tiny.setup(dtype="bfloat16"))
    cost = total(step_costs(model, Work(1, 1, depth=0)).values())
    assert (cost.bytes / 1e9, cost.flops / 1e9) == pytest.approx((gigabytes, gigaflops), rel=0.05)


def test_random_weights_keep_the_scale_and_agree_between_replicas():
    model = fill_randomly(shaped_model(model_settings("tiny-v4"), tiny.setup("tp=2", "bfloat16")))
    for matrix in (model.layers[0].attn.wq_a, model.layers[0].ffn.experts.w2, model.head):
        assert (
            0.5
            < np.std(jax.tree.map(lambda x: jax.numpy.asarray(np.asarray(x)), matrix.packed).widen("f4"))
            * math.sqrt(matrix.shape[-1])
            < 1.5
        )
    repeated, split = (
        [np.asarray(shard.data) for shard in matrix.weight[...].addressable_shards]
        for matrix in (model.layers[0].attn.wq_a, model.head)
    )
    assert (np.array_equal(*repeated), np.array_equal(*split)) == (True, False)


@pytest.mark.full
@pytest.mark.parametrize("preset", ["tiny-v4", "tiny-glm"])
def test_the_benchmarks_random_checkpoints_load(tmp_path, preset):
    write_slice(model_settings(preset), tmp_path)
    assert 0.3 < dsjax.load(tmp_path, prefill_chunk=4, max_requests=1).logits([5, 6, 7]).std() < 3
