"""The manual's examples run."""

import json
import re

import pytest

from dsjax.serve.batch.reader import read_rows
from dsjax.serve.batch.rows import task_of
from dsjax.sharding.spec import parse_mesh
from tests.conftest import ROOT


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.parametrize(
    "page", ["README.md", *(pytest.param(f"docs/{page}.md", marks=pytest.mark.full) for page in ("usage", "chat"))]
)
def test_python_examples(page, capsys):
    on_the_demo = [block for block in blocks(page, "python") if "deepseek-ai/" not in block]
    exec("\n".join(["import dsjax", *on_the_demo]), {})
    assert " named " in capsys.readouterr().out


def test_file_examples(llm, tmp_path):
    (tmp_path / "mesh.toml").write_text(blocks("docs/sharding.md", "toml")[0])
    assert parse_mesh(tmp_path / "mesh.toml").rules.expert_mlp == ("tp",)
    inputs, outputs = blocks("docs/batch.md", "json")
    (tmp_path / "in.jsonl").write_text(inputs)
    tasks = [task_of(row, llm("demo").engine.intake, {}, "demo") for row in read_rows(tmp_path / "in.jsonl")]
    assert [len(task.requests) for task in tasks] == [1] * len(inputs.splitlines())
    assert all(json.loads(line)["dsjax"] for line in outputs.splitlines())
