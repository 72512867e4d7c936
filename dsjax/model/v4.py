"""DeepSeek-V4: a window and compressed history under one softmax, on hyper-connected residual streams.

The terms are those of the DeepSeek-V4 report. Shapes count T tokens, H heads of width W, and C streams of width D.
"""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from dsjax.cache.batch import Addresses
from dsjax.cache.pools import Needs, Pages, Pools, Ring
from dsjax.config import SPARSE_RATIO, Rope, V4Config
from dsjax.model.indexer import Indexer
from dsjax.model.layers import Linear, Notes, RMSNorm, Setup, parameter
from dsjax.model.moe import Moe
from dsjax.model.rope import make_rotation
from dsjax.model.transformer import Block, Model
from dsjax.ops.attention import compute_sparse_attention
from dsjax.ops.compressor import compress_entries
from dsjax.ops.formats import Rows
from dsjax.ops.hyper_connection import Gate, Streams, mix_streams
from dsjax.ops.hyper_connection.reference import apply_pre_mapping, compute_logits
from dsjax.ops.linear import Projection
from dsjax.ops.norm import Norm, Rotation, VectorTransform


def _make_suffix_rotation(rope: Rope, positions: Array, width: int) -> Rotation:
    return make_rotation(rope, positions, width - rope.width)


class Compressor(nnx.Module):
    """Pools every `ratio` tokens into one row of history: their values, weighted by a softmax over their gates.

    Tokens of unfinished groups wait in a ring. An FP8 cache leaves a row's last `rotary` numbers unrounded.
    """

    def __init__(self, config: V4Config, setup: Setup, name: str, ratio: int, width: int, rotary: int) -> None:
        groups = 2 if ratio == SPARSE_RATIO else 1  # CSA's rows overlap: each also pools the group before its own
        self.wkv = Linear(setup, (groups * width, config.hidden))
        self.wgate = Linear(setup, (groups * width, config.hidden))
        self.ape = parameter((ratio, groups * width))  # the gates' bias, by position in the group
        self.norm = RMSNorm(width, config.norm_eps)
        self.name, self.ring_name, self.rope, self.setup = name, f"{name}_pending", config.compressed_rope, setup
        self.pages = Pages(width, ratio, rotary=rotary)
        self.ring = Ring(2 * groups * width, groups * ratio, dtype=jnp.float32)

    def cache_needs(self) -> Needs:
        return {self.name: self.pages, self.ring_name: self.ring}

    def get_projection(self) -> Projection:
        """Each token's value and then its gate."""
        return Projection((self.wkv.packed, self.wgate.packed))

    @jax.named_scope("compressor")
    def __call__(self, projected: Array, pools: Pools, at: Addresses) -> Pools:
        """Writes the groups that this step completes. The caller adds `projected` to the ring afterwards."""
        ends, pool = at.group_ends(self.pages.ratio), pools[self.name]
        pool = compress_entries(
            at.recent(pools[self.ring_name], Rows(projected), self.ring.span),
            ends,
            self.ape[...],
            self.norm.get_norm(),
            _make_suffix_rotation(self.rope, at.positions[ends] + 1 - self.pages.ratio, self.pages.width),
            pool,
            at.get_page_indices(pool, ends),
            backend=self.setup.backend,
        )
        return pools | {self.name: pool}


class CompressedIndexer(Indexer):
    """Scores compressed rows, by keys from a compressor of its own."""

    def __init__(self, config: V4Config, setup: Setup) -> None:
        super().__init__(config, config.indexer, setup)
        self.compressor = Compressor(config, setup, "index", SPARSE_RATIO, config.indexer.width, rotary=0)


class Attention(nnx.Module):
    """All heads share one row for each position, which is both key and value. Every layer sees a sliding window.

    At ratio 4, compressed sparse attention (CSA) adds the compressed rows that an indexer picks. At ratio 128, heavily
    compressed attention (HCA) adds them all. Ratio 0 adds none.
    """

    def __init__(self, config: V4Config, setup: Setup, ratio: int) -> None:
        c, width = config, config.head_width
        self.wq_a = Linear(setup, (c.query_rank, c.hidden))
        self.q_norm = RMSNorm(c.query_rank, c.norm_eps)
        self.wq_b = Linear(setup, (c.heads * width, c.query_rank), ("heads",))
        self.wkv = Linear(setup, (width, c.hidden))
        self.kv_norm = RMSNorm(width, c.norm_eps)
        self.attn_sink = parameter((c.heads,), ("heads",))
        self.wo_a = Linear(setup, (c.output_groups, c.output_rank, c.heads * width // c.output_groups), ("heads",))
        self.wo_b = Linear(setup, (c.hidden, c.output_groups * c.output_rank), (None, "heads"))
        self.compressor = Compressor(c, setup, "compressed", ratio, width, c.compressed_rope.width) if ratio else None
        self.indexer = CompressedIndexer(c, setup) if ratio == SPARSE_RATIO else None
        self.config, self.setup, self.rope = c, setup, c.compressed_rope if ratio else c.rope

    def cache_needs(self) -> Needs:
        return {
            "window": Ring(self.config.head_width, self.config.window, self.rope.width),
            **(self.compressor.cache_needs() if self.compressor else {}),
            **(self.indexer.compressor.cache_needs() if self.indexer else {}),
        }

    def __call__(self, x: Array, pools: Pools, at: Addresses, notes: Notes) -> tuple[Array, Pools]:
        c, setup = self.config, self.setup
        compressor, indexer = self.compressor, self.indexer if setup.attention != "dense" else None
        query_latent, kv, pending, index_pending, index_weights = setup.project(
            x,
            self.wq_a.get_projection(),
            self.wkv.get_projection(),
            compressor.get_projection() if compressor else None,
            indexer.compressor.get_projection() if indexer else None,
            indexer.weights_proj.get_projection() if indexer else None,
        )
        query_latent, entries = setup.transform(
            VectorTransform(query_latent, norm=self.q_norm.get_norm()), self._get_kv_transform(kv, pools, at)
        )
        queries, index_queries = setup.project(
            query_latent,
            self.wq_b.get_projection(setup.dtype),
            indexer.get_query_projection(at.history(pools["index"])) if indexer else None,
        )
        queries = queries.reshape(len(x), -1, c.head_width)  # [T, H, W]
        rotation = _make_suffix_rotation(self.rope, at.positions, c.head_width)
        [queries] = setup.transform(VectorTransform(queries, None, Norm(c.head_width, c.norm_eps), rotation))

        history, ring_entries = None, {"window": entries}
        if compressor:
            pools, ring_entries[compressor.ring_name] = compressor(pending, pools, at), Rows(pending)
            history = at.history(pools["compressed"])
        if history and indexer:
            pools = indexer.compressor(index_pending, pools, at)
            ring_entries[indexer.compressor.ring_name] = Rows(index_pending)
            rotation = _make_suffix_rotation(self.rope, at.positions, c.indexer.width)
            notes["selected"] = indexer.select(index_queries, index_weights, at.history(pools["index"]), rotation)
            history = history.narrowed(notes["selected"])

        heads = compute_sparse_attention(
            queries,
            self.attn_sink[...],
            at.recent(pools["window"], entries, c.window),
            history,
            # Values were rotated as keys. Undoing that leaves them relative to the query.
            _make_suffix_rotation(self.rope, -at.positions, c.head_width),
            scale=c.head_width**-0.5,
            value_width=c.head_width,
            dtype=setup.dtype,
            backend=setup.backend,
            form=setup.attention,
        )
        pools = at.write_rings(pools, ring_entries, after=heads, backend=setup.backend)
        groups = self.wo_a(heads.reshape(len(x), -1, self.wo_a.shape[-1]), setup.dtype)  # [T, groups, output rank]
        return setup.layout.sum(self.wo_b(groups.reshape(len(x), -1)), "heads"), pools

    def remember(self, x: Array, pools: Pools, at: Addresses) -> Pools:
        """Puts tokens in the window without attending from them."""
        transform = self._get_kv_transform(self.wkv(x), pools, at)
        [window] = self.setup.transform(transform._replace(indices=at.get_ring_indices(pools["window"])))
        return pools | {"window": window}

    def _get_kv_transform(self, kv: Array, pools: Pools, at: Addresses) -> VectorTransform:
        rotation = _make_suffix_rotation(self.rope, at.positions, self.config.head_width)
        return VectorTransform(kv, None, self.kv_norm.get_norm(), rotation, pools["window"])


class StreamGate(nnx.Module):
    """Computes logits from all streams at once, in runs that each have a scale of their own."""

    def __init__(self, config: V4Config, setup: Setup, runs: tuple[int, ...]) -> None:
        self.fn = parameter((sum(runs), config.streams * config.hidden))
        self.base = parameter((sum(runs),))
        self.scale = parameter((len(runs),))
        self.config, self.setup = config, setup

    def get_gate(self) -> Gate:
        return Gate(self.fn[...], self.scale[...], self.base[...])


class HyperConnection(StreamGate):
    """Manifold-constrained (mHC), with a pre, a post and a residual mapping."""

    def __init__(self, config: V4Config, setup: Setup) -> None:
        super().__init__(config, setup, (config.streams, config.streams, config.streams**2))

    def __call__(self, streams: Streams, norm: RMSNorm) -> tuple[Array, Streams]:
        """Returns a sublayer's input after `norm`, and the streams that its output completes."""
        options = {"iterations": self.config.sinkhorn_iterations, "eps": self.config.stream_eps}
        return mix_streams(streams, self.get_gate(), norm.get_norm(), backend=self.setup.backend, **options)


class HyperHead(StreamGate):
    """Merges the streams after the last layer."""

    def __init__(self, config: V4Config, setup: Setup) -> None:
        super().__init__(config, setup, (config.streams,))

    @jax.named_scope("mixing")
    def __call__(self, streams: Array) -> Array:
        logits = compute_logits(streams, self.get_gate(), self.config.norm_eps)
        return apply_pre_mapping(streams, logits, self.config.stream_eps)


class V4Block(Block):
    def __init__(self, config: V4Config, setup: Setup, ratio: int, hashed: bool) -> None:
        self.hc_attn = HyperConnection(config, setup)
        self.attn_norm = RMSNorm(config.hidden, config.norm_eps)
        self.attn = Attention(config, setup, ratio)
        self.hc_ffn = HyperConnection(config, setup)
        self.ffn_norm = RMSNorm(config.hidden, config.norm_eps)
        self.ffn = Moe(config, setup, hashed)

    def cache_needs(self) -> Needs:
        return self.attn.cache_needs()

    def __call__(self, state: Streams, pools: Pools, at: Addresses, notes: Notes) -> tuple[Streams, Pools]:
        x, streams = self.hc_attn(state, self.attn_norm)
        output, pools = self.attn(x, pools, at, notes)
        x, streams = self.hc_ffn(streams._replace(output=output), self.ffn_norm)
        return streams._replace(output=self.ffn(x, at.tokens, notes)), pools


class V4Model(Model):
    """Its state is the residual streams [T, C, D]."""

    def __init__(self, config: V4Config, setup: Setup) -> None:
        super().__init__(config, setup, V4Block, zip(config.ratios, config.hashed, strict=True))
        self.hc_head = HyperHead(config, setup)

    def enter(self, embeddings: Array) -> Streams:
        return Streams(jnp.repeat(embeddings[:, None], self.hc_head.config.streams, axis=1))

    def residual(self, state: Streams) -> Array:
        return state.merge()

    def leave(self, state: Streams) -> Array:
        return self.hc_head(state.merge())
