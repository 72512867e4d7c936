"""Sampling on the device. Options are arrays with an entry for each row, so changing them compiles nothing."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dsjax.ops.control_flow import count_active_rows, map_tiles
from dsjax.ops.dispatch import Backend
from dsjax.ops.sampling import find_threshold
from dsjax.serve.options import MAX_LOGPROBS, SamplingOptions

NO_TOKEN = -1  # what a row with no usable logits samples
_CPU_LOGITS = 1 << 17  # in a tile


class Settings(NamedTuple):
    """Each is float32 [rows], apart from the key."""

    temperature: Any
    top_k: Any
    top_p: Any
    min_p: Any
    presence_penalty: Any
    frequency_penalty: Any
    repetition_penalty: Any
    adjusted: Any  # 1 if the row's `Adjustments` apply
    logprobs: Any  # 1 if they are wanted
    limit: Any  # the length at which the request ends
    key: Any  # uint32 [rows, 2]

    @property
    def live(self) -> Array:
        """Padding is all zeros, and no request's repetition penalty is."""
        return jnp.greater(self.repetition_penalty, 0)

    @classmethod
    def of(cls, options: SamplingOptions, key: tuple[int, int], limit: int = 0, guided: bool = False) -> "Settings":
        """One row's."""
        derived = {
            "adjusted": options.adjusts_logits or guided,
            "logprobs": options.logprobs is not None,
            "limit": limit,
        }
        values = vars(options) | derived | {"top_k": min(options.top_k, 2**31)}
        return cls._make([*(np.float32(values[name]) for name in cls._fields[:-1]), np.array(key, np.uint32)])

    @classmethod
    def defaults(cls, rows: int) -> "Settings":
        return cls._make(np.stack([column] * rows) for column in cls.of(SamplingOptions(), (0, 0)))


class Adjustments(NamedTuple):
    """What penalties and `logit_bias` need to know, for each row and token id."""

    seen: Any  # int32 [rows, V]: twice the times that it was generated, plus 1 if it is in the prompt
    bias: Any  # float32 [rows, V]
    banned: Any = None  # uint8 [rows, mask_bytes(V)]: a bit for each token that a grammar forbids

    @classmethod
    def shapes(cls, rows: int, vocab: int) -> "Adjustments":
        kinds = (vocab, np.int32), (vocab, np.float32), (mask_bytes(vocab), np.uint8)
        return cls._make(jax.ShapeDtypeStruct((rows, width), dtype) for width, dtype in kinds)

    @classmethod
    def of(cls, options: SamplingOptions, prompt: Sequence[int], generated: Sequence[int], vocab: int) -> "Adjustments":
        """One row's, without a mask."""
        prompted, counts = (np.bincount(np.array(ids, np.int64), minlength=vocab) for ids in (prompt, generated))
        return cls((2 * counts + (prompted > 0)).astype(np.int32), bias_row(options, vocab))

    def record(self, rows: Array, tokens: Array) -> "Adjustments":
        """Counts generated tokens. A negative row or token is skipped."""
        return self._replace(seen=self.seen.at[rows, tokens].add(2, mode="drop", wrap_negative_indices=False))


class Samples(NamedTuple):
    """Log-probabilities are the model's own, before temperature and penalties."""

    tokens: Any  # [rows]
    logprobs: Any  # [rows] of those tokens
    top_tokens: Any  # [rows, MAX_LOGPROBS], likeliest first
    top_logprobs: Any


def mask_bytes(vocab: int) -> int:
    return -(-vocab // 32) * 4


def bias_row(options: SamplingOptions, vocab: int) -> np.ndarray:
    row = np.zeros(vocab, np.float32)
    row[list(options.logit_bias)] = list(options.logit_bias.values())
    return row


@jax.named_scope("sampling")
def draw(
    logits: Array, positions: Array, settings: Settings, adjustments: Callable[[], Adjustments], backend: Backend
) -> Array:
    """Draws a token for each row of `logits`. Its noise depends on the row's key and position, and on nothing else.

    Each stage is skipped when no row asks for it.
    """
    adjusted = lax.cond(settings.adjusted.any(), lambda: _adjust(logits, settings, adjustments()), lambda: logits)
    rows, choose = (adjusted, positions, settings), functools.partial(_choose, backend=backend)

    def in_tiles() -> Array:
        """A CPU is faster on as many rows as its cache holds."""
        return map_tiles(choose, rows, max(1, _CPU_LOGITS // logits.shape[1]), count_active_rows(settings.live))

    tokens = lax.platform_dependent(cpu=in_tiles, default=lambda: choose(*rows))
    return jnp.where(jnp.isfinite((0 * logits).sum(axis=1)), tokens, NO_TOKEN)


def _choose(logits: Array, positions: Array, settings: Settings, backend: Backend) -> Array:
    return lax.cond(
        settings.temperature.any(), lambda: _best(_perturb(logits, positions, settings, backend)), lambda: _best(logits)
    )


def _best(scores: Array) -> Array:
    """An `argmax` in two plain reductions, which are several times faster. NO_TOKEN if every token is banned."""
    peak, count = scores.max(axis=1), scores.shape[1]
    first = jnp.where(scores == peak[:, None], jnp.arange(count, dtype=jnp.float32), count).min(axis=1)
    return jnp.where((peak > -jnp.inf) & (first < count), first.astype(jnp.int32), NO_TOKEN)


@jax.named_scope("sampling")
def sample(
    logits: Array, positions: Array, settings: Settings, adjustments: Callable[[], Adjustments], backend: Backend
) -> Samples:
    """`draw`, with the log-probabilities that are asked for."""
    tokens = draw(logits, positions, settings, adjustments, backend)

    def described() -> Samples:
        return describe(logits, tokens, jnp.bool_(True))

    def bare() -> Samples:
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(described))._replace(tokens=tokens)

    return lax.cond(settings.logprobs.any(), described, bare)


def describe(logits: Array, tokens: Array, with_top: Array) -> Samples:
    """The log-probabilities of `tokens`, and if they are wanted, those of the likeliest tokens."""
    logprobs, shape = jax.nn.log_softmax(logits), (len(tokens), min(MAX_LOGPROBS, logits.shape[1]))
    nothing = [jnp.zeros(shape, jnp.float32), jnp.zeros(shape, jnp.int32)]
    top_logprobs, top_tokens = lax.cond(with_top, lambda: list(lax.top_k(logprobs, shape[1])), lambda: nothing)
    return Samples(tokens, logprobs[jnp.arange(len(tokens)), tokens], top_tokens, top_logprobs)


def _adjust(logits: Array, settings: Settings, adjustments: Adjustments) -> Array:
    seen, generated, repetition = adjustments.seen, adjustments.seen // 2, settings.repetition_penalty[:, None]
    x = logits + adjustments.bias
    x = jnp.where(seen == 0, x, jnp.where(x > 0, x / repetition, x * repetition))
    x -= settings.frequency_penalty[:, None] * generated + settings.presence_penalty[:, None] * (generated > 0)
    if adjustments.banned is not None:
        x = jnp.where(jnp.unpackbits(adjustments.banned, axis=1, count=x.shape[1], bitorder="little"), -jnp.inf, x)
    return jnp.where(settings.adjusted[:, None] > 0, x, logits)


def _perturb(logits: Array, positions: Array, settings: Settings, backend: Backend) -> Array:
    """Scores whose maximum is a sample (Gumbel's trick). Greedy rows keep their logits."""

    def noise(words: Array, position: Array) -> Array:
        key = jax.random.fold_in(jax.random.wrap_key_data(words, impl="threefry2x32"), position)
        return jax.random.gumbel(key, logits.shape[1:], jnp.float32)

    random = settings.temperature[:, None] > 0
    scaled = (logits - logits.max(axis=1, keepdims=True)) / jnp.where(random, settings.temperature[:, None], 1)
    is_allowed = allowed(jnp.exp(scaled), settings, backend)
    scores = jnp.where(is_allowed, scaled + jax.vmap(noise)(settings.key, positions), -jnp.inf)
    return jnp.where(random, scores, logits)


def allowed(weights: Array, settings: Settings, backend: Backend) -> Array:
    """Which tokens pass `min_p`, `top_k` and `top_p`, in that order. `weights` are probabilities over the largest."""

    def truncate(weights: Array, is_needed: Array, targets: Array, by_mass: bool) -> Array:
        def apply_threshold() -> Array:
            thresholds = find_threshold(weights, jnp.where(is_needed, targets, 0), by_mass=by_mass, backend=backend)
            return jnp.where(is_needed[:, None] & (weights < thresholds[:, None]), 0, weights)

        return lax.cond(is_needed.any(), apply_threshold, lambda: weights)

    weights = jnp.where(weights >= settings.min_p[:, None], weights, 0)
    weights = truncate(weights, settings.top_k > 0, settings.top_k, by_mass=False)
    needs_top_p = (settings.top_p < 1) & (settings.temperature > 0)
    return truncate(weights, needs_top_p, settings.top_p * weights.sum(axis=1), by_mass=True) > 0
