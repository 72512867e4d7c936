"""What the real compiler makes of the engine's step, with no weights and on devices that need not be there."""

import collections
import math
import re
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import jax
from jax._src import config as jax_config
from jax.experimental.compilation_cache import compilation_cache

from dsjax.analysis.hlo import Program
from dsjax.analysis.shapes import trace_step
from dsjax.cache.pools import cache_shapes
from dsjax.cache.size import CacheSize
from dsjax.model.transformer import Model
from dsjax.ops.dispatch import compile_program


def _compile_step(model: Model, size: CacheSize, tokens: int) -> tuple[Any, collections.Counter[str]]:
    """Also counts by kind the thunks that the host dispatches on a GPU: the unindented lines of XLA's dump."""
    traced, backend = trace_step(model, size, tokens), model.setup.backend
    if model.setup.layout.devices[0].platform != "gpu":
        return compile_program(traced, backend), collections.Counter()
    # A program from the compilation cache is not dumped.
    with tempfile.TemporaryDirectory() as directory, jax_config.enable_compilation_cache(False):
        compilation_cache.reset_cache()
        compiled = compile_program(traced, backend, xla_dump_to=directory)
        [path] = Path(directory).glob("*.thunk_sequence_after_thunk_passes.txt")
        thunks = collections.Counter(re.findall(r"^\d+: k(\w+)", path.read_text(), re.MULTILINE))
    compilation_cache.reset_cache()
    return compiled, thunks


@dataclass(frozen=True)
class CompiledStep:
    """Bytes are on each device."""

    seconds: float  # to trace and compile
    argument_bytes: int  # weights, cache and inputs
    temp_bytes: int
    peak_bytes: int
    kernels: float  # for each layer, with the step's own, such as the head's, but without the sampler's and collectives
    graphs: int  # CUDA graphs
    host_syncs: int  # loops and conditionals that the host runs
    ungraphed_launches: int  # outside any graph
    collectives: float  # for each layer, in the layers
    gathered: list[str]  # instructions that all-gather more than activations
    copied_pools: list[str]  # instructions that write a whole pool other than in place

    @classmethod
    def of(cls, model: Model, size: CacheSize, tokens: int) -> tuple[Self, Any]:
        """The figures of a step of `tokens` on each rank, and the compiled program."""
        start = time.perf_counter()
        compiled, thunks = _compile_step(model, size, tokens)
        seconds, memory, program = time.perf_counter() - start, compiled.memory_analysis(), Program(compiled)
        layers, shapes = model.config.layers, cache_shapes(model.cache_needs(), size, model.setup.cache_dtype)
        pools = jax.tree.leaves(shapes.layers)
        # A pool's rows are also addressed end to end.
        whole = {
            (x.dtype.itemsize, shape) for x in pools for shape in (x.shape, (math.prod(x.shape[:-1]), x.shape[-1]))
        }
        # Activations are gathered too, but no array of theirs is as large as the step's states or its logits.
        config, ranks = model.config, model.setup.layout.spec.ranks
        activations = max(ranks * tokens * config.hidden, min(tokens, size.slots) * config.vocab)
        written = memory.output_size_in_bytes - memory.alias_size_in_bytes
        figures = cls(
            seconds=seconds,
            argument_bytes=memory.argument_size_in_bytes,
            temp_bytes=memory.temp_size_in_bytes,
            peak_bytes=memory.argument_size_in_bytes + memory.temp_size_in_bytes + written,
            kernels=sum("sampling" not in s.scope and not program.is_collective(s) for s in program.launches())
            / layers,
            graphs=thunks.pop("CommandBuffer", 0),
            host_syncs=thunks.pop("While", 0) + thunks.pop("Conditional", 0),
            ungraphed_launches=thunks.total(),
            collectives=sum("_run_block" in step.scope for step in program.collectives()) / layers,
            gathered=[s.name for s in program.collectives() if "gather" in s.operation and s.size > activations],
            copied_pools=[s.name for s in program.writes() if whole & set(s.arrays) and not program.updates(s)],
        )
        return figures, compiled
