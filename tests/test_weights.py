"""`llm.model` is the one model that every method runs."""

import jax
import numpy as np
import pytest
from flax import nnx

import dsjax
from tests import tiny
from tests.conftest import SMALL
from tests.helpers import GREEDY, close

PROMPT = tiny.TOKENS[:192]  # three full chunks, so that one step size is compiled


@pytest.fixture(scope="module")
def loaded_llm(checkpoint):
    """Not the session's, since these tests change it."""
    return dsjax.load(checkpoint("v3"), **SMALL)


@pytest.fixture
def editable(loaded_llm):
    original = jax.tree.map(lambda x: jax.device_put(x, may_alias=False), loaded_llm.model)
    yield loaded_llm
    loaded_llm.model = original


def negate(model):
    return jax.tree.map(lambda x: -x, model)


def negate_in_place(llm):
    llm.model.norm.weight[...] *= -1


def assign_numpy_value(llm):
    llm.model.norm.weight.set_value(-np.asarray(llm.model.norm.weight[...]))


def update_state(llm):
    nnx.update(llm.model.norm, negate(nnx.state(llm.model.norm)))


def replace_module(llm):
    llm.model.norm = negate(llm.model.norm)


def replace_model(llm):
    llm.model = jax.tree.map(lambda x: x, llm.model)
    negate_in_place(llm)


def delete_buffers(model):
    """Has the effect of donating `model`, without a compilation."""
    for array in jax.tree.leaves(model):
        array.delete()


def compute_logprob(llm):
    [completion] = llm.generate([PROMPT], max_tokens=1, logprobs=0, **GREEDY)
    return completion.logprobs


@pytest.mark.parametrize("edit", [negate_in_place, assign_numpy_value, update_state, replace_module, replace_model])
def test_an_edit_applies_to_the_engine_without_compilation(editable, edit):
    expected, compilation_count = -editable.logits(PROMPT), editable.stats.compilations
    edit(editable)
    np.testing.assert_array_equal(editable.logits(PROMPT), expected)
    assert editable.generate([PROMPT], max_tokens=1, **GREEDY)[0].token_ids == [expected[-1].argmax()]
    assert editable.stats.compilations == compilation_count


def test_only_an_edit_drops_the_prefix_cache(editable):
    compute_logprob(editable)
    cached_token_count = editable.stats.reused_tokens + 128
    editable.generate([PROMPT], max_tokens=1)
    assert editable.stats.reused_tokens == cached_token_count
    negate_in_place(editable)
    editable.generate([PROMPT], max_tokens=1)
    assert editable.stats.reused_tokens == cached_token_count


def test_an_edit_applies_to_an_open_stream(llm):
    demo = llm("demo")
    [original] = demo.generate("Long ago", max_tokens=8, **GREEDY)
    stream = demo.stream("Long ago", max_tokens=8, **GREEDY)
    first_piece = next(stream)
    negate_in_place(demo)
    try:
        text = first_piece + "".join(stream)
        [expected] = demo.generate([original.prompt_token_ids + original.token_ids[:1]], max_tokens=7, **GREEDY)
    finally:
        negate_in_place(demo)
    assert text == first_piece + expected.text != original.text


def test_steps_do_not_flatten_the_model(llm, monkeypatch):
    demo, flatten, flattened_types = llm("demo"), jax.tree.flatten, []
    demo.generate("Long ago", max_tokens=20, **GREEDY)
    monkeypatch.setattr(jax.tree, "flatten", lambda tree: (flattened_types.append(type(tree)), flatten(tree))[1])
    assert list(demo.stream("Long ago", max_tokens=20, **GREEDY))
    assert flattened_types.count(type(demo.model)) == 1


def test_copies_of_the_model_can_be_donated(editable):
    expected = compute_logprob(editable)
    delete_buffers(dsjax.widen(editable.model))
    argument = jax.tree.map(lambda x: jax.device_put(x, may_alias=False), editable.model)
    editable.update_weights(argument)
    delete_buffers(argument)
    assert compute_logprob(editable) == expected
    with pytest.raises(dsjax.InputError, match="deleted by buffer donation"):
        editable.update_weights(argument)
    assert compute_logprob(editable) == expected


def test_a_donated_model_is_an_error_until_it_is_replaced(editable, checkpoint):
    expected = compute_logprob(editable)
    delete_buffers(editable.model)
    for method in (editable.logits, editable.capture):
        with pytest.raises(dsjax.InputError, match="deleted by buffer donation"):
            method(PROMPT)
    editable.update_weights(checkpoint("v3"))
    assert compute_logprob(editable) == expected


def test_edits_that_the_engine_cannot_run_are_rejected(editable):
    model = editable.model
    editable.model = model.replace_setup(prefill_chunk=8)
    with pytest.raises(dsjax.InputError, match="differ in their setup"):
        editable.logits(PROMPT)
    editable.model, model.norm.weight = model, nnx.Param(model.norm.weight[...])
    with pytest.raises(dsjax.InputError, match=r"norm\.weight was replaced"):
        editable.logits(PROMPT)


def test_methods_ignore_the_context_mesh(editable, checkpoint, tmp_path):
    expected = editable.logits(PROMPT)
    with jax.set_mesh(jax.make_mesh((2,), ("data",))):
        assert dsjax.load(checkpoint("v3"), **SMALL).mesh == editable.mesh
        dsjax.convert(checkpoint("v3"), tmp_path)
        editable.update_weights(tmp_path)
        np.testing.assert_array_equal(editable.logits(PROMPT), expected)
        assert jax.sharding.get_abstract_mesh().axis_names == ("data",)


@pytest.mark.full
@pytest.mark.parametrize("mesh", ["tp=1", "tp=2,ep=2"])
def test_structural_edits_recompile_and_agree_with_capture(checkpoint, mesh):
    with jax.set_mesh(jax.make_mesh((8,), ("data",))):
        llm = dsjax.load(checkpoint("v3"), mesh=mesh, **SMALL)
        original = llm.logits(PROMPT)
        close(llm.capture(PROMPT, "logits")["logits"], original)
    llm.model = jax.jit(lambda model: model, donate_argnums=0)(jax.jit(dsjax.widen)(llm.model))
    llm.model.norm.eps = 1.0
    assign_numpy_value(llm)
    close(llm.logits(PROMPT), llm.capture(PROMPT, "logits")["logits"])
    assert np.abs(llm.logits(PROMPT) + original).max() > 0.01
