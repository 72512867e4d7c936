import functools
import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import dsjax
from dsjax.ops.dispatch import select_backend
from tests import tiny

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"


def pytest_addoption(parser):
    parser.addoption(
        "--gpu", action="store_true", help="run the GPU kernels on the attached GPU, not in the interpreter"
    )


def pytest_configure(config):
    # Through the environment, so that the commands that tests start get them too.
    os.environ["JAX_PLATFORMS"] = "cuda,cpu" if config.getoption("gpu") else "cpu"
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(ROOT / ".xla_cache"))
    jax.config.update("jax_platforms", os.environ["JAX_PLATFORMS"])
    jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
    jax.config.update("jax_num_cpu_devices", 8)


# Tests that load with the same sizes share compiled programs.
SMALL = {"dtype": "float32", "prefill_chunk": 64, "max_requests": 4, "max_context": 512, "cache_tokens": 1024}


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The folder of a family's tiny checkpoint."""
    settings = tiny.SETTINGS | tiny.DRAFTING
    return functools.cache(lambda family: tiny.write_checkpoint(settings[family], tmp_path_factory.mktemp("tiny")))


@pytest.fixture(scope="session")
def llm(checkpoint):
    """A family's tiny model, or the demo, in float32. It is loaded once for each set of options."""

    @functools.cache
    def load(family, **options):
        return dsjax.load("demo" if family == "demo" else checkpoint(family), **SMALL | options)

    return load


@pytest.fixture(scope="session")
def gpu(pytestconfig):
    """The backend of the GPU kernels. In the interpreter it has few multiprocessors, which keeps the grids small."""
    if pytestconfig.getoption("gpu"):
        return select_backend(jax.devices()[0])
    from tests import triton_interpreter

    return triton_interpreter.make_backend()


@pytest.fixture(scope="session")
def shared():
    """Published configs, tensor tables and golden outputs, which are not part of the repository."""
    if not (SHARED / "golden").is_dir():
        pytest.skip("needs the shared folder beside the checkout")
    return SHARED


@pytest.fixture(scope="session")
def shared_checkpoint(shared, tmp_path_factory):
    @functools.cache
    def make(config):
        folder = tmp_path_factory.mktemp("shared")
        subprocess.run([sys.executable, shared / "tools/make_checkpoint.py", shared / config, folder], check=True)
        return folder

    return make
