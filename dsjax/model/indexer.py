"""The lightning indexer's query side, which V4 and GLM-DSA share. They differ in their keys and their rotation."""

import jax
from flax import nnx
from jax import Array

from dsjax.config import Config, IndexerConfig
from dsjax.model.layers import Linear, Setup
from dsjax.ops.control_flow import run_if_needed
from dsjax.ops.indexer import make_dense_indices, select_top_k_indices
from dsjax.ops.linear import Projection
from dsjax.ops.norm import Rotation, VectorTransform
from dsjax.ops.rows import History


class Indexer(nnx.Module):
    """The attention layer runs its projections, together with its own."""

    def __init__(self, config: Config, indexer: IndexerConfig, setup: Setup) -> None:
        self.wq_b = Linear(setup, (indexer.heads * indexer.width, config.query_rank))
        self.weights_proj = Linear(setup, (indexer.heads, config.hidden))
        self.indexer, self.setup = indexer, setup

    def get_query_projection(self, keys: History) -> Projection:
        return self.wq_b.get_projection(self.setup.dtype, is_needed=self._exceeds_top_k(keys))

    def _exceeds_top_k(self, keys: History) -> Array:
        return keys.seen.max() > self.indexer.top_k

    @jax.named_scope("indexer")
    def select(self, queries: Array, head_weights: Array, keys: History, rotation: Rotation) -> Array:
        """Each token's picks [T, K]: the keys k with the highest sums over heads h of w[h] * relu(q[h] . k).

        The paper's positive factors are left out, since they change no ranking.
        """
        top_k = min(self.indexer.top_k, keys.capacity)

        def select_by_score() -> Array:
            [rotated] = self.setup.transform(
                VectorTransform(queries.reshape(*head_weights.shape, -1), rotation=rotation)
            )
            return select_top_k_indices(rotated, head_weights, keys, top_k=top_k, backend=self.setup.backend)

        return run_if_needed(self._exceeds_top_k(keys), select_by_score, lambda: make_dense_indices(keys.seen, top_k))
