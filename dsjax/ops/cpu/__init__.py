"""The JAX side of the CPU kernels. Numba is imported only when a program is lowered for a CPU."""

import math
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.typing import ArrayLike

from dsjax.ops.formats import CACHE_GROUP, Rows, Weight, storage_dtype
from dsjax.ops.rows import History

WORK_PER_THREAD = 1 << 18  # waking a thread costs about as much as this many multiplications

_kernel = Primitive("dsjax_cpu_kernel")
_kernel.def_abstract_eval(lambda *inputs, shape, dtype, **_: inputs[0].update(shape=shape, dtype=dtype))
_kernel.def_impl(lambda *inputs, **options: jax.jit(lambda *arrays: _kernel.bind(*arrays, **options))(*inputs))


def _lower(context: Any, *inputs: Any, name: str, threads: int, tree: Any, **_: Any) -> Any:
    from dsjax.ops.cpu.runtime import register

    stored = [array.update(dtype=storage_dtype(array.dtype)) for array in context.avals_in]
    target = register(name, tree.unflatten(stored), context.avals_out)
    return jax.ffi.ffi_lowering(target)(context, *inputs, threads=np.int64(threads))


mlir.register_lowering(_kernel, _lower, platform="cpu")


def run_kernel(name: str, *inputs: Any, shape: tuple[int, ...], dtype: str = "float32", work: int) -> Array:
    """Calls the kernel in the module `name`. `work`, in multiplications, bounds the threads that it wakes."""
    arrays, tree = jax.tree.flatten(inputs)
    return _kernel.bind(
        *arrays, name=name, tree=tree, shape=shape, dtype=np.dtype(dtype), threads=work // WORK_PER_THREAD + 1
    )


# The kernels work in whole vectors, and leave other shapes to XLA. Every published shape is whole.


def is_vector_aligned(width: int) -> bool:
    return width % 32 == 0


def supports_cache(rows: Rows) -> bool:
    return is_vector_aligned(rows.plain.shape[-1]) and (rows.codes is None or rows.codes.shape[-1] % CACHE_GROUP == 0)


def supports_weight(weight: Weight) -> bool:
    *_, rows, width = weight.shape
    if weight.scales is None:
        return rows % 8 == 0 and is_vector_aligned(width)
    if weight.format == "FP4":
        return rows % 8 == 0 and width % 128 == 0
    return rows // weight.scales.shape[-2] % 8 == 0 and width // weight.scales.shape[-1] % 64 == 0


def multiply_groups(x: Array, stack: Weight, order: ArrayLike, bounds: ArrayLike) -> Array:
    """Grouped matmul: `output[i] = stack[e] @ x[i // fanout]`, where `fanout = len(order) // len(x)`.

    Matrix e computes the rows `order[bounds[e]:bounds[e + 1]]`. Other rows are undefined.
    """
    groups, rows, width = stack.shape
    scales = np.ones((groups, 1, 1), np.float32) if stack.scales is None else stack.scales
    shape = (np.shape(order)[0], rows)
    return run_kernel(
        "product_kernel", x, stack.values, scales, order, bounds, shape=shape, work=math.prod(shape) * width
    )


def flatten_rows(rows: Rows) -> tuple[ArrayLike, ...]:
    """Plain rows are passed as FP8 rows with no codes, so that one kernel reads both."""
    if rows.codes is None or rows.exponents is None:
        return rows.plain, *(np.zeros((*rows.plain.shape[:-1], 0), dtype) for dtype in (np.int8, np.uint8))
    return rows.plain, rows.codes, rows.exponents


def flatten_history(history: History) -> tuple[Any, ...]:
    picks = np.zeros((len(history.seen), 0), np.int32) if history.picks is None else history.picks
    return flatten_rows(history.pool), history.page_table, history.slots, history.seen, picks
