"""Finds the op calls that a model makes on one device, and checks their kernels."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp

from dsjax.cache.batch import Batch
from dsjax.cache.pools import empty_cache
from dsjax.cache.size import CacheSize, pages_for
from dsjax.errors import ComputationError
from dsjax.model.checks.compare import Outcome, check_call
from dsjax.model.checks.op_call import OpCall
from dsjax.model.transformer import Model
from dsjax.ops.dispatch import Backend
from dsjax.ops.experts import Experts
from dsjax.ops.sampling import find_threshold

_CHECKED_EXPERT_COUNT = 4  # the reference dequantizes all of them, and runs every token through each
_MAX_CHECK_THREADS = 4  # each holds the operands of a call and the temporaries of its reference, up to a few GB
_CHECKED_CONTEXT = 5000  # past every published top-k
_CHECKED_TOKEN_COUNTS = (1, 8, 40, 264)  # with which the kernels use every entry of the block size table


def record_op_calls(model: Model, request_count: int, token_count: int, depth: int) -> list[OpCall]:
    """Returns the distinct calls in a step that adds `token_count` tokens to each request. It needs no weights."""
    page_count, calls = pages_for(depth + token_count), dict[OpCall, None]()

    def record_call(op: str, operands: Any, options: dict[str, Any]) -> None:
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(jnp.shape(x), jnp.result_type(x)), operands)
        calls[OpCall(op, shapes, tuple(options.items()), request_count, token_count, depth)] = None

    def run_step(model: Model) -> None:
        size = CacheSize(request_count, request_count * page_count, depth + token_count)
        cache = empty_cache(model.cache_needs(), size, model.setup.cache_dtype)
        outputs, _ = model.run(cache, Batch(*jnp.zeros((3, request_count * token_count), jnp.int32)))
        logits = model.logits(outputs.hidden[:request_count])
        for by_mass in (False, True):
            find_threshold(logits, logits[:, 0], by_mass=by_mass, backend=model.setup.backend)

    recording = model.replace_setup(backend=Backend("reference", observer=record_call))
    jax.eval_shape(lambda model: model.on_ranks(run_step), recording)
    return list(calls)


def select_checked_calls(model: Model) -> dict[tuple[Any, ...], OpCall]:
    """Returns every call of a one-token step that has a GPU kernel, and one call for each other set of block sizes."""
    gpu, calls = model.setup.backend.gpu, {}
    assert gpu
    for call in sorted(_record_checked_calls(model, _CHECKED_TOKEN_COUNTS), key=lambda x: len(jax.tree.leaves(x))):
        if (entries := call.find_table_entries(gpu)) is not None and (entries or call.token_count == 1):
            # Of calls with the same key, the last has the most operands, so it runs the most code.
            calls[entries, call if call.token_count == 1 else call.op] = call
    return calls


def validate_kernels(model: Model) -> None:
    """Compares each GPU kernel that the model will use with its reference."""
    if not model.setup.backend.gpu:
        return
    for outcome in _check_calls(model, list(select_checked_calls(model).values())):
        if not outcome.passed:
            raise ComputationError(
                f"a kernel's result differs from its reference's on this device ({outcome.name}: relative error "
                f'{outcome.error:.2g}, limit {outcome.limit:.2g}); load with kernels="xla", or --kernels xla'
            )


def check_ops(model: Model, token_counts: Sequence[int]) -> Iterator[Outcome]:
    """Checks every distinct call, at the widths that one device has."""
    return _check_calls(model, _record_checked_calls(model, token_counts))


def _record_checked_calls(model: Model, token_counts: Sequence[int]) -> list[OpCall]:
    def reduce_experts(operand: Any) -> Any:
        if not isinstance(operand, Experts):
            return operand
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct((_CHECKED_EXPERT_COUNT, *x.shape[1:]), x.dtype), operand)

    calls = (call for count in token_counts for call in record_op_calls(model, 1, count, _CHECKED_CONTEXT - count))
    return [call._replace(operands=tuple(map(reduce_experts, call.operands))) for call in calls]


def _check_calls(model: Model, calls: Sequence[OpCall]) -> Iterator[Outcome]:
    """Most of the time goes to compilation, so a GPU's checks run on several threads."""

    def check_on_device(call: OpCall) -> Outcome:
        with jax.default_device(model.setup.layout.mesh.local_devices[0]):
            return check_call(call, model.setup.backend)

    with ThreadPoolExecutor(min(_MAX_CHECK_THREADS, os.cpu_count() or 1) if model.setup.backend.gpu else 1) as executor:
        yield from executor.map(check_on_device, calls)
