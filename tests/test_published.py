"""The real configs and tensor tables, with no weights."""

import csv
import dataclasses
import json

import jax
import pytest

import dsjax
from dsjax.analysis.shapes import model_settings, trace_step
from dsjax.cache.size import CacheSize
from dsjax.checkpoint.names import layer_of
from dsjax.checkpoint.plan import plan_reads
from dsjax.checkpoint.tensors import Tensor
from dsjax.config import parse_config
from dsjax.model.build import abstract_model
from tests import tiny

DEEPSEEK = ["V3", "V3.2", "V4-Flash", "V4-Flash-0731", "V4-Flash-Base", "V4-Pro", "V4-Pro-0813"]
TABLES = [f"DeepSeek-{name}" for name in DEEPSEEK] + [
    f"GLM-{name}" for name in ("5", "5.1-FP8", "5.2", "5.2-FP8", "5.3")
]


def settings(shared, name):
    return json.loads((shared / f"published/configs/{name}.json").read_text())


def numbers(text):
    runs = [[int(end) for end in run.split("-")] for run in text.split(",")] if text != "-" else [[0]]
    return [number for run in runs for number in range(run[0], run[-1] + 1)]


def table(shared, name):
    lines = [line for line in (shared / f"published/tensors/{name}.tsv").read_text().splitlines() if line[0] != "#"]
    return [
        Tensor(row["pattern"].format(L=layer, E=expert), row["dtype"], tuple(map(int, row["shape"].split(","))))
        for row in csv.DictReader(lines, delimiter="\t")
        for layer in numbers(row["layers"])
        for expert in numbers(row["experts"])
    ]


def test_every_table_is_tested(shared):
    assert sorted(path.stem for path in (shared / "published/tensors").glob("*.tsv")) == sorted(TABLES)


@pytest.mark.parametrize("name", TABLES)
def test_every_tensor_is_accounted_for_and_the_step_traces(shared, name):
    config, tensors = parse_config(settings(shared, name)), table(shared, name)
    model = abstract_model(config, tiny.setup("tp=2,ep=4", "bfloat16"))
    read = {tensor for read in plan_reads(model, tensors) for tensor in read.tensors}
    assert read == {tensor for tensor in tensors if (layer_of(tensor.name, config) or 0) < config.layers}
    assert all(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(model))
    held = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(model))
    assert held == pytest.approx(sum(tensor.nbytes for tensor in read), rel=1e-3)  # weights stay packed
    _, samples, hidden = trace_step(model, CacheSize(4, 1024, 131_072), tokens=1).out_info
    assert (samples.tokens.shape, hidden.shape) == ((4,), (4, config.hidden))


@pytest.mark.parametrize("name", ["DeepSeek-V4.1-Flash", "GLM-5.3-Flash"])
def test_newer_architectures_are_refused(shared, name):
    with pytest.raises(dsjax.UnsupportedModelError, match="model_type"):
        parse_config(settings(shared, name))


@pytest.mark.parametrize(
    ("preset", "name"),
    {
        "v4-flash": "published/configs/DeepSeek-V4-Flash",
        "v4-pro": "published/configs/DeepSeek-V4-Pro",
        "v3": "published/configs/DeepSeek-V3",
        "v3.2": "published/configs/DeepSeek-V3.2",
        "glm-5.2": "published/configs/GLM-5.2-FP8",
        "v4-slice": "bench/v4-slice",
        "glm-slice": "bench/glm-slice",
    }.items(),
)
def test_presets_are_the_published_shapes(shared, preset, name):
    ours, theirs = (parse_config(model_settings(model)) for model in (preset, shared / f"{name}.json"))
    assert dataclasses.replace(ours, eos_ids=theirs.eos_ids, draft_layers=theirs.draft_layers) == theirs
