"""The models' mathematics, against transformers."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dsjax
from dsjax.analysis.random_weights import random_model
from dsjax.config import parse_config
from dsjax.model import rope
from dsjax.model.moe import Mlp, Router
from dsjax.ops.dispatch import XLA
from dsjax.ops.hyper_connection import Gate, Streams, mix_streams
from dsjax.ops.norm.reference import Norm, apply_rotation
from tests import tiny
from tests.conftest import SMALL
from tests.helpers import GREEDY, close, kernels_in


@pytest.mark.parametrize(("family", "kernels"), [*((f, "auto") for f in tiny.SETTINGS), ("v4", "xla"), ("glm", "xla")])
def test_logits_match_transformers(llm, family, kernels):
    """Pitfall 9 too: GLM's indexer rotates neighbours and V3.2's halves, and each matches its own reference."""
    model = llm(family) if kernels == "auto" else llm(family, kernels=kernels)
    close(model.logits(tiny.TOKENS[:256]), tiny.reference(family)["logits"][:256])
    expected = {"product", "attention"} | ({"indexer"} if family != "v3" else set())
    assert kernels_in(model.engine.runner.programs["step", 64]) == (expected if kernels == "auto" else set())


@pytest.mark.parametrize("family", ["v4", "glm"])
def test_greedy_tokens_match_transformers(llm, family):
    [out] = llm(family).generate([tiny.TOKENS[: tiny.GREEDY_FROM]], max_tokens=tiny.GREEDY_TOKENS, **GREEDY)
    assert out.token_ids == tiny.reference(family)["greedy"].tolist()


@pytest.mark.parametrize(
    "settings", [{"indexer_rope_interleave": True}, {"index_topk": 1024}], ids=["rotation", "dense"]
)
def test_the_selection_matters_only_past_top_k(checkpoint, tmp_path, settings):
    """Pitfalls 7 and 9: the references can tell another selection from the right one."""
    logits = dsjax.load(tiny.edited_copy(checkpoint("v3.2"), tmp_path, **settings), **SMALL).logits(tiny.TOKENS[:64])
    errors = np.abs(logits - tiny.reference("v3.2")["logits"][:64]).max(axis=1)
    assert errors[:24].max() < 1e-4 < 1e-2 < errors[24:28].max()


def test_shared_layers_have_no_indexer_and_no_keys(llm, checkpoint):
    """Pitfall 10. That they reuse the last selection is what the GLM reference checks."""
    assert {name.split(".")[2] for name in tiny.read_tensors(checkpoint("glm")) if "indexer" in name} == {"0", "2"}
    assert ["index" in needs for needs in llm("glm").model.cache_needs()] == [True, False, True, False]


def test_each_layer_has_its_own_rope(llm):
    """Pitfall 11."""
    plain, sparse, heavy = (block.attn.rope for block in llm("v4").model.layers)
    assert (plain.theta, plain.yarn) == (10000, None)
    assert sparse == heavy
    assert (sparse.theta, sparse.yarn.factor, sparse.magnitude) == (160000, 8, 1)
    assert llm("glm").model.config.rope.theta == 50000


@pytest.mark.parametrize("position", [257, 65_537, 1_048_575])
def test_rope_is_exact_at_far_positions(position):
    """Pitfall 12. A float32 product would be out by position * 6e-8; this is within a fiftieth of that."""
    settings = parse_config(tiny.SETTINGS["v4"]).compressed_rope
    rotation = rope.make_rotation(settings, jnp.int32([position]), 0)
    turned = apply_rotation(jnp.tile(jnp.bfloat16([1, 0]), (1, 16)), rotation).reshape(16, 2)
    angles = position * rope.frequencies(settings)
    close(turned, np.stack([np.cos(angles), np.sin(angles)], axis=1), 5e-7 + position * 1e-9)


def test_the_shared_expert_is_clamped():
    """Pitfall 14: the gate from above only, the other branch from both sides. `test_experts` has the routed."""
    mlp = Mlp(dataclasses.replace(parse_config(tiny.SETTINGS["v4"]), hidden=2), tiny.setup(), 1)
    for layer, value in ((mlp.w1, [[1, 0]]), (mlp.w3, [[0, 1]]), (mlp.w2, [[1], [0]])):
        layer.weight.set_value(jnp.float32(value))
    out = mlp(jnp.float32([[5, 5], [5, -5], [-5, 0.5]]), None, {})[:, 0]
    close(out, jax.nn.silu(jnp.float32([1, 1, -5])) * jnp.float32([1, -1, 0.5]), 1e-6)


def test_routing_is_exact_in_a_bf16_model(tmp_path):
    """Pitfall 15: biases that bf16 could not tell apart, and a table entry that it would round."""
    settings = tiny.SETTINGS["v4"] | {"n_routed_experts": 384, "moe_intermediate_size": 32, "num_hidden_layers": 2}

    def edit(tensors):
        tensors["layers.0.ffn.gate.tid2eid"][5] = [383, 257]
        tensors["layers.1.ffn.gate.bias"][:] = 7 + 0.001 * np.roll(np.arange(384), 100)

    source = tiny.write_checkpoint(settings, tmp_path / "random")
    hashed, scored = (
        block.ffn.gate for block in dsjax.load(tiny.edited_copy(source, tmp_path / "edited", edit)).model.layers
    )
    x, tokens = jnp.zeros((1, 128), jnp.bfloat16), jnp.int32([5])
    for router, expected in ((hashed, [383, 257]), (scored, [99, 98])):
        local = jax.tree.map(lambda x: jnp.asarray(np.asarray(x)), router)
        assert local.route(local(x), tokens)[0].tolist() == [expected]


def test_padding_is_routed_nowhere():
    """Pitfall 16."""
    router = Router(parse_config(tiny.SETTINGS["v4"]), tiny.setup(), hashed=True)
    router.tid2eid.set_value(jnp.tile(jnp.int32([3, 5]), (tiny.VOCAB, 1)))
    assert router.route(jnp.zeros((2, 8)), jnp.int32([-1, 7]))[0].tolist() == [[-1, -1], [3, 5]]


def test_streams_are_carried_from_row_to_column():
    """Pitfall 17. This mix is a cycle, so its transpose would turn the streams the other way."""
    logits = jnp.concatenate([jnp.zeros(4), jnp.full(4, -50.0), 50 * jnp.roll(jnp.eye(4), 1, axis=1).ravel()])[None]
    gate, streams = Gate(jnp.zeros((24, 4)), jnp.ones(3), logits[0]), Streams(jnp.arange(4.0).reshape(1, 4, 1))
    _, mixed = mix_streams(streams, gate, Norm(1, 1e-6), iterations=20, eps=1e-6, backend=XLA)
    close(mixed._replace(output=jnp.ones((1, 1))).merge().ravel(), [3, 0, 1, 2])


def test_the_gradient_matches_a_finite_difference():
    """The demo is trained through this."""
    model = random_model(parse_config(tiny.SETTINGS["v4"]).first(2), tiny.setup(backend=XLA), seed=0)
    tokens = np.int32([tiny.TOKENS[:12]])

    def loss(gain):
        changed = jax.tree.map(lambda x: x, model)
        weight = changed.layers[1].attn.compressor.wkv.weight
        weight.set_value(weight.get_value() + (gain - 1) * weight.get_value()[::-1])
        return dsjax.prefill(changed, dsjax.make_cache(changed, 1, 16), tokens)[0].sum()

    with jax.set_mesh(model.setup.layout.mesh):
        both = jax.jit(jax.value_and_grad(loss))
        slope = (both(1.005)[0] - both(0.995)[0]) / 0.01
        assert abs(slope) > 0.1
        np.testing.assert_allclose(both(1.0)[1], slope, rtol=2e-2)
