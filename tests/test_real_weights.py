"""Slices of the released DeepSeek-V4-Flash, with outputs computed independently, through every backend."""

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from dsjax.analysis.shapes import model_settings
from dsjax.config import parse_config
from dsjax.model.rope import make_rotation
from dsjax.ops.attention import compute_sparse_attention
from dsjax.ops.dispatch import CPU, XLA
from dsjax.ops.formats import Rows, Weight, from_e8m0, to_bits
from dsjax.ops.hyper_connection import Gate, Streams, mix_streams
from dsjax.ops.linear import apply_linear
from dsjax.ops.norm import Norm
from dsjax.ops.router import route_tokens
from dsjax.ops.rows import Recent
from tests.helpers import close

CONFIG = parse_config(model_settings("v4-flash"))
BFLOAT16_LIMIT = 2**-8  # the expected values are rounded to bf16, and so is one intermediate


@pytest.fixture(params=["cpu", "xla", pytest.param("gpu", marks=pytest.mark.gpu_compiler)])
def backend(request):
    return {"cpu": CPU, "xla": XLA}.get(request.param) or request.getfixturevalue("gpu")


@pytest.fixture(scope="module")
def real(shared):
    return np.load(shared / "real/v4-flash-0731.npz")


def compute_relative_error(actual, expected):
    return np.linalg.norm(np.float32(actual) - expected) / np.linalg.norm(expected)


def round_activations(x):
    """To E4M3 in groups of 128, as DeepSeek's code does before each quantized matmul."""
    groups = x.reshape(-1, 128)
    scales = 2 ** np.ceil(np.log2(np.maximum(np.abs(groups).max(axis=1, keepdims=True), 1e-4) / 448))
    return ((groups / scales).astype(ml_dtypes.float8_e4m3fn).astype(np.float32) * scales).reshape(x.shape)


@pytest.mark.parametrize("name", ["fp8", "fp4"])
def test_quantized_matmuls(real, backend, name):
    weight = Weight(real[f"{name}_weight"], real[f"{name}_scale"])
    if name == "fp8":
        weight = Weight(weight.values.view(np.int8), from_e8m0(jnp.asarray(weight.scales)))
    actual = apply_linear(jnp.bfloat16(round_activations(real[f"{name}_input"])), weight, backend=backend)
    np.testing.assert_array_equal(np.float32(actual.astype(jnp.bfloat16)), real[f"{name}_expected"])


def test_hyper_connection(real, backend):
    gate, streams = (
        Gate(real["mhc_fn"], real["mhc_scale"], real["mhc_base"]),
        Streams(jnp.bfloat16(real["mhc_residual"])),
    )
    x, mixed = mix_streams(streams, gate, Norm(4096, 1e-6), iterations=20, eps=1e-6, backend=backend)
    expected = real["mhc_expected_input"]
    assert compute_relative_error(x, expected / np.sqrt(np.mean(expected**2) + 1e-6)) < BFLOAT16_LIMIT
    streams = mixed._replace(output=jnp.asarray(real["mhc_sublayer_output"]))
    _, following = mix_streams(streams, gate, Norm(4096, 1e-6), iterations=20, eps=1e-6, backend=backend)
    assert compute_relative_error(following.previous, real["mhc_expected_residual"]) < BFLOAT16_LIMIT


def test_router(real, backend):
    weight = Weight(to_bits(jnp.bfloat16(real["router_weight"])))
    logits = apply_linear(jnp.bfloat16(real["router_input"]), weight, backend=backend)
    ids, weights = route_tokens(logits, jnp.int32([0]), real["router_bias"], None, config=CONFIG.moe, backend=backend)
    np.testing.assert_array_equal(ids, real["router_expected_ids"])
    close(weights, real["router_expected_weights"], 2e-6)


def test_attention(real, backend):
    entries = Rows(to_bits(jnp.bfloat16(real["attention_kv"])))
    recent = Recent(entries, entries, jnp.int32([[-1, 2], [0, 3]]))
    operands = jnp.bfloat16(real["attention_queries"]), real["attention_sinks"], recent, None
    rotation = make_rotation(CONFIG.rope, -jnp.arange(2), 448)
    actual = compute_sparse_attention(*operands, rotation, scale=512**-0.5, value_width=512, backend=backend)
    assert compute_relative_error(actual, real["attention_expected"]) < BFLOAT16_LIMIT
