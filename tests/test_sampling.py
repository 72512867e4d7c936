import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dsjax
from dsjax.config import parse_config
from dsjax.ops.dispatch import XLA
from dsjax.serve.options import SamplingOptions, sample_key
from dsjax.serve.sampling import NO_TOKEN, Adjustments, Settings, allowed, bias_row, sample
from tests import tiny
from tests.helpers import close

CONFIG = parse_config(tiny.SETTINGS["v4"])


def settings_of(options):
    rows = [Settings.of(SamplingOptions(**own), sample_key(0, row)) for row, own in enumerate(options)]
    return jax.tree.map(lambda *values: np.stack(values), *rows)


@jax.jit
def draw(logits, settings, adjustments):
    return sample(logits, jnp.arange(len(logits)), settings, lambda: adjustments, XLA)


def plain(rows, vocab):
    return Adjustments(np.zeros((rows, vocab), np.int32), np.zeros((rows, vocab), np.float32))


def filtered(probabilities, top_k=0, top_p=1.0, min_p=0.0):
    """The distribution after each filter, by sorting."""
    order = np.argsort(-probabilities)
    kept = np.where(probabilities[order] >= min_p * probabilities.max(), probabilities[order], 0)
    kept[top_k or len(kept) :] = 0
    kept[np.cumsum(kept) - kept >= top_p * kept.sum()] = 0
    return (kept / kept.sum())[np.argsort(order)]


def test_filters_match_sorting():
    rng = np.random.default_rng(0)
    choices = {"top_k": [0, 1, 7, 10**6], "top_p": [1.0, 1e-6, 0.5, 0.95], "min_p": [0.0, 0.02, 1.0]}
    options = [{name: values[rng.integers(len(values))] for name, values in choices.items()} for _ in range(200)]
    weights = np.exp(2 * rng.standard_normal((200, 300)))
    weights /= weights.max(axis=1, keepdims=True)
    expected = [filtered(row, **own) > 0 for row, own in zip(weights, options, strict=True)]
    np.testing.assert_array_equal(
        jax.jit(allowed, static_argnums=2)(np.float32(weights), settings_of(options), XLA), expected
    )


@pytest.mark.parametrize("options", [{}, {"top_k": 4}, {"top_p": 0.8, "min_p": 0.1}])
def test_samples_follow_the_distribution(options):
    rows, logits = 8000, np.float32([0, 1, -1, 2, 0.5, -3, 1.5, -0.5])
    samples = draw(np.tile(logits, (rows, 1)), settings_of([options | {"temperature": 1.5}] * rows), plain(rows, 8))
    counts, expected = np.bincount(samples.tokens, minlength=8), rows * filtered(np.exp(logits / 1.5), **options)
    assert not counts[expected == 0].any()
    assert ((counts - expected)[expected > 0] ** 2 / expected[expected > 0]).sum() < 24.3  # chi-squared, 7 dof, 0.1%


@pytest.mark.parametrize(
    ("options", "winner"),
    [
        ({}, 0),
        ({"temperature": 1e-30}, 0),
        ({"frequency_penalty": 0.3}, 1),
        ({"presence_penalty": 0.3}, 0),
        ({"presence_penalty": 0.6}, 1),
        ({"repetition_penalty": 2.0}, 2),
        ({"logit_bias": {3: 9.0}}, 3),
        ({"logit_bias": {0: -np.inf}}, 1),
    ],
)
def test_penalties_and_bias(options, winner):
    """Token 0 was generated twice, and token 1 is in the prompt, which only the repetition penalty counts."""
    logits = np.float32([[4, 3.5, 3, -4]])
    adjustments = Adjustments(np.int32([[4, 1, 0, 0]]), bias_row(SamplingOptions(**options), 4)[None])
    samples = draw(logits, settings_of([{"temperature": 0, "logprobs": 2} | options]), adjustments)
    assert (samples.tokens[0], samples.top_tokens[0, :2].tolist()) == (winner, [0, 1])
    close(samples.logprobs, jax.nn.log_softmax(logits)[:, winner], 1e-6)


def test_a_broken_row_gives_no_token_and_spoils_no_other():
    logits = np.float32([[0, np.nan, 0, 0], [0, 0, 50, 0]])
    assert draw(logits, settings_of([{"top_p": 0.9}] * 2), plain(2, 4)).tokens.tolist() == [NO_TOKEN, 2]


@pytest.mark.parametrize(
    "options",
    [
        {"max_tokens": 0},
        {"max_tokens": 1.5},
        {"temperature": -1},
        {"temperature": float("nan")},
        {"temperature": "1"},
        {"top_k": -2},
        {"top_p": 0},
        {"min_p": 2},
        {"seed": 0.5},
        {"n": True},
        {"stop": [""]},
        {"stop": 3},
        {"ignore_eos": "no"},
        {"logprobs": 21},
        {"logit_bias": {tiny.VOCAB: 1}},
        {"logit_bias": {"x": 1}},
        {"logit_bias": {1: float("inf")}},
        {"presence_penalty": 3},
        {"repetition_penalty": 0},
        {"max_new_tokens": 5},
    ],
    ids=str,
)
def test_a_bad_option_is_named(options):
    with pytest.raises(dsjax.InputError, match=next(iter(options))):
        SamplingOptions.of(CONFIG, options)


def test_defaults_come_from_the_checkpoint():
    config = parse_config(tiny.SETTINGS["glm"], {"top_p": 0.95, "temperature": 0.6, "eos_token_id": [7, 9]})
    options = SamplingOptions.of(config, {"temperature": 0, "top_p": None})
    assert (options.temperature, options.top_p, config.eos_ids) == (0, 0.95, (1, 7, 9))
