"""Chooses each op's implementation."""

import dataclasses
import functools
import importlib
from collections.abc import Callable
from typing import Any, Literal

import jax
from jax import lax

from dsjax.errors import needs_extra
from dsjax.ops.gpu.config import GENERATIONS, GpuConfig, get_tuned_table_path

# Each op's package, and the modules that it has besides `reference`. Every module defines a function with the op's
# name, and `cpu` and `gpu` also define `is_supported`, with the same parameters.
IMPLEMENTATIONS = {
    "project": ("linear", ("xla", "cpu", "gpu")),
    "apply_routed_experts": ("experts", ("xla", "cpu", "gpu")),
    "compute_sparse_attention": ("attention", ("xla", "cpu", "gpu")),
    "compute_latent_attention": ("mla", ("xla", "cpu", "gpu")),
    "select_top_k_indices": ("indexer", ("xla", "cpu", "gpu")),
    "compress_entries": ("compressor", ("xla", "gpu")),
    "mix_streams": ("hyper_connection", ("cpu", "gpu")),
    "transform_vectors": ("norm", ("gpu",)),
    "write_entries": ("cache_write", ("gpu",)),
    "route_tokens": ("router", ("gpu",)),
    "find_threshold": ("sampling", ("gpu",)),
}


@dataclasses.dataclass(frozen=True)
class Backend:
    """The module of each op to prefer."""

    name: Literal["reference", "xla", "cpu", "gpu"]
    platform: str | None = None  # that the kernels run on. A program compiled for another one uses XLA's
    gpu: GpuConfig | None = None
    observer: Callable[[str, Any, dict[str, Any]], None] | None = None  # gets each traced op, operands and options


REFERENCE = Backend("reference")
XLA = Backend("xla")
CPU = Backend("cpu", "cpu")


def select_backend(device: Any) -> Backend:
    """Returns the fastest backend for `device`."""
    if device.platform == "cpu":
        return CPU
    # Other vendors' GPUs report an architecture's name, and a TPU reports nothing.
    capabilities = {f"{capability / 10:.1f}": capability for capability in GENERATIONS}
    if (capability := capabilities.get(getattr(device, "compute_capability", ""))) is None:
        return XLA
    with needs_extra("cuda", 'kernels="auto" on a GPU'):
        importlib.import_module("triton")
    gpu, path = GpuConfig.create(capability, device.core_count), get_tuned_table_path(device.device_kind)
    return Backend("gpu", "cuda", gpu.load_overrides(path) if path.exists() else gpu)


def compile_program(traced: jax.stages.Traced, backend: Backend, **compiler_options: Any) -> jax.stages.Compiled:
    """`traced.lower().compile()`, with the GPU kernels compiled in parallel."""
    if backend.platform == "cuda":
        from dsjax.ops.gpu.launch import compile_kernels

        compile_kernels(traced.jaxpr)
        # When weights and cache fill the GPU, XLA repeats kernels and collectives to save a few MB of temporaries.
        compiler_options["xla_disable_hlo_passes"] = "rematerialization"
    return traced.lower().compile(compiler_options)


def import_implementation(op: str, module: str) -> Any:
    """Imports on first use, since `gpu` modules need Triton."""
    return importlib.import_module(f"{__package__}.{IMPLEMENTATIONS[op][0]}.{module}")


def dispatch_op(op: str, backend: Backend, *operands: Any, **options: Any) -> Any:
    """Runs the implementation of `op` that `backend` prefers, and differentiates the reference implementation.

    Where a kernel is missing or does not support the operands, the XLA implementation runs, or else the reference.
    """
    modules = IMPLEMENTATIONS[op][1]
    if backend.observer:
        backend.observer(op, operands, options)

    def bind_options(name: str, **extra_options: Any) -> Callable[..., Any]:
        return functools.partial(getattr(import_implementation(op, name), op), **options, **extra_options)

    implementation = reference = bind_options("reference")
    if backend.name != "reference" and "xla" in modules:
        implementation = bind_options("xla")
    has_kernel = backend.platform is not None and backend.name in modules
    if has_kernel and import_implementation(op, backend.name).is_supported(*operands, **options):
        kernel = bind_options(backend.name, gpu=backend.gpu) if backend.gpu else bind_options(backend.name)
        implementation = functools.partial(
            lax.platform_dependent, default=implementation, **{str(backend.platform): kernel}
        )
    if implementation is reference:
        return reference(*operands)

    @jax.custom_jvp
    def run(*operands: Any) -> Any:
        return implementation(*operands)

    run.defjvp(lambda primals, tangents: jax.jvp(reference, primals, tangents))
    return run(*operands)
