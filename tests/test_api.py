"""The loaded model, as a notebook uses it."""

import re
import shutil

import jax
import numpy as np
import pytest
from tqdm import tqdm

import dsjax
from dsjax.checkpoint.source import DEMO, Source
from tests import tiny
from tests.conftest import SMALL
from tests.helpers import GREEDY, assert_idle, close

PROMPT = "Once upon a time"


def test_the_demo_is_a_small_v4_with_every_kind_of_attention(llm):
    assert sum(file.stat().length for file in DEMO.iterdir()) <= 5_000_000
    assert (llm("demo").model.config.model_type, set(llm("demo").model.config.ratios)) == ("deepseek_v4", {0, 4, 128})


def test_the_demo_tells_a_story(llm):
    [out] = llm("demo").generate(PROMPT, temperature=0)
    assert re.fullmatch(r", (there was )?a \w+ \w+ named \w+.* never forgot that [a-z ]+\.", out.text)
    assert (out.finish_reason, out.token_ids[-1], out.logprobs) == ("stop", 1, None)


def test_stream_and_stop_strings(llm):
    demo = llm("demo")
    [whole] = demo.generate(PROMPT, seed=1)
    pieces = list(demo.stream(PROMPT, seed=1))
    assert (len(pieces) > 20, "".join(pieces)) == (True, whole.text)
    [cut] = demo.generate(PROMPT, seed=1, stop="ry day")
    assert (cut.text, cut.finish_reason) == (whole.text[: whole.text.index("ry day")], "stop")
    assert "".join(demo.stream(PROMPT, seed=1, stop="ry day")) == cut.text


def test_text_and_ids_in_one_call_with_options_of_their_own(llm):
    demo = llm("demo")
    prompts, own = (
        [PROMPT, demo.tokenizer.encode(PROMPT), PROMPT],
        [{"max_tokens": 3}, {"max_tokens": None}, {"n": 2, "temperature": 5}],
    )
    short, long, *samples = demo.generate(prompts, per_prompt=own, max_tokens=9, **GREEDY)
    assert len(long.token_ids) == 9
    assert (short.token_ids, short.finish_reason) == (long.token_ids[:3], "length")
    assert len({tuple(out.token_ids) for out in (long, *samples)}) == 3
    assert demo.generate([]) == []


def test_logprobs_and_scores_agree_with_logits(llm):
    model, prompt = llm("v4"), tiny.TOKENS[:60]
    [out] = model.generate([prompt], max_tokens=10, logprobs=3, seed=0, temperature=2, ignore_eos=True)
    tokens = prompt + out.token_ids
    expected = np.asarray(jax.nn.log_softmax(model.logits(tokens)))
    close(model.score([tokens])[0], expected[np.arange(69), tokens[1:]])
    for token, top, row in zip(out.token_ids, out.logprobs, expected[59:], strict=False):
        assert (next(iter(top)), set(top)) == (token, {token, *np.argsort(-row)[:3]})
        close(list(top.values()), row[list(top)])
    assert out.text == ""


def test_generation_ends_at_max_context(llm):
    [out] = llm("glm").generate([[5] * 509], max_tokens=10**12, **GREEDY)
    assert (len(out.token_ids), out.finish_reason) == (3, "length")


@pytest.mark.parametrize(
    ("prompts", "message"),
    [
        ([[]], "empty"),
        ([[3], [-1]], "token id -1 is outside"),
        ([[tiny.VOCAB]], f"token id {tiny.VOCAB} is outside"),
        ([[1.5]], "whole number"),
        ([1, 2], "list of prompts"),
        ([None], "a prompt must be"),
        ("text", "no tokenizer.json"),
        ([[5] * 512], "512 tokens, but max_context leaves room for 511"),
    ],
)
def test_a_bad_prompt_is_refused_before_anything_runs(llm, prompts, message):
    """Pitfalls 16 and 30."""
    steps = llm("v4").stats.steps
    with pytest.raises(dsjax.InputError, match=message):
        llm("v4").generate(prompts)
    assert llm("v4").stats.steps == steps
    assert_idle(llm("v4"))


@pytest.mark.parametrize(
    ("text", "message"), [("\ud800", "not valid Unicode"), ("a" * 10**7, "characters")], ids=["surrogate", "huge"]
)
def test_bad_text(llm, text, message):
    with pytest.raises(dsjax.InputError, match=message):
        llm("demo").generate(text)


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "float16"},
        {"dtype": np.dtype("float32")},
        {"cache_dtype": "int8"},
        {"kernels": "fast"},
        {"layers": 9},
        {"prefill_chunk": 0},
        {"max_context": 10**7},
        {"max_requests": -1},
        {"cache_tokens": 128, "max_context": 256},
    ],
    ids=str,
)
def test_a_bad_load_option_is_named(options):
    with pytest.raises(dsjax.InputError, match=next(iter(options))):
        dsjax.load("demo", **options)


def test_the_defaults_fit():
    demo = dsjax.load()
    assert (demo.mesh, demo.max_context) == ("tp=1", 4096)
    assert dsjax.load(cache_tokens=300).max_context == 384
    with pytest.raises(dsjax.CapacityError, match="1,000,000,000 tokens of cache"):
        dsjax.load(cache_tokens=10**9, dtype="float32", max_requests=10**5)


def test_damaged_weights_are_an_error_and_not_a_token(checkpoint, tmp_path):
    folder = tiny.edited_copy(checkpoint("v3"), tmp_path, lambda t: t["model.embed_tokens.weight"][9].fill(np.nan))
    model = dsjax.load(folder, **SMALL)
    with pytest.raises(dsjax.ComputationError, match="not finite"):
        model.generate([[9]])
    assert model.generate([tiny.TOKENS[:1]], max_tokens=1, **GREEDY)[0].token_ids == [
        tiny.reference("v3")["logits"][0].argmax()
    ]


@pytest.mark.parametrize("family", ["v4", "glm"])
def test_an_fp8_cache(llm, family):
    """It is smaller, close to the exact result, and rounds the same rows whichever form of the ops reads it."""
    models = [llm(family, cache_dtype="fp8", kernels=kernels) for kernels in ("auto", "xla")]
    kernel, portable = (model.logits(tiny.TOKENS[:256]) for model in models)
    assert np.median(np.abs(kernel - portable).max(axis=1)) < 1e-3
    assert 1e-3 < np.median(np.abs(kernel - tiny.reference(family)["logits"][:256])[:24]) < 0.05
    rows = models[0].engine.runner.state.cache.layers[0]["window" if family == "v4" else "latent"]
    assert sum(part[0, 0].nbytes for part in rows) == 64 + 1 + 2 * 32


def test_no_clock_is_drawn_over_streamed_text(capsys, monkeypatch):
    demo = dsjax.load("demo", max_context=128)
    monkeypatch.setattr("dsjax.progress.tqdm", lambda **options: tqdm(**options | {"delay": 0}))
    stream = demo.stream(PROMPT, max_tokens=4, **GREEDY)
    next(stream)
    assert "Compiling" in capsys.readouterr().err
    compilations = demo.stats.compilations
    assert list(stream)
    assert (demo.stats.compilations, capsys.readouterr().err) == (compilations + 1, "")


def test_a_tokenizer_may_have_a_byte_order_mark(tmp_path):
    file = shutil.copytree(DEMO, tmp_path / "demo") / "tokenizer.json"
    file.write_text(file.read_text(encoding="utf-8"), encoding="utf-8-sig")
    assert Source.find(file.parent).tokenizer().encode(PROMPT) == Source(DEMO).tokenizer().encode(PROMPT)


def test_mistakes_in_a_checkpoints_name_and_template(tmp_path):
    with pytest.raises(dsjax.CheckpointError, match="v4-flash is a preset"):
        dsjax.load("v4-flash")
    (shutil.copytree(DEMO, tmp_path / "demo") / "chat_template.jinja").write_text("{{ messages }}", encoding="utf-16")
    with pytest.raises(dsjax.CheckpointError, match=r"chat_template\.jinja is not UTF-8"):
        dsjax.load(tmp_path / "demo")
