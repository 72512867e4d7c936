from jax import Array

from dsjax.ops import cpu
from dsjax.ops.rows import History


def is_supported(queries: Array, weights: Array, keys: History, *, top_k: int) -> bool:
    return cpu.supports_cache(keys.pool)


def select_top_k_indices(queries: Array, weights: Array, keys: History, *, top_k: int) -> Array:
    work = min(queries.size * keys.capacity, (len(queries) - 1) * cpu.WORK_PER_THREAD)
    operands = queries, weights, cpu.flatten_history(keys)
    return cpu.run_kernel("indexer_kernel", *operands, shape=(len(queries), top_k), dtype="int32", work=work)
