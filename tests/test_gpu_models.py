"""Whole models through the GPU kernels, in Triton's interpreter, or with `--gpu` on the attached GPU."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

import dsjax
from dsjax.analysis.random_weights import fill_randomly
from dsjax.analysis.shapes import model_settings, shaped_model
from dsjax.model.layers import Setup
from dsjax.ops.dispatch import XLA
from dsjax.sharding.spec import parse_mesh
from tests.helpers import GREEDY, get_gpu_kernel_names

pytestmark = pytest.mark.gpu_compiler
COMMON_KERNELS = {"linear", "norm", "attention", "merge_splits", "index_scores", "index_top_k", "router", "threshold"}
COMMON_KERNELS |= {"experts", "sort_assignments"}
KERNELS = {
    "tiny-v4": COMMON_KERNELS | {"stream_gate", "stream_mix", "compressor", "cache_write"},
    "tiny-glm": COMMON_KERNELS,
}
# The tokens pass the window and both top-k. Every token takes all experts, so that rounding cannot change a route.
SETTINGS = {
    "tiny-v4": {"sliding_window": 16, "index_topk": 8, "moe_intermediate_size": 128, "o_groups": 2},
    "tiny-glm": {"index_topk": 32, "index_n_heads": 16},
}
COMMON_SETTINGS = {"n_routed_experts": 2, "num_experts_per_tok": 2, "num_nextn_predict_layers": 1}


def build_model(preset, backend, mesh="tp=1", **options):
    setup = dataclasses.replace(Setup.of(parse_mesh(mesh), jax.devices(), prefill_chunk=64, **options), backend=backend)
    return fill_randomly(shaped_model(model_settings(preset) | SETTINGS[preset] | COMMON_SETTINGS, setup))


@pytest.mark.parametrize(
    ("preset", "prompt_length", "options"),
    [
        ("tiny-v4", 38, {}),
        ("tiny-glm", 38, {}),
        *(
            pytest.param(preset, length, options, marks=pytest.mark.full)
            for preset in KERNELS
            for length, options in [
                (126, {}),
                (38, {"cache_dtype": "fp8"}),
                (38, {"speculate": 2}),
                (38, {"mesh": "tp=2"}),
            ]
        ),
    ],
)
def test_generate_matches_xla(gpu, preset, prompt_length, options):
    """The XLA implementations score the same tokens. The kernels must be as close to float32 as those are in bf16."""
    if parse_mesh(options.get("mesh", "tp=1")).devices > jax.device_count():
        pytest.skip("needs two devices")
    model = build_model(preset, gpu, **options)
    prompt = np.random.default_rng(0).integers(0, model.config.vocab, (1, prompt_length), np.int32)
    generate = jax.jit(functools.partial(dsjax.generate, max_tokens=4, logprobs=20, **GREEDY))
    compiled = generate.lower(model, prompt).compile()
    assert get_gpu_kernel_names(compiled) | {"merge_splits"} == KERNELS[preset]
    result = jax.tree.map(np.asarray, compiled(model, prompt))

    def compute_logprobs(model):
        logits = np.asarray(dsjax.capture(model, np.hstack([prompt, result.token_ids]), names="logits")["logits"])
        return np.take_along_axis(
            np.asarray(jax.nn.log_softmax(logits[:, prompt_length - 1 : -1])), result.top_token_ids, 2
        )

    expected = compute_logprobs(model.replace_setup(backend=XLA))
    exact = compute_logprobs(model.replace_setup(backend=XLA, dtype=np.dtype("f4"), cache_dtype=np.dtype("f4")))
    rounding_error = np.abs(expected - exact).mean()
    print(rounding_error, np.abs(result.top_logprobs - exact).mean(), np.abs(result.top_logprobs - expected).mean())
    assert np.abs(result.top_logprobs - exact).mean() <= 1.5 * rounding_error
    assert np.abs(result.top_logprobs - expected).mean() <= 1.5 * rounding_error
