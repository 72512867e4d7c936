"""Inference for DeepSeek-V4 and GLM-DSA in JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from dsjax.errors import (
    BatchError,
    CapacityError,
    CheckpointError,
    ComputationError,
    DsjaxError,
    HostError,
    InputError,
    MeshError,
    UnsupportedModelError,
)

if TYPE_CHECKING:
    from dsjax.analysis.plan import MeshPlan, plan
    from dsjax.api import LLM, load
    from dsjax.checkpoint.convert import convert
    from dsjax.serve.capture import capture, widen
    from dsjax.serve.pure import Generation, generate
    from dsjax.serve.requests import Completion, Reply
    from dsjax.serve.steps import decode, make_cache, prefill

# These are imported on first use, so that `dsjax --help` does not wait for JAX.
_MODULES = {
    "MeshPlan": "analysis.plan",
    "plan": "analysis.plan",
    "capture": "serve.capture",
    "widen": "serve.capture",
    "LLM": "api",
    "load": "api",
    "convert": "checkpoint.convert",
    "Completion": "serve.requests",
    "Reply": "serve.requests",
    "Generation": "serve.pure",
    "generate": "serve.pure",
    "make_cache": "serve.steps",
    "prefill": "serve.steps",
    "decode": "serve.steps",
}

__all__ = [
    "LLM",
    "BatchError",
    "CapacityError",
    "CheckpointError",
    "Completion",
    "ComputationError",
    "DsjaxError",
    "Generation",
    "HostError",
    "InputError",
    "MeshError",
    "MeshPlan",
    "Reply",
    "UnsupportedModelError",
    "capture",
    "convert",
    "decode",
    "generate",
    "load",
    "make_cache",
    "plan",
    "prefill",
    "widen",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'dsjax' has no attribute {name!r}")
    return getattr(importlib.import_module(f"dsjax.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
