"""Whatever else the engine is doing, a request gets the tokens that it would get alone."""

import random
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

from dsjax.serve.options import SamplingOptions
from dsjax.text.stream import TextStream
from tests import tiny
from tests.helpers import GREEDY, assert_idle, close

both_families = pytest.mark.parametrize("family", ["v4", "glm"])
TOKENS = tiny.TOKENS


def fresh(length, seed):
    return np.random.default_rng(seed).integers(2, tiny.VOCAB, length).tolist()


def start(model, prompt, **options):
    requests = model.engine.intake.samplings(prompt, SamplingOptions.of(model.model.config, options))
    model.engine.add(requests)
    return requests


def forget(model):
    """Empties the prefix cache, so that the next request runs cold."""
    model.engine.restart()


def alone(model, prompt, **options):
    """With `n`, the samples are run one after another."""
    outs = []
    for request in model.engine.intake.samplings(prompt, SamplingOptions.of(model.model.config, options)):
        forget(model)
        with model.engine.running([request]):
            while not request.done:
                model.engine.step()
        outs.append(request.completion())
    return outs


def assert_same(outs, expected):
    for out, solo in zip(outs, expected, strict=True):
        assert (out.token_ids, out.finish_reason) == (solo.token_ids, solo.finish_reason)
        for top, solo_top in zip(out.logprobs or [], solo.logprobs or [], strict=True):
            close(list(top.values()), list(solo_top.values()))


@both_families
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(1, 7))])
def test_random_traffic_in_a_tight_pool(llm, family, seed):
    """Pitfalls 30 and 31: arrivals, lengths, options, shared prefixes and cancellations are all random.

    Before adding a seed, note that rounding may flip a near-tie. With seed 7, two of GLM's indexer scores
    of 41.6 are 1.5e-5 apart, which moves one log-probability and no token.
    """
    model, rng, jobs = llm(family), random.Random(seed), []
    pick, before = rng.choice, model.stats
    # Together these outgrow the pool, so that there is preemption whatever the seed.
    long = {"max_tokens": 135, "logprobs": 0} | GREEDY
    growing = [
        (prompt, long, start(model, prompt, **long)) for prompt in (fresh(250, 50 + 3 * seed + i) for i in range(3))
    ]
    for index in range(30):
        prompt = fresh(256, pick([1, 2]))[: pick([0, 128, 250, 256])] + fresh(pick([0, 1, 5, 120]), 10 + index) or [5]
        options = {"max_tokens": pick([1, 10, 40, 135]), "seed": index, "n": pick([1, 1, 3]), "logprobs": 0}
        options |= pick(
            [{}, GREEDY, {"top_p": 0.8, "ignore_eos": True}, {"frequency_penalty": 0.5, "logit_bias": {7: 1}}]
        )
        jobs.append((prompt, options, start(model, prompt, **options)))
        for _ in range(pick([0, 1, 8])):
            model.engine.step()
        if rng.random() < 0.2:
            model.engine.cancel(jobs.pop(rng.randrange(len(jobs)))[2])
    jobs += growing
    while not all(request.done for *_, requests in jobs for request in requests):
        model.engine.step()
    assert_idle(model)
    assert model.stats.preemptions > before.preemptions
    assert model.stats.reused_tokens > before.reused_tokens
    for prompt, options, requests in jobs:
        assert_same([request.completion() for request in requests], alone(model, prompt, **options))


@both_families
@pytest.mark.parametrize(("donor", "length", "reused"), [(300, 290, 256), (256, 256, 255), (200, 131, 128)])
def test_a_prefix_hit_gives_the_reference_logits(llm, family, donor, length, reused):
    """Pitfall 4: after the donor has finished, and again as samples that fork in the middle of a page."""
    model, expected = llm(family), jax.nn.log_softmax(tiny.reference(family)["logits"][length - 1])
    forget(model)
    model.generate([TOKENS[:donor]], max_tokens=20, **GREEDY)
    before = model.stats
    outs = model.generate([TOKENS[:length]], max_tokens=6, n=3, seed=0, logprobs=5, ignore_eos=True)
    assert model.stats.prompt_tokens - before.prompt_tokens == length - reused + 2
    for out in outs:
        close(list(out.logprobs[0].values()), expected[np.array(list(out.logprobs[0]))])
    assert_same(outs, alone(model, TOKENS[:length], max_tokens=6, n=3, seed=0, logprobs=5, ignore_eos=True))


def test_requests_on_several_ranks(llm):
    prompts, options = [TOKENS[:length] for length in (130, 140, 3, 200, 140, 64)], {"max_tokens": 5, "seed": 1, "n": 2}
    options |= {"repetition_penalty": 1.5}
    model = llm("glm", mesh="dp=2,tp=2,ep=2")
    assert_same(model.generate(prompts, **options), llm("glm").generate(prompts, **options))
    assert_idle(model)


@pytest.mark.parametrize("steps", [0, 1, 8], ids=["queued", "between-chunks", "decoding"])
def test_cancelling_stops_the_work_and_frees_everything(llm, steps):
    """Pitfall 29."""
    model = llm("v4")
    requests = start(model, fresh(200, 100 + steps), n=2, **GREEDY)
    for _ in range(steps):
        model.engine.step()
    model.engine.cancel(requests)
    before = model.stats
    assert (model.engine.step(), model.engine.step(), model.stats) == ([], [], before)
    assert_idle(model)


def test_closing_a_stream_cancels_it(llm):
    """Pitfall 29."""
    stream = llm("demo").stream("Once upon a time")
    next(stream)
    stream.close()
    assert_idle(llm("demo"))


def test_a_stream_that_is_collected_during_a_step(llm, monkeypatch):
    demo = llm("demo")
    [expected], stream, run = demo.generate("Long ago", seed=2), demo.stream("Once"), demo.engine.runner.run
    next(stream)
    monkeypatch.setattr(demo.engine.runner, "run", lambda order: (stream.close(), run(order))[1])
    assert demo.generate("Long ago", seed=2) == [expected]
    assert_idle(demo)


@pytest.mark.parametrize("moment", ["cache-donated", "token-half-taken"])
def test_ctrl_c(llm, monkeypatch, moment):
    """The interrupted call frees its own requests, and a stream that was open goes on unchanged."""
    demo = llm("demo")
    [expected], stream = demo.generate("Long ago", seed=2), demo.stream("Long ago", seed=2)
    owner, name = (demo.engine.runner, "_call") if moment == "cache-donated" else (TextStream, "_extend")
    pieces, call = [next(stream) for _ in range(5)], getattr(owner, name)

    def interrupted(*arguments):
        patch.undo()
        if owner is not TextStream:
            call(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(owner, name, interrupted)
        with pytest.raises(KeyboardInterrupt):
            demo.generate(["Once"] * 9)
    assert "".join([*pieces, *stream]) == expected.text
    assert_idle(demo)


def test_threads_share_one_engine(llm):
    def tokens(seed):
        return llm("glm").generate([fresh(20, seed)], max_tokens=20, seed=seed)[0].token_ids

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(tokens, range(6))) == list(map(tokens, range(6)))


def test_nothing_compiles_after_warm_up(llm):
    """Pitfall 27."""
    model, compiled = llm("v4"), []
    model.warm_up()

    def listen(event, duration, **_):
        compiled.extend([event] * ("compile" in event))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        for count, options in enumerate([{}, {"n": 3}, {"logprobs": 7}, {"presence_penalty": 1}, {"top_k": 3}], 1):
            model.generate(
                [fresh(13 * count * size, size) for size in range(1, count + 1)], max_tokens=count, **options
            )
            model.score([fresh(9 * count, 0)])
            model.logits(fresh(count, 0))
        assert compiled == []
        jax.jit(lambda x: x + 1)(1)
        assert compiled
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
