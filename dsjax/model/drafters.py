"""The checkpoints' own draft heads: multi-token prediction (MTP), and DSpark.

A drafter first observes each step of the main model, which fills its own cache. Then it proposes tokens for the
requests that have just sampled one. Its row at position t belongs to the main model's state there.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from dsjax.cache.batch import Addresses, Batch, BlockAddresses
from dsjax.cache.pools import Cache, Pools
from dsjax.config import Config, DSparkConfig, LatentConfig, V4Config
from dsjax.model.latent import LatentBlock, State
from dsjax.model.layers import Embedding, Linear, RMSNorm, Setup
from dsjax.model.transformer import Choose, Drafter, Model, Outputs
from dsjax.model.v4 import HyperHead, V4Block
from dsjax.ops.control_flow import scan_without_sync
from dsjax.ops.hyper_connection import Streams


class Guess(NamedTuple):
    """What one pass of MTP leaves for each token."""

    hidden: Array  # [T, D], for the head
    state: Array  # for the next pass: [T, D], or V4's streams [T, C, D]
    picks: Array | None = None


class LatentMtpBlock(LatentBlock):
    """GLM's, V3.2's and V3's. It takes the main model's state after the final norm."""

    def __init__(self, config: LatentConfig, setup: Setup) -> None:
        super().__init__(config, setup, dense=False, indexed=True)
        self.enorm, self.hnorm, self.norm = (RMSNorm(config.hidden, config.norm_eps) for _ in range(3))
        self.eh_proj = Linear(setup, (config.hidden, 2 * config.hidden))
        self.shares_picks = config.drafts_share_picks  # published as index_share_for_mtp_iteration

    def start(self, outputs: Outputs) -> Guess:
        return Guess(outputs.hidden, outputs.hidden)

    def guess(self, before: Guess, embeddings: Array, pools: Pools, at: Addresses) -> tuple[Guess, Pools]:
        residual = self.eh_proj(jnp.concatenate([self.enorm(embeddings), self.hnorm(before.state)], axis=-1))
        picks = None
        if self.shares_picks and before.picks is not None:
            # Later passes keep the first one's picks, and write no index key. In a context shorter than the picks,
            # place i holds row i or nothing, so an empty place takes its own row once a draft has written that.
            picks = jnp.where(before.picks < 0, jnp.arange(before.picks.shape[1]), before.picks)
        state, pools = self(State(residual, None, picks), pools, at, {}, selects=picks is None)
        hidden = self.norm(state.merge()).astype(embeddings.dtype)
        return Guess(hidden, hidden, state.picks), pools


class V4MtpBlock(V4Block):
    """V4's. It takes all the streams, before the main model merges them."""

    def __init__(self, config: V4Config, setup: Setup) -> None:
        super().__init__(config, setup, ratio=0, hashed=False)
        self.enorm, self.hnorm, self.norm = (RMSNorm(config.hidden, config.norm_eps) for _ in range(3))
        self.e_proj, self.h_proj = (Linear(setup, (config.hidden, config.hidden)) for _ in range(2))
        self.hc_head = HyperHead(config, setup)

    def start(self, outputs: Outputs) -> Guess:
        return Guess(outputs.hidden, outputs.layers[-1]["residual"])

    def guess(self, before: Guess, embeddings: Array, pools: Pools, at: Addresses) -> tuple[Guess, Pools]:
        carried = self.h_proj(self.hnorm(before.state).reshape(-1, embeddings.shape[1])).reshape(before.state.shape)
        streams = (carried + self.e_proj(self.enorm(embeddings))[:, None]).astype(embeddings.dtype)
        state, pools = self(Streams(streams), pools, at, {})
        streams = state.merge()
        return Guess(self.norm(self.hc_head(streams)).astype(embeddings.dtype), streams), pools


class Mtp(Drafter):
    """One block takes a state and the token that follows it, and predicts the token after that. Then it repeats."""

    def __init__(self, block: LatentMtpBlock | V4MtpBlock) -> None:
        self.stages = nnx.List([block])

    def observe(self, model: Model, cache: Cache, batch: Batch, outputs: Outputs) -> tuple[Guess, Cache]:
        return self._pass(model, cache, batch, self.stages[0].start(outputs))

    def _pass(self, model: Model, cache: Cache, batch: Batch, before: Guess) -> tuple[Guess, Cache]:
        at = Addresses.of(batch, cache)
        before = before._replace(state=_zero_padding(before.state, at))
        guess, pools = self.stages[0].guess(before, model.embed(at.tokens), cache.layers[-1], at)
        return guess, cache._replace(layers=(*cache.layers[:-1], pools))

    def propose(
        self, model: Model, cache: Cache, last: Batch, seen: Guess, ends: Array, choose: Choose
    ) -> tuple[Any, Cache]:
        def draft(index: Array | int, guess: Guess) -> tuple[Array, Array]:
            logits = model.logits(guess.hidden)
            return choose(logits, last.positions + 1 + index), logits

        def again(carry: tuple[Array, Guess, Cache], index: Array) -> tuple[Any, Any]:
            tokens, guess, cache = carry
            positions = last.positions + index
            slots = jnp.where((tokens >= 0) & (positions < ends), last.slots, -1)
            guess, cache = self._pass(model, cache, Batch(tokens, positions, slots), guess)
            made = draft(index, guess)
            return (made[0], guess, cache), made

        first = jax.tree.map(lambda x: x[None], draft(0, seen))
        if model.setup.speculate == 1:
            return first, cache
        (_, _, cache), rest = scan_without_sync(again, (first[0][0], seen, cache), jnp.arange(1, model.setup.speculate))
        return jax.tree.map(lambda *parts: jnp.concatenate(parts), first, rest), cache


class MarkovHead(nnx.Module):
    """A low-rank table of which token follows which."""

    def __init__(self, config: V4Config, rank: int, setup: Setup) -> None:
        self.markov_w1 = Embedding(setup, config.vocab, rank)
        self.markov_w2 = Linear(setup, (config.vocab, rank), ("vocab",))
        self.layout = setup.layout

    def __call__(self, tokens: Array) -> Array:
        return self.layout.gather(self.markov_w2(self.markov_w1(tokens)), "vocab", axis=1)


class DSparkStage(V4Block):
    """The first stage also holds the drafter's input, and the last its output."""

    def __init__(self, config: V4Config, dspark: DSparkConfig, setup: Setup, first: bool, last: bool) -> None:
        super().__init__(config, setup, ratio=0, hashed=False)
        if first:
            self.main_proj = Linear(setup, (config.hidden, len(dspark.targets) * config.hidden))
            self.main_norm = RMSNorm(config.hidden, config.norm_eps)
        if last:
            self.hc_head = HyperHead(config, setup)
            self.norm = RMSNorm(config.hidden, config.norm_eps)
            self.markov_head = MarkovHead(config, dspark.rank, setup)


class DSpark(Drafter):
    """Denoises a whole block at once, from a window of the main model's states. A Markov head then links its tokens."""

    def __init__(self, config: V4Config, dspark: DSparkConfig, setup: Setup) -> None:
        count = len(config.draft_layers)
        self.stages = nnx.List([DSparkStage(config, dspark, setup, n == 0, n == count - 1) for n in range(count)])
        self.dspark = dspark

    def observe(self, model: Model, cache: Cache, batch: Batch, outputs: Outputs) -> tuple[None, Cache]:
        at, first, main = Addresses.of(batch, cache), self.stages[0], model.config.layers
        means = [outputs.layers[layer]["residual"].mean(axis=1, dtype=jnp.float32) for layer in self.dspark.targets]
        context = first.main_norm(first.main_proj(jnp.concatenate(means, axis=-1)))
        stages = zip(self.stages, cache.layers[main:], strict=True)
        pools = (stage.attn.remember(context, own, at) for stage, own in stages)
        return None, cache._replace(layers=(*cache.layers[:main], *pools))

    def propose(
        self, model: Model, cache: Cache, last: Batch, seen: None, ends: Array, choose: Choose
    ) -> tuple[Any, Cache]:
        size, final = self.dspark.block, self.stages[-1]
        at = BlockAddresses.after(last, cache, size, self.dspark.noise_token)
        streams = model.enter(model.embed(at.tokens))
        for stage, pools in zip(self.stages, cache.layers[model.config.layers :], strict=True):
            streams, _ = stage(streams, pools, at, {})
        hidden = final.norm(final.hc_head(streams.merge())).reshape(len(last.tokens), size, -1)[
            :, : model.setup.speculate
        ]
        base = model.logits(hidden.reshape(-1, hidden.shape[-1])).reshape(*hidden.shape[:2], -1)

        def link(tokens: Array, index: Array) -> tuple[Array, tuple[Array, Array]]:
            logits = base[:, index] + final.markov_head(jnp.where(last.slots >= 0, tokens, -1))
            tokens = choose(logits, last.positions + 1 + index)
            return tokens, (tokens, logits)

        return scan_without_sync(link, last.tokens, jnp.arange(model.setup.speculate))[1], cache


def _zero_padding(x: Array, at: Addresses) -> Array:
    return jnp.where(jnp.expand_dims(at.live, range(1, x.ndim)), x, 0)


def make_drafter(config: Config, setup: Setup) -> Drafter:
    if isinstance(config, V4Config):
        return DSpark(config, config.dspark, setup) if config.dspark else Mtp(V4MtpBlock(config, setup))
    assert isinstance(config, LatentConfig)
    return Mtp(LatentMtpBlock(config, setup))
