"""Drafts change how many steps a request takes, and nothing else."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dsjax
from dsjax.serve.options import SamplingOptions
from dsjax.serve.verify import Runs
from tests import tiny
from tests.conftest import SMALL
from tests.helpers import GREEDY, assert_idle, close

TOKENS, FULL = tiny.TOKENS, pytest.mark.full
FEW = {token: -math.inf for token in range(tiny.VOCAB) if token not in (5, 6, 7)}  # so that random drafts often stand
OPTIONS = [
    GREEDY,
    {"seed": 1, "temperature": 3.0, "top_k": 40, "top_p": 0.9, "min_p": 0.01},
    {"seed": 2, "temperature": 2.0, "logit_bias": FEW, "frequency_penalty": 0.5, "presence_penalty": 1.0, "n": 2},
    {"logit_bias": FEW, "repetition_penalty": 1.5, **GREEDY},
]


def plain(llm, family):
    return llm(family.partition("+")[0])


def assert_same(outs, expected):
    assert [(o.token_ids, o.finish_reason) for o in outs] == [(o.token_ids, o.finish_reason) for o in expected]
    for out, other in zip(outs, expected, strict=True):
        close(*([value for top in completion.logprobs for value in top.values()] for completion in (out, other)))


def run_with_drafts(model, prompts, truths, accepts, **options):
    """Replaces the drafts on the device: `accepts(request, position)` are right, and the next is wrong."""
    engine, rounds = model.engine, set()
    requests = [r for p in prompts for r in engine.intake.samplings(p, SamplingOptions.of(model.model.config, options))]
    with engine.running(requests):
        while not all(request.done for request in requests):
            engine.step()
            state = engine.runner.state
            pending, lengths = np.array(state.pending), np.asarray(state.cache.lengths)
            for number, request in enumerate(requests):
                if request.rank >= 0 and pending[request.slot, 0] >= 0:
                    at = lengths[request.slot] + 1
                    drafts, right = np.resize(truths[number][at:] or [0], pending.shape[1]), accepts(number, at)
                    drafts[right] = (drafts[right] + 1) % tiny.VOCAB
                    pending[request.slot, 1:] = drafts[:-1]
                    rounds.add((int(at), right))
            engine.runner.state = state._replace(pending=jax.device_put(pending, state.pending.sharding))
    return [request.completion() for request in requests], rounds


@pytest.mark.parametrize(
    ("family", "drafts"),
    [
        ("v4+dspark", 5),
        ("glm+mtp", 2),
        *(pytest.param(f, k, marks=FULL) for f in ("v4+mtp", "v3.2+mtp", "v3+mtp") for k in (1, 3, 5)),
    ],
)
def test_every_accept_count_at_every_place(llm, family, drafts):
    """Pitfall 18. Position 128 ends a page and both kinds of group, and the rings wrap at 120 and 136.

    Four requests of one batch accept different counts, and each count starts at each position around there.
    """
    model, options, seen = llm(family, speculate=drafts), {"max_tokens": 30, "logprobs": 5, **GREEDY}, set()
    for first in range(0, drafts + 1, 4):
        prompts = [TOKENS[: 112 + (first + shift) % (drafts + 1)] for shift in range(4)]
        expected = plain(llm, family).generate(prompts, **options)
        truths = [out.prompt_token_ids + out.token_ids for out in expected]
        for turn in range(drafts + 1):
            counts = [(turn + number) % (drafts + 1) for number in range(4)]
            for shift in range(drafts + 1):

                def accepts(number, at, counts=counts, shift=shift):
                    return counts[number] if at >= 119 + shift else 0

                outs, rounds = run_with_drafts(model, prompts, truths, accepts, **options)
                assert_same(outs, expected)
                seen |= rounds
    assert seen >= set(itertools.product(range(119, 138), range(drafts + 1)))
    assert_idle(model)


def test_right_drafts_save_steps_and_are_counted(llm):
    model = llm("v4+dspark", speculate=5)
    [expected], before = plain(llm, "v4").generate([TOKENS[:9]], max_tokens=41, **GREEDY), model.stats
    run_with_drafts(model, [TOKENS[:9]], [TOKENS[:9] + expected.token_ids], lambda *_: 3, max_tokens=41, **GREEDY)
    accepted = np.subtract(model.stats.accepted, before.accepted).tolist()
    assert accepted[2:] == [9, 0, 0]  # the last rounds are shorter, since no draft may pass `max_tokens`
    assert model.stats.generated_tokens - before.generated_tokens == 41
    assert model.stats.steps - before.steps < 16


def test_an_end_inside_an_accepted_run(checkpoint, llm, tmp_path):
    """Pitfall 19: the run also reaches `max_tokens`."""
    [free] = plain(llm, "v4").generate([TOKENS[:9]], max_tokens=6, **GREEDY)
    end = free.token_ids[3]
    model = dsjax.load(tiny.edited_copy(checkpoint("v4+dspark"), tmp_path, eos_token_id=end), speculate=5, **SMALL)
    [out], _ = run_with_drafts(
        model, [TOKENS[:9]], [TOKENS[:9] + free.token_ids], lambda *_: 5, max_tokens=6, temperature=0
    )
    assert (out.token_ids, out.finish_reason, model.stats.generated_tokens) == (free.token_ids[:4], "stop", 4)
    assert model.stats.drafted == [1, 1, 0, 0, 0]
    assert_idle(model)


@pytest.mark.parametrize(
    ("family", "drafts", "mesh"),
    [
        ("v4+dspark", 5, None),
        ("glm+mtp", 2, None),
        ("v4+mtp", 2, "tp=2,ep=2"),
        *(pytest.param(f, 3, mesh, marks=FULL) for f in tiny.DRAFTING for mesh in ("tp=4", "ep=4", "dp=2,tp=2,ep=2")),
    ],
)
def test_its_own_drafts_change_nothing(llm, family, drafts, mesh):
    """More requests than slots, in a pool that they outgrow, with shared prefixes and every sampling option."""
    model = llm(family, speculate=drafts, **{"mesh": mesh} if mesh else {})
    prompts, before = [TOKENS[:length] for length in (250, 1, 256, 127, 129, 251, 128, 252)], model.stats
    options = {"per_prompt": OPTIONS * 2, "max_tokens": 20, "logprobs": 2}
    assert_same(model.generate(prompts, **options), plain(llm, family).generate(prompts, **options))
    assert sum(model.stats.accepted) > sum(before.accepted)
    assert model.stats.reused_tokens > before.reused_tokens
    assert_idle(model)


def test_a_shared_prefix_leaves_the_drafts_as_they_were(llm):
    """The drafter's last row of a prefix depends on the token after it, which differs here."""
    model, options = llm("glm+mtp", speculate=2), {"max_tokens": 40, **OPTIONS[3]}

    def accepted(prompt):
        before = model.stats.accepted
        model.generate([prompt], **options)
        return np.subtract(model.stats.accepted, before).tolist()

    model.engine.restart()
    cold = accepted([*TOKENS[:128], 5])
    model.engine.restart()
    accepted([*TOKENS[:128], 9])
    assert accepted([*TOKENS[:128], 5]) == cold != [0, 0]


@pytest.mark.parametrize(
    ("family", "drafts", "mesh"),
    [
        ("glm+mtp", 2, None),
        pytest.param("v4+dspark", 5, None, marks=FULL),
        pytest.param("v4+mtp", 2, "tp=2,ep=2", marks=FULL),
    ],
)
def test_the_pure_generate(llm, family, drafts, mesh):
    model, lengths = llm(family, speculate=drafts, **{"mesh": mesh} if mesh else {}).model, [120, 1, 70]
    options = OPTIONS[2] | {"max_tokens": 20, "logprobs": 0, "logit_bias": FEW | {1: -7.0}}
    result = dsjax.generate(model, [TOKENS[:120]] * 3, lengths, **options)
    expected = plain(llm, family).generate([TOKENS[:length] for length in lengths], **options)
    assert {out.finish_reason for out in expected} == {"stop", "length"}
    for row, out in enumerate(expected):
        assert result.token_ids[row].tolist() == out.token_ids + [-1] * (20 - int(result.lengths[row]))
        close(result.logprobs[row, : len(out.token_ids)], [next(iter(top.values())) for top in out.logprobs])


@pytest.mark.parametrize("drafts", [pytest.param(1, marks=FULL), 2, pytest.param(4, marks=FULL)])
def test_with_streamed_experts(llm, drafts):
    """Pitfall 23, with a cache of one expert."""
    model = llm("v4+mtp", speculate=drafts, expert_cache=(cap := 3 * (128 * 64 + 128 * 4)))
    options = {"max_tokens": 20, "logprobs": 0, **OPTIONS[3]}
    assert_same(model.generate([TOKENS[:120]], **options), plain(llm, "v4").generate([TOKENS[:120]], **options))
    assert model._weights.cache.nbytes <= cap
    assert sum(model.stats.accepted) > 0


@pytest.mark.parametrize("broken", [False, True])
def test_the_sampled_distribution(checkpoint, llm, monkeypatch, broken):
    """Chi-squared over the 27 ways to draw three of three tokens, against the model's own logits."""
    if broken:  # takes every draft, and samples only the last token of a round
        judge = Runs.judge

        def credulous(runs, sampled):
            return judge(runs, jnp.where(jnp.roll(runs.depths, -1) > 0, jnp.roll(runs.tokens, -1), sampled))

        monkeypatch.setattr(Runs, "judge", credulous)
    model = dsjax.load(checkpoint("glm+mtp"), speculate=2, **SMALL) if broken else llm("glm+mtp", speculate=2)
    prompt, count, chosen = TOKENS[:5], 1200, [5, 6, 7]
    outs = model.generate(
        [prompt], n=count, seed=0, max_tokens=3, temperature=2.0, logit_bias=FEW, frequency_penalty=1.0
    )
    statistic = 0
    for tokens in map(list, itertools.product(chosen, repeat=3)):
        logits = plain(llm, "glm").logits(prompt + tokens)[4:7, chosen]
        penalties = np.array([[tokens[:step].count(token) for token in chosen] for step in range(3)])
        chances = jax.nn.softmax((logits - penalties) / 2)[np.arange(3), np.subtract(tokens, 5)]
        expected = count * float(chances.prod())
        statistic += (sum(out.token_ids == tokens for out in outs) - expected) ** 2 / expected
    assert (statistic > 54.05) == broken  # what one sound run in a thousand would pass, at 26 degrees of freedom


@pytest.mark.parametrize(
    ("family", "settings", "options", "cause"),
    [
        ("v4", {}, {}, "saved without them"),
        ("glm", {"num_nextn_predict_layers": 0}, {}, "lists none"),
        ("v4+dspark", {"dspark_block_size": None}, {}, "holds a DSpark drafter"),
        ("v4+mtp", tiny.DRAFTING["v4+dspark"], {}, "describes DSpark"),
        ("v4+dspark", {}, {"speculate": 6}, "5 tokens at most"),
        ("v4+mtp", {}, {"speculate": 8}, "from 0 to 7"),
        ("v4+mtp", {}, {"layers": 2}, "needs the whole model"),
    ],
)
def test_a_drafter_that_is_not_there(checkpoint, tmp_path, family, settings, options, cause):
    """Pitfall 20."""
    with pytest.raises(dsjax.DsjaxError, match=cause):
        dsjax.load(tiny.edited_copy(checkpoint(family), tmp_path, **settings), **{"speculate": 1} | options)
