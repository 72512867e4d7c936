"""GLM-DSA, DeepSeek-V3.2 and DeepSeek-V3: latent attention, over the tokens that an indexer picks if there is one.

Multi-head latent attention (MLA) is from the DeepSeek-V2 paper, and DeepSeek sparse attention (DSA) from V3.2's.
Shapes count T tokens, H heads, K picks and a hidden width of D.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from dsjax.cache.batch import Addresses
from dsjax.cache.pools import Needs, Pages, Pools
from dsjax.config import IndexerConfig, LatentConfig
from dsjax.model.indexer import Indexer
from dsjax.model.layers import LayerNorm, Linear, Notes, RMSNorm, Setup
from dsjax.model.moe import Mlp, Moe
from dsjax.model.rope import make_rotation
from dsjax.model.transformer import Block, Model
from dsjax.ops.mla import compute_latent_attention
from dsjax.ops.norm import VectorTransform


class State(NamedTuple):
    """The last sublayer's output is added to the residual by the next norm, which saves a pass over it."""

    output: Array  # [T, D]
    previous: Array | None  # [T, D] the residual before that sublayer, or None before the first
    picks: Array | None  # [T, K] from the last layer that had an indexer

    def merge(self) -> Array:
        return self.output if self.previous is None else self.previous + self.output


class TokenIndexer(Indexer):
    """Scores earlier tokens, by one small key for each."""

    def __init__(self, config: LatentConfig, indexer: IndexerConfig, setup: Setup) -> None:
        super().__init__(config, indexer, setup)
        self.wk = Linear(setup, (indexer.width, config.hidden))
        self.k_norm = LayerNorm(indexer.width, 1e-6)
        self.rope, self.interleaved = config.rope, config.indexer_interleaved

    @jax.named_scope("indexer")
    def __call__(
        self, queries: Array, key: Array, head_weights: Array, pools: Pools, at: Addresses
    ) -> tuple[Array, Pools]:
        rotation, pool = make_rotation(self.rope, at.positions, 0, interleaved=self.interleaved), pools["index"]
        [keys] = self.setup.transform(
            VectorTransform(key, None, self.k_norm.get_norm(), rotation, pool, at.get_page_indices(pool))
        )
        return self.select(queries, head_weights, at.history(keys), rotation), pools | {"index": keys}


class LatentAttention(nnx.Module):
    """MLA. Every head's keys and values are projections of one cached latent. All heads share the keys' rotary part."""

    def __init__(self, config: LatentConfig, setup: Setup, indexed: bool) -> None:
        c = config
        self.wq_a = Linear(setup, (c.query_rank, c.hidden))
        self.q_norm = RMSNorm(c.query_rank, c.norm_eps)
        self.wq_b = Linear(setup, (c.heads * (c.nope_width + c.rope.width), c.query_rank), ("heads",))
        self.wkv_a = Linear(setup, (c.latent + c.rope.width, c.hidden))
        self.kv_norm = RMSNorm(c.latent, c.norm_eps)
        self.wk_b = Linear(setup, (c.heads, c.latent, c.nope_width), ("heads",))  # these two are published
        self.wv_b = Linear(setup, (c.heads, c.value_width, c.latent), ("heads",))  # together, as kv_b_proj
        self.wo = Linear(setup, (c.hidden, c.heads * c.value_width), (None, "heads"))
        self.indexer = TokenIndexer(c, c.indexer, setup) if indexed and c.indexer else None
        self.config, self.setup = c, setup

    def cache_needs(self) -> Needs:
        index = {"index": Pages(self.indexer.indexer.width)} if self.indexer else {}
        return {"latent": Pages(self.config.latent + self.config.rope.width, rotary=self.config.rope.width), **index}

    def __call__(
        self, x: Array, picks: Array | None, pools: Pools, at: Addresses, selects: bool
    ) -> tuple[Array, Array | None, Pools]:
        """A layer that has no indexer, or is not to select, attends over the `picks` that it is given."""
        c, setup = self.config, self.setup
        indexer = self.indexer if selects and setup.attention != "dense" else None
        query_latent, kv, index_key, index_weights = setup.project(
            x,
            self.wq_a.get_projection(),
            self.wkv_a.get_projection(),
            indexer.wk.get_projection() if indexer else None,
            indexer.weights_proj.get_projection() if indexer else None,
        )
        pool, key_rotation = pools["latent"], make_rotation(c.rope, at.positions, c.latent)
        query_latent, pool = setup.transform(
            VectorTransform(query_latent, norm=self.q_norm.get_norm()),  # c^Q
            # c^KV and k^R are all that is cached.
            VectorTransform(kv, None, self.kv_norm.get_norm(), key_rotation, pool, at.get_page_indices(pool)),
        )
        pools, history = pools | {"latent": pool}, at.history(pool)

        queries, index_queries = setup.project(
            query_latent,
            self.wq_b.get_projection(setup.dtype),
            indexer.get_query_projection(history) if indexer else None,
        )
        queries = queries.reshape(len(x), -1, c.nope_width + c.rope.width)  # [T, H, ...]
        [queries] = setup.transform(
            VectorTransform(queries, rotation=make_rotation(c.rope, at.positions, c.nope_width))
        )
        if indexer:
            picks, pools = indexer(index_queries, index_key, index_weights, pools, at)

        heads = compute_latent_attention(
            queries,
            self.wk_b.packed,
            self.wv_b.packed,
            history if picks is None else history.narrowed(picks),
            scale=c.softmax_scale,
            backend=setup.backend,
            form=setup.attention,
        )
        return setup.layout.sum(self.wo(heads.reshape(len(x), -1)), "heads"), picks, pools


class LatentBlock(Block):
    def __init__(self, config: LatentConfig, setup: Setup, dense: bool, indexed: bool) -> None:
        self.attn_norm = RMSNorm(config.hidden, config.norm_eps)
        self.attn = LatentAttention(config, setup, indexed)
        self.ffn_norm = RMSNorm(config.hidden, config.norm_eps)
        self.ffn = Mlp(config, setup, config.dense_width) if dense else Moe(config, setup)

    def cache_needs(self) -> Needs:
        return self.attn.cache_needs()

    def __call__(
        self, state: State, pools: Pools, at: Addresses, notes: Notes, selects: bool = True
    ) -> tuple[State, Pools]:
        residual, x = self._add_and_normalize(state.output, state.previous, self.attn_norm)
        output, picks, pools = self.attn(x, state.picks, pools, at, selects)
        notes |= {} if picks is None else {"selected": picks}
        residual, x = self._add_and_normalize(output, residual, self.ffn_norm)
        return State(self.ffn(x, at.tokens, notes), residual, picks), pools

    def _add_and_normalize(self, output: Array, residual: Array | None, norm: RMSNorm) -> tuple[Array, Array]:
        [result] = self.attn.setup.transform(VectorTransform(output, residual, norm.get_norm()))
        return (output, result) if residual is None else result


class LatentModel(Model):
    def __init__(self, config: LatentConfig, setup: Setup) -> None:
        super().__init__(config, setup, LatentBlock, zip(config.dense, config.indexed, strict=True))

    def enter(self, embeddings: Array) -> State:
        return State(embeddings.astype(jnp.float32), None, None)

    def residual(self, state: State) -> Array:
        return state.merge()
