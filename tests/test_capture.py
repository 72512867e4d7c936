"""Intermediates, gradients, and the forms of attention."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dsjax
from dsjax.ops.attention import compute_sparse_attention
from dsjax.ops.dispatch import REFERENCE, XLA
from dsjax.ops.formats import Rows, Weight
from dsjax.ops.mla import compute_latent_attention
from dsjax.ops.rows import History
from tests import tiny
from tests.helpers import close

TOKENS = np.int32(tiny.TOKENS[:48])


@pytest.mark.parametrize(("family", "selected", "routed"), [("v4", [1], [0, 1, 2]), ("glm", [0, 1, 2, 3], [3])])
def test_what_is_captured(llm, family, selected, routed):
    found = llm(family).capture(tiny.TOKENS[:100])
    close(found["logits"], tiny.reference(family)["logits"][:100])
    assert (list(found["selected"]), list(found["experts"])) == (selected, routed)
    ratio, most = (4, 8) if family == "v4" else (1, 24)
    counts = (found["selected"][selected[0]] >= 0).sum(axis=1)
    np.testing.assert_array_equal(counts, np.minimum(np.arange(1, 101) // ratio, most))
    close(found["expert_weights"][routed[0]].sum(axis=1), np.full(100, 1.5))
    with pytest.raises(dsjax.InputError, match="cannot capture 'attention'"):
        llm(family).capture([5], "attention")


def test_a_batch_on_a_mesh(llm):
    tokens = np.stack([TOKENS, TOKENS, np.full(48, tiny.VOCAB)])
    found = dsjax.capture(llm("glm", mesh="tp=2,ep=2").model, tokens, [48, 5, 3], ["logits", "experts"])
    logits, experts = np.asarray(found["logits"]), np.asarray(found["experts"][3])
    close(logits[0], tiny.reference("glm")["logits"][:48])
    close(logits[1], logits[0] * (np.arange(48) < 5)[:, None])
    assert np.isnan(logits[2]).all()
    assert (experts >= 0).all(axis=2).sum(axis=1).tolist() == [48, 5, 0]


def test_what_is_not_asked_for_is_not_computed(llm):
    def kernels(name):
        compiled = jax.jit(lambda model: dsjax.capture(model, TOKENS[None], names=name)[name][0]).lower(
            llm("glm").model
        )
        return compiled.compile().as_text().count("custom_call_target")

    assert kernels("selected") < kernels("residual") < kernels("logits") / 3


def last_logit(model):
    return dsjax.capture(model, TOKENS[None], names="logits")["logits"][0, -1, 7]


@pytest.mark.parametrize("family", ["v4", pytest.param("glm", marks=pytest.mark.full)])
def test_gradients_match_differences(llm, family):
    """In a weight that reaches the output only through the cache."""
    model = dsjax.widen(llm(family).model)
    weight = model.layers[0].attn.wkv if family == "v4" else model.layers[0].attn.wkv_a

    def moved(step):
        leaves, tree = jax.tree.flatten(model)
        change = step * np.random.default_rng(0).normal(size=weight.shape).astype("f4")
        return last_logit(
            jax.tree.unflatten(tree, [x + change if x is weight.weight.get_value() else x for x in leaves])
        )

    close(moved(0.0), tiny.reference(family)["logits"][47, 7])
    assert float(jax.grad(moved)(0.0)) == pytest.approx(float(moved(1e-4) - moved(-1e-4)) / 2e-4, rel=2e-2)


@pytest.mark.parametrize(
    "options", [{"dtype": "bfloat16"}, pytest.param({"mesh": "tp=2,ep=2"}, marks=pytest.mark.full)]
)
def test_gradients_through_packed_weights_and_a_rounded_cache(llm, options):
    def gradient(model):
        with jax.set_mesh(model.setup.layout.mesh):
            return np.asarray(jax.grad(last_logit, allow_int=True)(model).layers[0].attn.kv_norm.weight.get_value())

    actual, expected = gradient(llm("v3", **options).model), gradient(llm("v3").model)
    assert np.linalg.norm(actual - expected) < (0.1 if "dtype" in options else 1e-4) * np.linalg.norm(expected)


def test_a_gradient_is_never_silently_zero(llm):
    def through_the_cache(model):
        return dsjax.prefill(model, dsjax.make_cache(model, 1, 48), TOKENS[None])[0].sum()

    with pytest.raises(dsjax.InputError, match="rounded cache"):
        jax.grad(through_the_cache, allow_int=True)(llm("v3", dtype="bfloat16").model)


def history_of(rng, tokens, depth, requests, top_k):
    """Rows that no token may see are NaN."""
    pool = np.full((2, 512, 96), np.nan, np.float32)
    pool[:, : depth + tokens] = rng.normal(size=(2, depth + tokens, 96))
    seen = np.int32([*range(depth + 1, depth + tokens - 2), 0, 0, 0])
    slots = np.int32(np.arange(tokens) * requests // tokens)
    history = History(Rows(pool.reshape(8, 128, 96)), np.arange(8, dtype="i4").reshape(2, 4), slots, seen)
    picks = [np.append(rng.permutation(count), [-1] * top_k)[:top_k] for count in seen]
    return jax.tree.map(jnp.asarray, history.narrowed(np.int32(picks)) if top_k else history)


@pytest.mark.parametrize("form", ["auto", "gathered", "masked", "expanded"])
@pytest.mark.parametrize("top_k", [0, 40])
def test_the_forms_of_attention_agree(form, top_k):
    rng = np.random.default_rng(top_k)
    queries = np.float32(rng.normal(size=(100, 4, 64)))
    weights = [Weight(np.float32(rng.normal(size=shape)) / 8) for shape in ((4, 64, 32), (4, 32, 64))]
    for depth, requests in ((0, 1), (30, 1), (400, 1), (200, 2)):
        operands = queries, *weights, history_of(rng, 100, depth, requests, top_k)
        actual = compute_latent_attention(*operands, scale=0.1, backend=XLA, form=form)
        close(actual, compute_latent_attention(*operands, scale=0.1, backend=REFERENCE), 1e-5)


@pytest.mark.parametrize(("depth", "requests", "taken"), [(0, 1, True), (400, 1, False), (0, 2, False)])
def test_the_form_follows_the_shape(monkeypatch, depth, requests, taken):
    """Sharing rows pays for one request's prompt, while most of its rows are picked."""
    rng, used = np.random.default_rng(0), []
    history, gather = history_of(rng, 100, depth, requests, 90), History.gather

    def spying(self, *arguments, **options):
        jax.debug.callback(lambda: used.append(self.mask is not None))
        return gather(self, *arguments, **options)

    monkeypatch.setattr(History, "gather", spying)
    attend = compute_sparse_attention.__wrapped__
    jax.block_until_ready(
        attend(jnp.ones((100, 32, 96)), jnp.zeros(32), None, history, scale=1, value_width=64, backend=XLA)
    )
    assert used[0] == taken
