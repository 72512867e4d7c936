import re
import socket
import subprocess
import sys
import tracemalloc
from contextlib import contextmanager

import jax
import jax.numpy as jnp
import numpy as np

from dsjax.cache.batch import Batch
from dsjax.serve.steps import rank_cache

COMMAND = [sys.executable, "-m", "dsjax"]
GREEDY = {"temperature": 0, "ignore_eos": True}


def close(actual, expected, tolerance=1e-4):
    assert np.isfinite(np.asarray(actual)).all()
    np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=0)


def run_command(*arguments, **options):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=600, **options)


def kernels_in(compiled):
    """The kernels that a compiled program calls."""
    return set(re.findall(r"dsjax_(?!cpu)([a-z]+)_kernel", compiled.as_text()))


def get_gpu_kernel_names(compiled):
    """The Triton kernels that a compiled program launches, without their `_kernel` suffix."""
    return set(re.findall(r"(\w+)_kernel/(?:dsjax_triton_call|buffer_callback)", compiled.as_text()))


def assert_idle(llm):
    """Every page and slot has come back."""
    engine = llm.engine
    assert not engine.scheduler.waiting
    for rank in engine.scheduler.ranks:
        assert (rank.running, rank.pool.free, len(rank.free_slots)) == ([], engine.size.pages, engine.size.slots)


@jax.jit
def greedy_drafts(model, tokens, position):
    """The drafts and their logits at `position`, given the next token; and for MTP, each token's first logits."""

    def run(model, tokens, position):
        positions = jnp.arange(len(tokens), dtype=jnp.int32)
        batch = Batch(tokens, positions, jnp.where(positions <= position, 0, -1))
        outputs, cache = model.run(rank_cache(model, 1, len(tokens) + 8), batch)
        following = batch._replace(tokens=jnp.roll(tokens, -1))
        seen, cache = model.drafter.observe(model, cache, following, outputs)
        last, own = jax.tree.map(lambda x: x[position], (following, seen))
        drafts, _ = model.drafter.propose(
            model, cache, last, own, position + 8, lambda logits, _: logits.argmax(axis=1)
        )
        return *(x[:, 0] for x in drafts), seen and model.logits(seen.hidden)

    return model.on_ranks(run, tokens, jnp.array([position]))


def count_allocated_bytes(function, arguments):
    """Sums the peak allocation of `function` over `arguments`: a measure of work that no clock affects."""
    byte_count = 0
    tracemalloc.start()
    try:
        for argument in arguments:
            tracemalloc.clear_traces()
            function(argument)
            byte_count += tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    return byte_count


def json_schema(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def tool(name, required=(), **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "description": "Does <it> & more", "parameters": parameters}}


def find_free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


@contextmanager
def serving(*flags, **options):
    """A real server on a free loopback port: its process, and its address."""
    command = [*COMMAND, "serve", "--port", "0", *map(str, flags)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            line = next(line for line in process.stderr if "Serving" in line)
            yield process, re.search(r"http://\S+(?=/v1)", line)[0]
        finally:
            process.kill()
