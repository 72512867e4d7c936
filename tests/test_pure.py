"""`generate`, `prefill` and `decode` as pure functions."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dsjax
from tests import tiny
from tests.helpers import GREEDY, close


@pytest.mark.parametrize(("family", "mesh"), [("v4", "tp=1"), ("v3.2", "tp=2,ep=2")])
def test_generate_under_jit(llm, family, mesh):
    """Three rows do not divide among two ranks, and the last has an id that the model does not know (pitfall 16)."""
    tokens, lengths = np.int32([tiny.TOKENS[:130]] * 3), np.int32([tiny.GREEDY_FROM, 5, 9])
    tokens[0, tiny.GREEDY_FROM :], tokens[2, 3] = -1, tiny.VOCAB
    run = jax.jit(functools.partial(dsjax.generate, max_tokens=tiny.GREEDY_TOKENS, **GREEDY))
    arguments = llm(family, mesh=mesh).model, tokens, lengths, jax.random.key(0)
    compiled, reference = run.lower(*arguments).compile(), tiny.reference(family)
    assert "callback" not in compiled.as_text()
    result = compiled(*arguments)
    assert result.token_ids[0].tolist() == reference["greedy"].tolist()
    assert result.token_ids[1, 0] == reference["logits"][4].argmax()
    assert (result.lengths.tolist(), set(result.token_ids[2].tolist())) == ([16, 16, 0], {-1})


def test_generate_samples_as_the_engine_does(llm):
    penalties = {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "logit_bias": {1: 2.5}}
    options = {"max_tokens": 30, "seed": 3, "n": 3, "top_k": 20, "top_p": 0.9, "logprobs": 2} | penalties
    result = dsjax.generate(llm("v3").model, [tiny.TOKENS[:16]], **options)
    outs = llm("v3").generate([tiny.TOKENS[:16]], **options)
    assert "stop" in {out.finish_reason for out in outs}
    for row, out in enumerate(outs):
        length = len(out.token_ids)
        assert (result.lengths[row], result.token_ids[row].tolist()) == (length, out.token_ids + [-1] * (30 - length))
        close(
            result.logprobs[row, :length], [top[token] for token, top in zip(out.token_ids, out.logprobs, strict=True)]
        )
        assert set(result.top_token_ids[row, 0].tolist()) <= set(out.logprobs[0])


def test_keys_decide_the_samples(llm):
    run = functools.partial(dsjax.generate, llm("v3").model, np.full((2, 3), 5), max_tokens=8, ignore_eos=True)
    first, again, other = (
        run(key=key).token_ids.tolist() for key in (jax.random.key(0), jax.random.PRNGKey(0), jax.random.key(1))
    )
    assert first == again != other
    assert first[0] != first[1]


def test_a_hand_written_loop(llm):
    model, expected = llm("v3.2", mesh="tp=2,ep=2").model, tiny.reference("v3.2")["logits"]
    tokens, lengths = np.int32([tiny.TOKENS[:127]] * 3), np.int32([127, 30, 1])
    empty = dsjax.make_cache(model, 3, 128)
    logits, cache = dsjax.prefill(model, empty, tokens, lengths)
    close(logits, expected[lengths - 1])
    assert jax.tree.leaves(empty)[0].is_deleted()
    logits, cache = dsjax.decode(model, cache, np.int32(tiny.TOKENS)[lengths])
    close(logits, expected[lengths])
    # The first request is full and the second is skipped.
    logits, cache = dsjax.decode(model, cache, [5, -1, int(tiny.TOKENS[2])])
    assert jnp.isnan(logits[:2]).all()
    close(logits[2], expected[2])
    assert cache.lengths.tolist()[:3] == [128, 31, 3]
    # Ids too large for int32 do not wrap into the vocabulary.
    logits, cache = dsjax.decode(model, cache, np.int64([2**32 + 5] * 3))
    again, cache = dsjax.prefill(model, cache, np.full((3, 127), 2**32 + 5), lengths)
    assert np.isnan([logits, again]).all()
    with pytest.raises(dsjax.InputError, match=r"such as llm\.model"):
        dsjax.decode(llm("v3"), cache, [5])


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (([1, 2],), GREEDY, r"shape \[batch, length\]"),
        (([[1.0]],), GREEDY, "must be integers"),
        (([[1, 2]], [3]), GREEDY, "lengths must be from 1 to 2"),
        (([[1, tiny.VOCAB]],), GREEDY, "outside the vocabulary"),
        ((np.int64([[2**32 + 5]]),), GREEDY, "outside the vocabulary"),
        (([[1, 2], [3]],), GREEDY, "rows of one length"),
        (([[1]], None, 0), {}, "key must come from"),
        (([[1]],), {}, "needs a key or a seed"),
        (([[1]],), {"stop": "x"}, "stop strings"),
        (([[1]],), GREEDY | {"max_tokens": 1024}, "limit is 1024"),
    ],
)
def test_mistakes_are_named(llm, arguments, options, message):
    with pytest.raises(dsjax.InputError, match=message):
        dsjax.generate(llm("v3").model, *arguments, **options)
