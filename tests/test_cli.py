"""The command, from the checkout and as users install it."""

import inspect
import json
import os
import shutil
import subprocess
import sys

import pytest
from typer.testing import CliRunner

import dsjax
from dsjax.cli import flags, main
from dsjax.serve.options import OPTION_NAMES
from tests.conftest import ROOT
from tests.helpers import run_command
from tests.test_batch import FLAGS


def test_every_option_has_a_flag():
    assert set(flags.MODEL) == set(inspect.signature(dsjax.load).parameters)
    assert set(flags.SAMPLING) == set(OPTION_NAMES)


def test_help_does_not_import_jax():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "dsjax", "--help"], capture_output=True, text=True
    )
    assert (result.returncode, "generate" in result.stdout, "jaxlib" in result.stderr) == (0, True, False)


def test_flags_reach_the_model(llm):
    arguments = [
        "generate",
        "[bold] 001",
        *FLAGS,
        "--seed",
        "3",
        "--max-tokens",
        "9",
        "--stop",
        "zz",
        "--logit-bias",
        '{"1": -100}',
    ]
    [expected] = llm("demo").generate("[bold] 001", seed=3, max_tokens=9, logit_bias={1: -100})
    assert CliRunner().invoke(main.app, arguments).stdout == expected.text + "\n"
    assert json.loads(CliRunner().invoke(main.app, [*arguments, "--json"]).stdout)["token_ids"] == expected.token_ids


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--model", "./absent"], "is not a folder"), (["--mesh", "tp=3"], "mesh tp=3"), (["--top-p", "7"], "top_p")],
)
def test_a_mistake_is_one_line(arguments, message):
    result = run_command("generate", "Once", *arguments)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert message in result.stderr


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout(tmp_path, source):
    """The dependencies are this environment's. The package is a fresh install, in a folder of its own."""

    def run(*command, **options):
        return subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True, **options).stdout

    uv, copy, target = [sys.executable, "-m", "uv"], tmp_path / "copy", tmp_path / "site"
    shutil.copytree(
        ROOT, copy, symlinks=True, ignore=shutil.ignore_patterns(".venv*", ".git", ".*_cache", "__pycache__")
    )
    if source == "wheel":
        run(*uv, "build", "--wheel", "--python", sys.executable, cwd=copy)
        [requirement] = (copy / "dist").glob("*.whl")
    else:
        for command in ("init", "add .", "-c user.name=test -c user.email=test@localhost commit -m test"):
            run("git", *command.split(), cwd=copy)
        requirement = f"git+{copy.as_uri()}"
    run(*uv, "pip", "install", "--python", sys.executable, "--no-deps", "--target", target, requirement)
    shutil.rmtree(copy)

    environment = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    environment |= {"PYTHONPATH": str(target), "XDG_CACHE_HOME": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1"}
    options = {"cwd": tmp_path, "env": environment}
    where = "from dsjax.sharding import spec; print(spec.__file__, spec.parse_mesh('balanced-8'))"
    assert run(sys.executable, "-c", where, **options).split() == [str(target / "dsjax/sharding/spec.py"), "tp=2,ep=4"]
    # One of the two compiles the kernels afresh, which is what takes the time.
    kernels = "auto" if source == "wheel" else "xla"
    text = run(
        target / "bin/dsjax", "generate", "Once upon a time", "--temperature", "0", "--kernels", kernels, **options
    )
    assert " named " in text
    assert text.endswith(".\n")
    assert list((tmp_path / "cache/dsjax/xla").glob("jit_*"))
