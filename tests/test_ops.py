"""Each op's XLA implementation and CPU kernel against its reference, on seeded random shapes."""

import functools
import os
import platform
import subprocess
import sys

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from dsjax.cache.pools import Pages, cache_shapes
from dsjax.cache.size import CacheSize
from dsjax.checkpoint.quantize import to_fp4, to_fp8
from dsjax.ops.attention import NO_SINK, compute_sparse_attention
from dsjax.ops.dispatch import CPU, REFERENCE, XLA
from dsjax.ops.experts import Experts, apply_routed_experts
from dsjax.ops.formats import Rows, Weight
from dsjax.ops.indexer import select_top_k_indices
from dsjax.ops.linear import apply_linear
from dsjax.ops.rows import History, Recent
from tests import tiny
from tests.conftest import ROOT
from tests.helpers import close, kernels_in

TOLERANCE = {"float32": 2e-5, "bfloat16": 3e-2}
both_backends = pytest.mark.parametrize("backend", [XLA, CPU], ids=["xla", "kernel"])
both_dtypes = pytest.mark.parametrize("dtype", TOLERANCE)


def weights(rng, form, groups, rows, width):
    """A stack of packed matrices, and the floats that they stand for."""
    floats = rng.standard_normal((groups, rows, width), np.float32) / width**0.5
    if form == "f32":
        return Weight(floats), floats
    if form == "bf16":
        return Weight(floats.astype(ml_dtypes.bfloat16).view(np.uint16)), floats.astype(ml_dtypes.bfloat16).astype("f4")
    packed = [to_fp4(matrix) if form == "fp4" else to_fp8(matrix, np.float32) for matrix in floats]
    values, scales = map(np.stack, zip(*packed, strict=True))
    if form == "fp4":
        weight = Weight(values.view(np.uint8), scales.view(np.uint8))
    else:
        weight = Weight(values.view(np.int8), scales.repeat(16, axis=1)[:, : rows // 8])
    return weight, np.stack([tiny.widen(*pair) for pair in packed])


def run(op, expected_kernel, *operands, backend, **options):
    compiled = jax.jit(functools.partial(op, backend=backend, **options)).lower(*operands).compile()
    assert kernels_in(compiled) == ({expected_kernel} if backend == CPU else set())
    return np.asarray(compiled(*operands))


@both_backends
@both_dtypes
@pytest.mark.parametrize("form", ["fp8", "fp4", "bf16", "f32"])
def test_linear(form, dtype, backend):
    rng = np.random.default_rng(0)
    for tokens, groups, rows, width in [(1, 1, 136, 128), (7, 3, 8, 256), (9, 1, 264, 1152), (300, 2, 24, 128)]:
        weight, floats = weights(rng, form, groups, rows, width)
        x = rng.standard_normal((tokens, groups, width), np.float32).astype(dtype)
        x[tokens - tokens // 4 :] = 0  # padding
        out = run(apply_linear, "product", x, weight, backend=backend)
        close(out, np.einsum("tgk,gnk->tgn", x.astype("f4"), floats), TOLERANCE[dtype])


@pytest.mark.parametrize("form", ["fp8", "bf16"])
def test_large_matrices_without_the_kernel(form):
    rng = np.random.default_rng(6)
    weight, floats = weights(rng, form, 2, 1160, 1024)
    x = rng.standard_normal((3, 2, 1024), np.float32)
    close(run(apply_linear, "product", x, weight, backend=XLA), np.einsum("tgk,gnk->tgn", x, floats), 2e-5)
    first = jax.tree.map(lambda array: array[0], weight)
    close(run(apply_linear, "product", x[:, 0], first, backend=XLA), x[:, 0] @ floats[0].T, 2e-5)


@both_dtypes
@pytest.mark.parametrize("tokens", [8, 128], ids=["few", "many"])
def test_fp4_kernel_is_exact_at_every_exponent(dtype, tokens):
    """Zeros stay zeros, whatever their sign and scale. A scale whose byte is zero counts as zero."""
    exponents = np.resize(np.uint8([0, *range(2, 253)]), (256, 4))
    weight = Weight(np.resize(np.arange(16, dtype=np.uint8) * 17, (256, 64)), exponents)
    x = np.eye(128, dtype=np.float32)[:: 128 // tokens]
    out = run(apply_linear, "product", x.astype(dtype), weight, backend=CPU)
    np.testing.assert_array_equal(out, x @ np.asarray(weight.widen(np.float32)).T)


@both_backends
def test_every_fp8_and_fp4_code_has_its_published_value(backend):
    """With an E8M0 byte of 120 meaning 2**-7 (pitfall 21)."""
    codes, identity = np.arange(256, dtype=np.uint8), np.eye(128, dtype=np.float32)
    fp8 = np.resize(codes[codes % 128 != 127], (8, 128))
    out = run(apply_linear, "product", identity, Weight(fp8.view(np.int8), np.float32([[0.5]])), backend=backend)
    np.testing.assert_array_equal(out.T, fp8.view(ml_dtypes.float8_e4m3fn).astype(np.float32) / 2)
    fp4, table = np.resize(codes, (8, 64)), np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
    out = run(apply_linear, "product", identity, Weight(fp4, np.full((8, 4), 120, np.uint8)), backend=backend)
    np.testing.assert_array_equal(out.T, np.stack([table[fp4 & 15], table[fp4 >> 4]], -1).reshape(8, 128) / 128)


@both_backends
@both_dtypes
@pytest.mark.parametrize("form", ["fp8", "fp4"])
def test_experts(form, dtype, backend):
    """With the clamp active (pitfall 14), idle experts, choices that are elsewhere, and all tokens on one expert."""
    rng, limit = np.random.default_rng(1), 0.5
    stacks, (gate, up, down) = zip(
        *(weights(rng, form, 6, *s) for s in [(256, 128), (256, 128), (128, 256)]), strict=True
    )
    for chosen in (rng.integers(-2, 8, (1, 3)), rng.integers(-2, 8, (150, 3)), np.tile([4, -1, 6], (150, 1))):
        x, shares = rng.standard_normal((len(chosen), 128), np.float32).astype(dtype), rng.random(chosen.shape, "f4")
        expected = np.zeros(x.shape, np.float32)
        for (token, k), e in np.ndenumerate(chosen):
            if 0 <= e < 6:
                g, u = (
                    np.minimum(gate[e] @ x[token].astype("f4"), limit),
                    np.clip(up[e] @ x[token].astype("f4"), -limit, limit),
                )
                expected[token] += shares[token, k] * (down[e] @ (g / (1 + np.exp(-g)) * u))
        operands = x, chosen.astype(np.int32), shares, Experts(*stacks)
        close(run(apply_routed_experts, "product", *operands, limit=limit, backend=backend), expected, TOLERANCE[dtype])
    close(apply_routed_experts(*operands, limit=limit, backend=REFERENCE), expected, TOLERANCE[dtype])


def cached(floats, dtype, rotary=32):
    """Rows as a cache of this dtype stores them."""
    like = cache_shapes([{"pool": Pages(floats.shape[-1], rotary=rotary)}], CacheSize(1, 1, 1), jnp.dtype(dtype))
    rows = like.layers[0]["pool"].encode(jnp.asarray(floats, jnp.float32).reshape(-1, floats.shape[-1]))
    return rows.map(lambda part: part.reshape(*floats.shape[:-1], part.shape[-1]))


def history(rng, counts, width, dtype, **options):
    """Three requests on scattered pages. Page 0 belongs to nobody and holds NaN."""
    pool = rng.standard_normal((31, 32, width))
    pool[0] = np.nan
    table, slots = 1 + rng.permutation(30).reshape(3, 10), rng.integers(0, 3, len(counts))
    return History(cached(pool, dtype, **options), *(jnp.asarray(x, jnp.int32) for x in (table, slots, counts)))


@both_backends
@pytest.mark.parametrize(("dtype", "cache"), [("float32",) * 2, ("bfloat16",) * 2, ("bfloat16", "float8_e4m3fn")])
@pytest.mark.parametrize(
    ("tokens", "heads", "window", "picked"), [(1, 64, 16, True), (70, 5, 16, False), (9, 80, 0, True)]
)
def test_attention(tokens, heads, window, picked, dtype, cache, backend):
    rng = np.random.default_rng(2)
    counts = np.minimum(rng.integers(1, 400, tokens), 320) * (np.arange(tokens) != 3)
    rows, recent = history(rng, counts, 96, cache), None
    if picked:
        picks = [np.pad(rng.permutation(count)[:150], (0, max(0, 150 - count)), constant_values=-1) for count in counts]
        rows = rows.narrowed(jnp.int32(np.stack(picks)))
    if window:
        index = np.where(
            np.arange(window) >= rng.integers(0, window, (tokens, 1)),
            rng.integers(0, 40 + tokens, (tokens, window)),
            -1,
        )
        recent = Recent(*(cached(rng.standard_normal((size, 96)), cache) for size in (40, tokens)), jnp.int32(index))
    queries = jnp.asarray(rng.standard_normal((tokens, heads, 96)), dtype)
    sinks = jnp.float32(rng.standard_normal(heads) if window else np.full(heads, NO_SINK))
    options = {"scale": 0.2, "value_width": 96 if window else 64}
    out = run(compute_sparse_attention, "attention", queries, sinks, recent, rows, backend=backend, **options)
    close(
        out,
        np.float32(compute_sparse_attention(queries, sinks, recent, rows, backend=REFERENCE, **options)),
        TOLERANCE[dtype],
    )


@both_backends
@pytest.mark.parametrize(("dtype", "cache"), [("float32",) * 2, ("bfloat16",) * 2, ("bfloat16", "float8_e4m3fn")])
def test_indexer_around_top_k(dtype, cache, backend):
    """Pitfall 7: up to top-k every row is picked, and fillers are -1."""
    rng, counts = np.random.default_rng(3), [0, 1, 19, 20, 21, 320, *range(100, 140)]
    keys = history(rng, counts, 64, cache, rotary=0)
    queries = jnp.asarray(rng.standard_normal((len(counts), 20, 64)), dtype)
    shares = jnp.float32(rng.standard_normal((len(counts), 20)))
    picks = run(select_top_k_indices, "indexer", queries, shares, keys, top_k=20, backend=backend)
    np.testing.assert_array_equal(
        np.sort(picks), np.sort(select_top_k_indices(queries, shares, keys, top_k=20, backend=REFERENCE))
    )
    assert sorted(picks[2, :19]) == list(range(19))
    assert picks[2, 19] == -1


@both_backends
def test_indexer_ties_go_to_the_earliest_rows(backend):
    """Pitfall 8, over several tiles of keys, with zeros of both signs, and wherever the token stands in its batch."""
    pool = np.full((40, 128, 32), -1, np.float32)
    pool.reshape(-1, 32)[[4000, 4500]] = 1
    slots, counts = jnp.zeros(35, jnp.int32), jnp.full(35, 5000, jnp.int32)
    keys = History(Rows(jnp.asarray(pool)), jnp.arange(40, dtype=jnp.int32)[None], slots, counts)
    shares = jnp.float32(np.resize([[1, 1], [-1, -1], [2, -1]], (35, 2)))
    picks = run(select_top_k_indices, "indexer", jnp.ones((35, 2, 32)), shares, keys, top_k=6, backend=backend)
    for token, row in enumerate(picks):
        assert sorted(row) == ([0, 1, 2, 3, 4, 5] if token % 3 == 1 else [0, 1, 2, 3, 4000, 4500])


def test_fp8_rows_are_rounded_as_deepseek_rounds_them():
    x = np.random.default_rng(4).standard_normal((6, 512), np.float32) * np.float32([[1e-6, 1e-2, 1, 30, 1e3, 0]]).T
    x[2, 0], x[2, 1:64] = 448, 1  # a peak that needs no larger scale
    groups = x[:, :448].reshape(6, 7, 64)
    scale = 2 ** np.ceil(np.log2(np.maximum(np.abs(groups).max(-1, keepdims=True), 1e-4) / 448))
    rounded = ((groups / scale).astype(ml_dtypes.float8_e4m3fn).astype(np.float32) * scale).reshape(6, 448)
    rows = cached(x, "float8_e4m3fn", rotary=64)
    np.testing.assert_array_equal(
        rows.widen(jnp.float32), np.hstack([rounded, x[:, 448:].astype("bfloat16").astype("f4")])
    )
    assert sum(part.nbytes for part in rows) == 6 * (448 + 7 + 2 * 64)


def test_a_kernel_is_differentiated_through_its_reference():
    rng = np.random.default_rng(5)
    weight, floats = weights(rng, "fp8", 1, 8, 128)
    gradient = jax.grad(lambda x: apply_linear(x, weight, backend=CPU).sum())(jnp.ones((2, 1, 128)))
    close(gradient[0], floats.sum(axis=1), 1e-5)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 features")
@pytest.mark.parametrize("tests", ["bfloat16 and (fp4 or 70-5)", pytest.param("not without", marks=pytest.mark.full)])
def test_kernels_without_avx512(tests):
    features = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c"}
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", f"kernel and not avx512 and {tests}"]
    result = subprocess.run(command, cwd=ROOT, env=os.environ | features, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
