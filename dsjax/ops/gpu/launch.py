"""Calls a Triton kernel from a jitted function, through the kernel launcher in jaxlib.

A kernel's parameters are its inputs, then its outputs, then its constants. An array arrives as a `Tensor`, tuples and
dataclasses keep their fields, None becomes `ABSENT`, and every other value is a compile-time constant.
"""

import collections
import dataclasses
import functools
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import lax
from jax.extend.core import Primitive, jaxprs_in_params
from jax.interpreters import batching, mlir
from jaxlib import gpu_triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from dsjax.errors import CapacityError
from dsjax.ops.gpu.config import GpuConfig

ABSENT = tl.constexpr(False)  # None, inside a kernel. Triton 3.6 cannot compare a tuple that holds None

_PTX_VERSION = 87  # Triton's default is newer than the ptxas of jax[cuda13] accepts
_ALIGNMENT = 16
_TENSOR_MEMORY_COLUMNS = 512  # on Blackwell. A kernel that needs more compiles to a trap
POINTER_TYPES = {
    "bfloat16": "*bf16",
    "bool": "*i1",
    "float32": "*fp32",
    "int8": "*i8",
    "int32": "*i32",
    "uint8": "*u8",
    "uint16": "*bf16",  # bf16 is stored as uint16, and a bitcast after the load would route tiles through registers
}


class Tensor(NamedTuple):
    """A row-major array inside a kernel. Only `shape[0]` is a run-time value, so token counts share compiled code."""

    pointer: Any
    shape: Any


@dataclasses.dataclass(frozen=True)
class Parameter:
    """A run-time kernel parameter: a pointer, or an int32 scalar."""

    triton_type: str


@dataclasses.dataclass(frozen=True)
class KernelSpec:
    """Everything that determines a kernel's machine code."""

    kernel: Any
    arguments: tuple[Any, ...]  # nested tuples of `Parameter`s and constants, in the order of the kernel's parameters
    num_warps: int
    num_stages: int
    compute_capability: int
    shared_memory_bytes: int


def launch_kernel(
    kernel: Any,
    inputs: tuple[Any, ...],
    outputs: tuple[Any, ...],
    *,
    grid: tuple[int, ...],
    gpu: GpuConfig,
    num_warps: int = 4,
    num_stages: int = 1,
    **constants: Any,
) -> Any:
    """Returns `outputs` with an array for each `ShapeDtypeStruct`. An output that is also an input is updated in place.

    An array without elements arrives in the kernel as `ABSENT`.
    """
    output_leaves, output_tree = jax.tree.flatten(outputs)
    operands = [leaf for leaf in jax.tree.leaves(inputs) if _is_array(leaf) and leaf.size]
    results = [leaf for leaf in output_leaves if leaf.size]
    operand_indices = {id(operand): index for index, operand in enumerate(operands)}
    arguments = _describe_argument((*inputs, *outputs))
    arguments += tuple(constants[name] for name in kernel.arg_names[len(arguments) :])
    arrays = iter(
        jax.named_call(triton_call.bind, name=kernel.__name__)(
            *operands,
            spec=KernelSpec(kernel, arguments, num_warps, num_stages, gpu.compute_capability, gpu.shared_memory_bytes),
            grid=(*grid, 1, 1)[:3],
            result_types=tuple((result.shape, jnp.dtype(result.dtype)) for result in results),
            aliases=tuple((operand_indices[id(x)], i) for i, x in enumerate(results) if isinstance(x, jax.Array)),
        )
    )
    return jax.tree.unflatten(
        output_tree, [next(arrays) if x.size else jnp.zeros(x.shape, x.dtype) for x in output_leaves]
    )


def _is_array(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype")


@functools.cache
def _get_tuple_type(name: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(name, fields)


def rebuild_tuple(template: tuple[Any, ...], items: Any) -> tuple[Any, ...]:
    """Returns a tuple of `items` with the field names of `template`, if it has any."""
    return getattr(type(template), "_make", tuple)(items)


def _describe_argument(value: Any) -> Any:
    if _is_array(value):
        pointer = Parameter(POINTER_TYPES[jnp.dtype(value.dtype).name])
        return Tensor(pointer, (Parameter("i32"), *value.shape[1:])) if value.size else None
    if dataclasses.is_dataclass(value):
        fields = tuple(field.name for field in dataclasses.fields(value))
        value = _get_tuple_type(type(value).__name__, fields)._make(getattr(value, name) for name in fields)
    return rebuild_tuple(value, map(_describe_argument, value)) if isinstance(value, tuple) else value


def _iterate_leaves(value: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Any]]:
    if isinstance(value, tuple):
        for index, item in enumerate(value):
            yield from _iterate_leaves(item, (*path, index))
    else:
        yield path, value


def _get_triton_type(value: Any) -> Any:
    if isinstance(value, tuple):
        return rebuild_tuple(value, map(_get_triton_type, value))
    return value.triton_type if isinstance(value, Parameter) else "constexpr"


@functools.cache
def compile_kernel(spec: KernelSpec) -> Any:
    """Compiles without a GPU, with the most stages up to `spec.num_stages` that fit in shared and tensor memory."""
    leaves = dict(_iterate_leaves(spec.arguments))
    source = ASTSource(
        spec.kernel,
        signature=dict(zip(spec.kernel.arg_names, _get_triton_type(spec.arguments), strict=True)),
        constexprs={
            path: ABSENT.value if leaf is None else leaf
            for path, leaf in leaves.items()
            if not isinstance(leaf, Parameter)
        },
        attrs={
            path: [["tt.divisibility", _ALIGNMENT]] for path, leaf in leaves.items() if _get_triton_type(leaf)[0] == "*"
        },
    )
    options = {"num_warps": spec.num_warps, "ptx_version": _PTX_VERSION, "enable_fp_fusion": True}
    for num_stages in range(spec.num_stages, 0, -1):
        target = GPUTarget("cuda", spec.compute_capability, 32)
        compiled = triton.compile(source, target, options | {"num_stages": num_stages})
        shared_bytes, column_count = compiled.metadata.shared, compiled.metadata.tmem_size
        if shared_bytes <= spec.shared_memory_bytes and column_count <= _TENSOR_MEMORY_COLUMNS:
            return compiled
    raise CapacityError(
        f"{spec.kernel.__name__} needs {shared_bytes:,} of this GPU's {spec.shared_memory_bytes:,} bytes of shared "
        f"memory, and {column_count} of {_TENSOR_MEMORY_COLUMNS} tensor memory columns; reduce its block sizes, or "
        'load with kernels="xla"'
    )


def find_kernel_specs(jaxpr: Any) -> Iterator[KernelSpec]:
    for equation in jaxpr.eqns:
        if equation.primitive is triton_call:
            yield equation.params["spec"]
        for inner in jaxprs_in_params(equation.params):
            yield from find_kernel_specs(inner)


def compile_kernels(jaxpr: Any) -> dict[KernelSpec, Any]:
    """Compiles the kernels of a traced program on several threads. Lowering would compile them one after another."""
    specs = dict.fromkeys(find_kernel_specs(jaxpr))
    with ThreadPoolExecutor() as executor:
        return dict(zip(specs, executor.map(compile_kernel, specs), strict=True))


def _lower(context: Any, *operands: Any, spec: KernelSpec, grid: tuple[int, ...], aliases: Any, **_: Any) -> Any:
    compiled = compile_kernel(spec)
    metadata = compiled.metadata
    module = gpu_triton.TritonKernel(
        metadata.name, metadata.num_warps, 1, metadata.shared, compiled.asm["ptx"], "", spec.compute_capability
    )
    parameters = []
    for array in (*context.avals_in, *context.avals_out):
        length = array.shape[0] if array.shape else 1
        parameters += [
            gpu_triton.create_array_parameter(0, _ALIGNMENT),
            gpu_triton.create_scalar_parameter(length, "i32"),
        ]
    call = gpu_triton.TritonKernelCall(module, *grid, parameters).to_proto(metadata.name, b"")
    lower_call = jax.ffi.ffi_lowering("triton_kernel_call_ffi", operand_output_aliases=dict(aliases))
    return lower_call(context, *operands, opaque=zlib.compress(call))


def _infer_result_types(*operands: Any, result_types: Any, **_: Any) -> list[Any]:
    return [jax.core.ShapedArray(shape, dtype) for shape, dtype in result_types]


def _map_batch(operands: Any, axes: Any, **parameters: Any) -> tuple[Any, list[int]]:
    """Under `vmap`, launches the kernel once for each batch element."""
    batched = {
        i: jnp.moveaxis(x, axis, 0) for i, (x, axis) in enumerate(zip(operands, axes, strict=True)) if axis is not None
    }
    results = lax.map(
        lambda own: triton_call.bind(*(own.get(i, x) for i, x in enumerate(operands)), **parameters), batched
    )
    return results, [0] * len(results)


triton_call = Primitive("dsjax_triton_call")
triton_call.multiple_results = True
triton_call.def_abstract_eval(_infer_result_types)
triton_call.def_impl(lambda *operands, **options: jax.jit(functools.partial(triton_call.bind, **options))(*operands))
batching.primitive_batchers[triton_call] = _map_batch
mlir.register_lowering(triton_call, _lower, platform="cuda")
