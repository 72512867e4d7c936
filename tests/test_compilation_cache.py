"""Damaged entries in the disk caches of XLA and Numba."""

import functools
import os
import subprocess
import sys

import numba
import pytest

from dsjax.ops.cpu.runtime import cached

XLA_PROGRAM = """
import pathlib, sys, jax, dsjax
dsjax.load("demo", layers=1, max_context=128, kernels="xla")
events = []
jax.monitoring.register_event_listener(events.append)

def increment(x):
    return x + 1

def count_cache_hits():
    events.clear()
    jax.clear_caches()
    assert int(jax.jit(increment)(1)) == 2
    return events.count("/jax/compilation_cache/cache_hits")

count_cache_hits()
[entry] = pathlib.Path(sys.argv[1]).glob("jit_increment*")
for size in (0, entry.stat().st_size // 2):
    entry.write_bytes(entry.read_bytes()[:size])
    print(count_cache_hits(), count_cache_hits())
"""


def test_a_truncated_xla_entry_is_replaced(tmp_path):
    settings = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    command = [sys.executable, "-c", XLA_PROGRAM, tmp_path]
    result = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, timeout=300)
    assert result.stdout.splitlines() == ["0 1", "0 1"], result.stderr


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("size", [0, 40])
def test_a_truncated_numba_entry_is_replaced(tmp_path, monkeypatch, suffix, size):
    def increment(x):
        return x + 1

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    compile_function = functools.partial(cached, functools.partial(numba.cfunc, "int64(int64)"), increment)
    compile_function()
    [entry] = tmp_path.rglob(f"*.{suffix}")
    os.truncate(entry, size)
    recompiled = compile_function()
    assert (recompiled.ctypes(1), recompiled.cache_hits, compile_function().cache_hits) == (2, 0, 1)
