"""Runs the GPU kernels on a CPU, inside `jit`, in Triton's interpreter.

That interpreter has no bf16 arithmetic and no inline assembly, so this module adds what the kernels use of both. It
also checks that every access is inside an operand, and fills outputs with NaN or -1 first. It cannot detect races.
"""

import contextlib
import functools
import itertools
import re
from concurrent.futures import ThreadPoolExecutor

import jax
import ml_dtypes
import numpy as np
import pytest
import triton
import triton.language as tl
from jax.experimental.buffer_callback import buffer_callback
from jax.interpreters import mlir
from triton.runtime import interpreter

from dsjax.ops.dispatch import Backend
from dsjax.ops.gpu import launch
from dsjax.ops.gpu.config import GpuConfig

# One thread, because the interpreter has global state. It starts here because XLA's threads flush subnormals to zero,
# and a new thread would inherit that.
_executor = ThreadPoolExecutor(1)
_executor.submit(int).result()
_Builder, _Handle = interpreter.InterpreterBuilder, interpreter.TensorHandle


def make_backend():
    """The GPU implementations with Hopper's block sizes, lowered for a CPU."""
    return Backend("gpu", "cpu", GpuConfig.create(90, multiprocessor_count=4))


def _upcast_bf16(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return _Handle(handle.data.view(ml_dtypes.bfloat16).astype(np.float32), tl.float32)


def _cast(builder, source, target_type, original=_Builder.cast_impl):
    if target_type.scalar == tl.bfloat16:
        return _Handle(_upcast_bf16(source).data.astype(ml_dtypes.bfloat16).view(np.uint16), tl.bfloat16)
    return original(builder, _upcast_bf16(source), target_type)


def _dot(builder, a, b, *arguments, original=_Builder.create_dot):
    return original(builder, _upcast_bf16(a), _upcast_bf16(b), *arguments)


def _multiply(builder, a, b, original=_Builder.create_fmul):
    return _cast(builder, original(builder, _upcast_bf16(a), _upcast_bf16(b)), a.dtype)


def _permute_bytes(a, b, selector):
    source, result = a.astype(np.uint64) | np.uint64(b) << np.uint64(32), np.zeros_like(a)
    for index in range(4):
        nibble = int(selector) >> 4 * index & 15
        byte = (source >> np.uint64(8 * (nibble & 7)) & np.uint64(255)).astype(np.uint32)
        result |= ((byte >> 7) * 255 if nibble & 8 else byte) << 8 * index
    return result


def _fma_bf16x2(*operands):
    a, b, c = (np.array(x).view(ml_dtypes.bfloat16).astype(np.float64) for x in np.broadcast_arrays(*operands))
    return (a * b + c).astype(ml_dtypes.bfloat16).view(np.uint32)


_INSTRUCTIONS = {
    "mov.b32": lambda a: a,
    "cvt.u32.u16": lambda a: a,
    "and.b32": np.bitwise_and,
    "shl.b32": np.left_shift,
    "shr.u32": np.right_shift,
    "mul.lo.u32": np.multiply,
    "prmt.b32": _permute_bytes,
    "fma.rn.bf16x2": _fma_bf16x2,
}


def _run_inline_asm(asm, constraints, operands, dtypes, is_pure, pack):
    """`pack` adjacent elements of each operand fill one or more registers. Every result is bf16."""
    asm, pack, shape = getattr(asm, "value", asm), int(pack), operands[0].handle.data.shape
    result_count, pair_count, inputs = len(dtypes) if isinstance(dtypes, tuple) else 1, pack // 2, []
    for operand in operands:
        groups = np.ascontiguousarray(operand.handle.data).reshape(-1, pack)
        inputs += list(groups.view(f"u{min(4, pack * groups.itemsize)}").astype(np.uint32).T)
    registers = {f"${index}": x for index, x in enumerate(inputs, result_count * pair_count)}
    assert len(getattr(constraints, "value", constraints).split(",")) == result_count * pair_count + len(inputs)
    for opcode, names in re.findall(r"(?<![\w.])([a-z][\w.]+) ([^;]+);", re.sub(r"\.reg[^;]*;", "", asm)):
        target, *sources = names.split(", ")
        values = [registers[name] if name in registers else np.uint32(int(name, 0)) for name in sources]
        registers[target] = _INSTRUCTIONS[opcode](*values)

    def get_result(index):
        words = np.stack([registers[f"${index * pair_count + pair}"] for pair in range(pair_count)], axis=1)
        return tl.tensor(
            _Handle(words.view(np.uint16).reshape(shape), tl.bfloat16), tl.block_type(tl.bfloat16, list(shape))
        )

    return tuple(map(get_result, range(result_count))) if isinstance(dtypes, tuple) else get_result(0)


def _with_bounds_check(access, mask_index, arrays):
    starts, ends = np.uint64(sorted((array.ctypes.data, array.ctypes.data + array.nbytes) for array in arrays)).T

    def run(builder, pointers, *arguments):
        mask = arguments[mask_index]
        mask.data = mask.data.astype(bool)  # the interpreter broadcasts a scalar comparison as integers
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
        owners = np.searchsorted(starts, addresses, "right") - 1
        assert ((owners >= 0) & (addresses < ends[owners])).all(), "a kernel accessed memory outside its operands"
        return access(builder, pointers, *arguments)

    return run


@functools.cache
def _rewrite(function):
    return interpreter.InterpretedFunction(function).rewrite()


@contextlib.contextmanager
def _interpreting(kernel, arrays):
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack, np.errstate(all="ignore"):
        for function in (kernel.fn, tl.sum.fn):  # these see `triton.language` and its `core`
            stack.callback(interpreter._patch_lang(function).restore)
        stack.enter_context(triton.knobs.runtime.scope())
        triton.knobs.runtime.interpret = True
        inner_patch = stack.enter_context(pytest.MonkeyPatch.context())
        inner_patch.setattr(tl, "inline_asm_elementwise", _run_inline_asm)
        patch.setattr(triton.JITFunction, "__call__", lambda self, *a, **k: _rewrite(self.fn)(*a, **k))
        patch.setattr(_Builder, "cast_impl", _cast)
        patch.setattr(_Builder, "create_fmul", _multiply)
        patch.setattr(_Builder, "create_dot", _dot)
        patch.setattr(_Builder, "create_masked_load", _with_bounds_check(_Builder.create_masked_load, 0, arrays))
        patch.setattr(_Builder, "create_masked_store", _with_bounds_check(_Builder.create_masked_store, 1, arrays))
        yield


def _bind_arrays(argument, arrays):
    if isinstance(argument, launch.Tensor):
        array, pointer_type = next(arrays), tl.str_to_ty(argument.pointer.triton_type, None)
        pointer = tl.tensor(_Handle(np.uint64([array.ctypes.data]), pointer_type), pointer_type)
        length = tl.tensor(_Handle(np.int32([len(np.atleast_1d(array))]), tl.int32), tl.int32)
        return launch.Tensor(pointer, (length, *argument.shape[1:]))
    if isinstance(argument, tuple):
        return launch.rebuild_tuple(argument, [_bind_arrays(item, arrays) for item in argument])
    return launch.ABSENT if argument is None else argument


def _run_kernel(spec, grid, arrays):
    with _interpreting(spec.kernel, arrays):
        arguments = _bind_arrays(spec.arguments, iter(arrays))
        interpreter.interpreter_builder.set_grid_dim(*grid)
        for program in itertools.product(*map(range, grid)):
            interpreter.interpreter_builder.set_grid_idx(*program)
            spec.kernel(*arguments)


def _call_interpreter(*operands, spec, grid, result_types, aliases):
    def run(_, results, *inputs):
        results = [np.asarray(result) for result in results]
        for index in set(range(len(results))) - set(dict(aliases).values()):
            results[index].view(np.uint8)[...] = 255
        _executor.submit(_run_kernel, spec, grid, [*map(np.asarray, inputs), *results]).result()

    types = [jax.ShapeDtypeStruct(*result_type) for result_type in result_types]
    return buffer_callback(run, types, input_output_aliases=dict(aliases))(*operands)


mlir.register_lowering(launch.triton_call, mlir.lower_fun(_call_interpreter), platform="cpu")
