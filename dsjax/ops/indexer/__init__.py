"""The indexer's selection: which entries of its history each token attends to."""

import functools

import jax
from jax import Array, lax
from jaxtyping import Float, Int

from dsjax.ops.dispatch import Backend, dispatch_op
from dsjax.ops.indexer.reference import make_dense_indices
from dsjax.ops.rows import History

__all__ = ["make_dense_indices", "select_top_k_indices"]


@functools.partial(jax.jit, static_argnames=("top_k", "backend"))
def select_top_k_indices(
    queries: Float[Array, "T H D"], weights: Float[Array, "T H"], keys: History, *, top_k: int, backend: Backend
) -> Int[Array, "T top_k"]:
    """Returns the `top_k` entries with the highest sum over heads of `weights * relu(query . key)`.

    They come in no fixed order, followed by -1 where a token has too few. The lowest index wins a tie.
    """
    return dispatch_op("select_top_k_indices", backend, *lax.stop_gradient((queries, weights, keys)), top_k=top_k)
