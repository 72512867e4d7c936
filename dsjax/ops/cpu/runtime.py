"""Runs Numba kernels as XLA custom calls, on XLA's own threads.

A Python callback would keep programs out of JAX's disk cache, and Numba's thread pool would compete
with XLA's for the cores. So a kernel is a handler in XLA's stable C interface (`xla/ffi/api/c_api.h`),
and never enters the interpreter. Every thread runs the whole kernel, taking tasks from one queue.
"""

import functools
import hashlib
import importlib
import itertools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from llvmlite import ir
from numba import cfunc, from_dtype, types
from numba.core import cgutils
from numba.core.caching import FunctionCache
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import intrinsic, overload

from dsjax.ops.cpu.llvm import FEATURES, instruction

# Where the C structs keep their fields, in 64-bit words.
_FRAME_EXTENSION, _FRAME_API, _FRAME_CONTEXT, _FRAME_ARGS, _FRAME_RESULTS, _FRAME_ATTRIBUTES = 1, 2, 3, 9, 14, 20
_EXTENSION_TYPE, _EXTENSION_METADATA, _METADATA_VERSION, _METADATA_TRAITS, _METADATA_STATE = 1, 3, 3, 4, 5
_BUFFER_DATA, _BUFFER_DIMS, _SCALAR_VALUE, _API_SCHEDULE, _API_THREADS = 3, 5, 1, 17, 18
_API_VERSION = 3 << 32  # 0.3

# A job is what the threads of one call share. The last thread to let go of it frees it.
_JOB_QUEUE, _JOB_FRAME, _JOB_KERNEL, _JOB_RUNNING, _JOB_HOLDERS, _JOB_CLOSED, _JOB_WORDS = range(7)

_I64 = ir.IntType(64)
_malloc = types.ExternalFunction("malloc", types.int64(types.int64))
_free = types.ExternalFunction("free", types.void(types.int64))
_yield = types.ExternalFunction("sched_yield", types.int32())


def _field(b: Any, address: Any, index: Any) -> Any:
    return b.gep(b.inttoptr(address, _I64.as_pointer()), [index])


@instruction
def _get(address: Any, index: Any) -> Any:
    return types.int64, lambda b, *at: b.load_atomic(_field(b, *at), "seq_cst", 8)


@instruction
def _set(address: Any, index: Any, value: Any) -> Any:
    return types.void, lambda b, base, i, word: b.store_atomic(word, _field(b, base, i), "seq_cst", 8)


@instruction
def _add(address: Any, index: Any, value: Any) -> Any:
    """Adds atomically, and returns the old value."""
    return types.int64, lambda b, base, i, word: b.atomic_rmw("add", _field(b, base, i), word, "seq_cst")


@instruction
def _invoke(function: Any, arguments: Any) -> Any:
    """Calls the C function at an address with a tuple of words."""

    def emit(b: Any, address: Any, words: Any) -> Any:
        signature = ir.FunctionType(_I64, [_I64] * len(arguments))
        return b.call(b.inttoptr(address, signature.as_pointer()), cgutils.unpack_tuple(b, words))

    return types.int64, emit


@instruction
def _struct(fields: Any) -> Any:
    """The address of a tuple of words, on the stack."""
    return types.int64, lambda b, words: b.ptrtoint(cgutils.alloca_once_value(b, words), _I64)


@instruction
def next_task(queue: Any) -> Any:
    """Takes the next task's number. Each of 0, 1, 2, ... goes to exactly one thread."""
    return types.int64, lambda b, job: b.atomic_rmw("add", _field(b, job, _I64(_JOB_QUEUE)), _I64(1), "monotonic")


@intrinsic(prefer_literal=True)
def _arrays(_: Any, buffers: Any, layout: Any) -> Any:
    """Views a list of XLA's buffers as nested tuples of arrays. `layout` is JSON, with "f4:2" for a float32 matrix."""

    def kind_of(node: Any) -> Any:
        if isinstance(node, list):
            return types.BaseTuple.from_types([kind_of(child) for child in node])
        dtype, rank = node.split(":")
        return types.Array(from_dtype(np.dtype(dtype)), int(rank), "C")

    def lower(context: Any, b: Any, signature: Any, values: Any) -> Any:
        numbers = itertools.count()

        def get(address: Any, index: int) -> Any:
            return b.load(_field(b, address, _I64(index)))

        def build(kind: Any) -> Any:
            if isinstance(kind, types.BaseTuple):
                return context.make_tuple(b, kind, [build(child) for child in kind])
            buffer, size = get(values[0], next(numbers)), _I64(kind.dtype.bitwidth // 8)
            shape = [get(get(buffer, _BUFFER_DIMS), axis) for axis in range(kind.ndim)]
            strides = [functools.reduce(b.mul, shape[axis + 1 :], size) for axis in range(kind.ndim)]
            array = context.make_array(kind)(context, b)
            data = b.inttoptr(get(buffer, _BUFFER_DATA), array.data.type)
            context.populate_array(array, data=data, shape=shape, strides=strides, itemsize=size, meminfo=None)
            return array._getvalue()

        return build(signature.return_type)

    return kind_of(json.loads(layout.literal_value))(buffers, layout), lower


def _dispatch(name: str, job: int, inputs: str, outputs: str) -> None:
    """Calls the kernel `name` on a job's buffers. Exists in compiled code only."""


@overload(_dispatch, prefer_literal=True)
def _compile_dispatch(name, job, inputs, outputs):  # type: ignore[no-untyped-def]  # Numba compares the signatures
    if not isinstance(name, types.StringLiteral):
        return None
    kernel = importlib.import_module(f"{__package__}.{name.literal_value}").kernel

    def call(name, job, inputs, outputs):  # type: ignore[no-untyped-def]
        frame = _get(job, _JOB_FRAME)
        kernel(job, *_arrays(_get(frame, _FRAME_ARGS), inputs), *_arrays(_get(frame, _FRAME_RESULTS), outputs))

    return call


def cached(compiler: Callable[..., Any], function: Callable[..., Any], *identity: str) -> Any:
    """Compiles a function with `compiler(cache=...)`, through Numba's disk cache.

    That cache notices changes to one file only, and processes that add to the same entry at once can swap
    their code. So each function's name, which its files take, says everything that its code depends on.
    """
    sources = (source.read_text() for source in sorted(Path(__file__).parent.glob("*.py")))
    function.__qualname__ = f"{function.__name__}_{_digest(*identity, *sources, *FEATURES)}"
    try:
        try:
            return compiler(cache=True)(function)
        except Exception:  # unpickling a damaged entry can raise any type; a compilation error is raised again below
            FunctionCache(function).flush()
            return compiler(cache=True)(function)
    except (OSError, RuntimeError):  # there is nowhere to write, as in a read-only container
        return compiler(cache=False)(function)


def _c_function(function: Callable[..., int], *identity: str) -> Any:
    signature = types.int64(*[types.int64] * function.__code__.co_argcount)
    return cached(functools.partial(cfunc, signature), function, *identity)


def _digest(*texts: str) -> str:
    return hashlib.sha256("\n".join(texts).encode()).hexdigest()[:12]


@functools.cache
def _launcher() -> tuple[Any, Any]:
    def assist(job: int) -> int:
        # A busy pool may start this after the call has returned, when the frame is gone.
        _add(job, _JOB_RUNNING, 1)
        if not _get(job, _JOB_CLOSED):
            _invoke(_get(job, _JOB_KERNEL), (job,))
        _add(job, _JOB_RUNNING, -1)
        if _add(job, _JOB_HOLDERS, -1) == 1:
            _free(job)
        return 0

    def launch(frame: int, kernel: int, assistant: int) -> int:
        extension = _get(frame, _FRAME_EXTENSION)
        if extension and _get(extension, _EXTENSION_TYPE) & 0xFFFFFFFF == 1:  # XLA only asks for our version
            metadata = _get(extension, _EXTENSION_METADATA)
            _set(metadata, _METADATA_VERSION, _API_VERSION)
            _set(metadata, _METADATA_TRAITS, 0)
            _set(metadata, _METADATA_STATE, 0)
            return 0

        api, context, threads = _get(frame, _FRAME_API), _get(frame, _FRAME_CONTEXT), _struct((0,))
        error = _invoke(_get(api, _API_THREADS), (_struct((32, 0, context, threads)),))
        if error:
            return error
        most_threads = _get(_get(_get(_get(frame, _FRAME_ATTRIBUTES), 0), _SCALAR_VALUE), 0)
        job = _malloc(8 * _JOB_WORDS)
        for field, value in enumerate((0, frame, kernel, 0, 1, 0)):
            _set(job, field, value)
        for _ in range(min(_get(threads, 0), most_threads) - 1):
            _add(job, _JOB_HOLDERS, 1)
            _invoke(_get(api, _API_SCHEDULE), (_struct((40, 0, context, assistant, job)),))
        _invoke(kernel, (job,))
        _set(job, _JOB_CLOSED, 1)
        while _get(job, _JOB_RUNNING):
            _yield()
        if _add(job, _JOB_HOLDERS, -1) == 1:
            _free(job)
        return 0

    return _c_function(launch), _c_function(assist)


@functools.cache
def _handler(name: str, inputs: str, outputs: str) -> tuple[str, Any]:
    """Compiles and registers a kernel. The cache also keeps its machine code alive."""

    def run(job: int) -> int:
        _dispatch(name, job, inputs, outputs)
        return 0

    compiled = _c_function(run, name, inputs, outputs)
    # Addresses differ in every process, so only this thunk is compiled each time.
    launch, kernel, assistant = _launcher()[0].address, compiled.address, _launcher()[1].address
    thunk = cfunc("int64(int64)")(lambda frame: _invoke(launch, (frame, kernel, assistant)))
    target = f"dsjax_{name}_{_digest(inputs, outputs)}"
    jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(thunk.ctypes), platform="cpu")
    return target, (compiled, thunk)


def register(name: str, inputs: Any, outputs: Any) -> str:
    """The custom-call target that runs `kernel` of the module `name` on nested tuples of arrays like these."""

    def layout(arrays: Any) -> str:
        return json.dumps(jax.tree.map(lambda array: f"{array.dtype.kind}{array.dtype.itemsize}:{array.ndim}", arrays))

    with global_compiler_lock:  # two threads must not register the same target
        return _handler(name, layout(inputs), layout(outputs))[0]
