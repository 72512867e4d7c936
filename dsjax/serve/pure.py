"""Generation as a pure function, with the whole loop on the device."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from dsjax.errors import InputError
from dsjax.model.transformer import Model
from dsjax.serve.options import SamplingOptions, sample_key
from dsjax.serve.programs import NEWEST, Row, State, run_step
from dsjax.serve.prompts import require_known
from dsjax.serve.sampling import NO_TOKEN, Adjustments, Samples, Settings, bias_row, sample
from dsjax.serve.steps import as_prompts, first_rows, is_valid, pad_rows, rank_cache, rank_prefill, require_model
from dsjax.serve.verify import UNUSED


class Generation(NamedTuple):
    """Row `i * n + j` is sample j of prompt i."""

    token_ids: Array  # [rows, max_tokens]: the new tokens, an end-of-sequence token included, then -1
    lengths: Array  # [rows]
    logprobs: Array | None = None  # [rows, max_tokens], if `logprobs` was given
    top_token_ids: Array | None = None  # [rows, max_tokens, logprobs]
    top_logprobs: Array | None = None


def generate(
    model: Model, tokens: ArrayLike, lengths: ArrayLike | None = None, key: Array | None = None, **options: Any
) -> Generation:
    """Continues right-padded `tokens` [batch, length]. Under `jax.jit`, bind the options with `functools.partial`.

    It takes the options of `LLM.generate`, apart from `stop`, `response_format` and `prompt_logprobs`. Sampling needs
    a `key` or a `seed`. A traced program cannot raise, so there a prompt that is empty or has an id outside the
    vocabulary gets no tokens.
    """
    require_model(model)
    if key is not None and jnp.ndim(key) == 0 and not jnp.issubdtype(jnp.asarray(key).dtype, jax.dtypes.prng_key):
        raise InputError("key must come from jax.random.key; for a number, use seed")
    sampling = SamplingOptions.of(model.config, options)
    tokens, lengths = as_prompts(tokens, lengths)
    if sampling.stop:
        raise InputError("stop strings need the tokenizer, which is not on the device; use llm.generate")
    if sampling.response_format or sampling.prompt_logprobs is not None:
        raise InputError("response_format and prompt_logprobs need the engine; use llm.generate")
    if key is None and sampling.seed is None and sampling.temperature > 0:
        raise InputError("sampling needs a key or a seed; pass temperature=0 for greedy decoding")
    if key is not None and sampling.seed is not None:
        raise InputError("pass a key or a seed, not both")
    if (longest := tokens.shape[1] + sampling.max_tokens) > model.config.max_positions:
        raise InputError(
            f"the prompts and max_tokens come to {longest} tokens; the model's limit is {model.config.max_positions}"
        )
    if not isinstance(tokens, jax.core.Tracer) and not isinstance(lengths, jax.core.Tracer):
        for row, length in zip(np.asarray(tokens).tolist(), np.asarray(lengths).tolist(), strict=True):
            if not 0 < length <= len(row):
                raise InputError(f"lengths must be from 1 to {len(row)}, not {length}")
            require_known(row[:length], model.config.vocab)

    rows = len(tokens) * sampling.n
    if key is None:
        keys = jnp.array([sample_key(sampling.seed or 0, row % sampling.n) for row in range(rows)], jnp.uint32)
    else:
        keys = jax.random.bits(key, (rows, 2), jnp.uint32)
    settings = Settings.of(sampling, (0, 0))._replace(key=keys)
    bias = bias_row(sampling, model.config.vocab) if sampling.adjusts_logits else None
    stop_ids = sampling.stop_ids(model.config)
    return _generate(model, tokens, lengths, settings, bias, sampling.max_tokens, stop_ids, sampling.logprobs)


@functools.partial(jax.jit, static_argnames=("max_tokens", "stop_ids", "logprobs"))
def _generate(
    model: Model,
    tokens: Array,
    lengths: Array,
    settings: Settings,
    bias: Array | None,
    max_tokens: int,
    stop_ids: tuple[int, ...],
    logprobs: int | None,
) -> Generation:
    layout, rows = model.setup.layout, len(settings.key)
    with layout.active():
        prompts = jax.tree.map(
            lambda x: x.repeat(rows // len(x), axis=0), pad_rows(model, (tokens, lengths), len(tokens))
        )
        settings = Settings._make([*(jnp.full(rows, value) for value in settings[:-1]), settings.key])
        by_row = (*prompts, settings, None if bias is None else jnp.tile(bias, (rows, 1)))
    loop = functools.partial(_rank_generate, max_tokens=max_tokens, stop_ids=stop_ids, logprobs=logprobs)
    return first_rows(model, model.on_ranks(loop, *pad_rows(model, by_row, rows + -rows % layout.spec.ranks)), rows)


class _Loop(NamedTuple):
    made: Array  # [rows]
    state: State  # a row that has ended has no pending token
    samples: Samples  # all so far, by [row, token]


def _rank_generate(
    model: Model,
    tokens: Array,
    lengths: Array,
    settings: Settings,
    bias: Array | None,
    *,
    max_tokens: int,
    stop_ids: tuple[int, ...],
    logprobs: int | None,
) -> Generation:
    rows, depths, vocab = jnp.arange(len(tokens)), jnp.arange(1 + model.setup.speculate), model.config.vocab
    prompt = jnp.where(jnp.arange(tokens.shape[1]) < lengths[:, None], tokens, vocab)
    seen = jnp.zeros((len(rows), vocab), jnp.int32).at[rows[:, None], prompt].set(1, mode="drop")
    adjustments = Adjustments(seen, jnp.zeros(seen.shape, "f4") if bias is None else bias)

    def take_in(loop: _Loop, new: Samples) -> _Loop:
        """Keeps each row's tokens as far as they stand, and as far as one that ends the row."""
        new = jax.tree.map(lambda x: x.reshape(len(rows), -1, *x.shape[1:]), new)
        stops = jnp.isin(new.tokens, np.array((*stop_ids, NO_TOKEN), np.int32))
        kept = (new.tokens >= 0) & (jnp.cumsum(stops, axis=1) == stops)
        places, made = (
            jnp.where(kept, loop.made[:, None] + depths[: kept.shape[1]], max_tokens),
            loop.made + kept.sum(1, dtype=jnp.int32),
        )
        new = new._replace(top_tokens=new.top_tokens[..., : top[2]], top_logprobs=new.top_logprobs[..., : top[2]])
        samples = jax.tree.map(lambda old, x: old.at[rows[:, None], places].set(x, mode="drop"), loop.samples, new)
        pending = jnp.where((stops.any(axis=1) | (made == max_tokens))[:, None], NO_TOKEN, loop.state.pending)
        return _Loop(made, loop.state._replace(pending=pending), samples)

    def advance(loop: _Loop) -> _Loop:
        slots = jnp.where(loop.made[:, None] + depths < max_tokens, rows[:, None], -1)
        columns = Row(NEWEST - depths, slot=slots, sampled=True)
        step = jnp.stack(jnp.broadcast_arrays(*columns), axis=-1).astype(jnp.int32)
        state, new, _ = run_step(model, loop.state, step.reshape(slots.size, -1), settings)
        ran = (slots >= 0) & (loop.state.pending != NO_TOKEN)
        return take_in(loop._replace(state=state), new._replace(tokens=jnp.where(ran.ravel(), new.tokens, UNUSED)))

    def unfinished(loop: _Loop) -> Array:
        return model.setup.layout.most(loop.state.pending.max()) != NO_TOKEN

    shape, top = (len(rows), max_tokens), (len(rows), max_tokens, min(logprobs or 0, vocab))
    nothing = Samples(
        jnp.full(shape, NO_TOKEN, "i4"), jnp.zeros(shape, "f4"), jnp.zeros(top, "i4"), jnp.zeros(top, "f4")
    )
    cache, none = rank_cache(model, len(rows), tokens.shape[1] + max_tokens), jnp.zeros_like(lengths)
    settings = settings._replace(limit=(lengths + max_tokens).astype(jnp.float32))
    if model.drafter:  # the drafter needs each token's successor, so a prompt's last token waits for the loop
        valid = is_valid(model, cache, tokens, lengths)
        pending = jnp.where(valid[:, None] & (depths == 0), tokens[rows, lengths - 1, None], NO_TOKEN)
        _, cache = rank_prefill(model, cache, tokens, jnp.where(valid, lengths - 1, 0), drafts=True)
        start = _Loop(none, State(cache, pending, adjustments), nothing)
    else:
        logits, cache = rank_prefill(model, cache, tokens, lengths)
        first = sample(logits, cache.lengths - 1, settings, lambda: adjustments, model.setup.backend)
        state = State(cache, first.tokens[:, None], adjustments.record(rows, first.tokens))
        start = take_in(_Loop(none, state, nothing), first)
    made, _, samples = lax.while_loop(unfinished, advance, start)
    return Generation(samples.tokens, made) if logprobs is None else _with_logprobs(samples, made)


def _with_logprobs(samples: Samples, made: Array) -> Generation:
    top_tokens = jnp.where((samples.tokens == NO_TOKEN)[..., None], NO_TOKEN, samples.top_tokens)
    return Generation(samples.tokens, made, samples.logprobs, top_tokens, samples.top_logprobs)
