"""Each GPU kernel against its reference, in Triton's interpreter, or with `--gpu` on the attached GPU."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from dsjax.config import MoeConfig, Rope
from dsjax.model.rope import make_rotation
from dsjax.ops import noise
from dsjax.ops.attention import NO_SINK, compute_sparse_attention
from dsjax.ops.cache_write import EntryWrite, write_entries
from dsjax.ops.compressor import compress_entries
from dsjax.ops.dispatch import REFERENCE, XLA
from dsjax.ops.experts import Experts, apply_routed_experts
from dsjax.ops.formats import Rows, Weight
from dsjax.ops.hyper_connection import Gate, Streams, mix_streams
from dsjax.ops.indexer import select_top_k_indices
from dsjax.ops.linear import Projection, apply_linear, project
from dsjax.ops.mla import compute_latent_attention
from dsjax.ops.norm import Norm, VectorTransform, transform_vectors
from dsjax.ops.router import route_tokens
from dsjax.ops.rows import History, Recent
from dsjax.ops.sampling import find_threshold
from tests.helpers import close, get_gpu_kernel_names
from tests.test_ops import cached

pytestmark = pytest.mark.gpu_compiler
CACHE_DTYPES = ["bfloat16", "float8_e4m3fn"]
ROPE = Rope(width=64, theta=10000.0)


def run_kernels(op, backend, expected_kernels, *operands, **options):
    compiled = jax.jit(functools.partial(op, backend=backend, **options)).lower(*operands).compile()
    assert get_gpu_kernel_names(compiled) == set(expected_kernels.split())
    return jax.block_until_ready(compiled(*operands))


def run_both(op, backend, expected_kernels, *operands, **options):
    """Returns the kernels' result and the reference's."""
    return run_kernels(op, backend, expected_kernels, *operands, **options), op(*operands, backend=REFERENCE, **options)


def assert_relative_error(actual, expected, limit):
    for x, y in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        assert np.linalg.norm(np.float32(x) - np.float32(y)) <= limit * np.linalg.norm(np.float32(y))


def with_block_sizes(backend, prefix, **sizes):
    entries = {name: dict(old) | sizes for name, old in backend.gpu.table if name.startswith(prefix)}
    return dataclasses.replace(backend, gpu=backend.gpu.replace_entries(entries))


def make_weight(seed, weight_format, *shape, scale_block=(128, 128)):
    *groups, rows, width = shape
    types = {
        "bf16": [(shape, "u2")],
        "fp8": [(shape, "i1"), ((*groups, rows // scale_block[0], width // scale_block[1]), "f4")],
        "fp4": [((*groups, rows, width // 2), "u1"), ((*groups, rows, width // 32), "u1")],
    }
    return noise.weight(seed, Weight(*(jax.ShapeDtypeStruct(*each) for each in types[weight_format])))


def make_history(rng, counts, width, cache_dtype, rotary=64, page_size=32):
    """Three requests on scattered pages. Every entry that no token may read is NaN."""
    slots, page_count = np.arange(len(counts)) % 3, -(-max(counts) // page_size)
    table = 1 + rng.permutation(3 * page_count).reshape(3, page_count)
    entries = np.full((3 * page_count + 1, page_size, width), np.nan)
    for slot in range(3):
        indices = np.arange(max(np.array(counts)[slots == slot], default=0))
        entries[table[slot, indices // page_size], indices % page_size] = rng.standard_normal((len(indices), width))
    return History(cached(entries, cache_dtype, rotary), *(jnp.int32(x) for x in (table, slots, counts)))


def select_randomly(rng, history, top_k):
    picks = [np.append(rng.permutation(count), [-1] * top_k)[:top_k] for count in history.seen.tolist()]
    return history.narrowed(jnp.int32(np.stack(picks)))


@pytest.mark.parametrize("token_count", [1, 19, 70])
def test_projections_of_mixed_formats_share_a_launch(gpu, token_count):
    """With a partial block of rows, scale blocks that a shard has cut, and a clamp that is active."""
    weights = [make_weight(2 * seed, "fp8", 128, 256) for seed in range(2)]
    projections = (
        Projection((make_weight(4, "fp8", 96, 256, scale_block=(32, 32)), make_weight(6, "bf16", 24, 256))),
        Projection(tuple(weights), is_swiglu=True, swiglu_limit=0.5),
        Projection((make_weight(8, "fp4", 40, 256),), is_needed=jnp.bool_(True)),
    )
    x = noise.floats(9, (token_count, 256), jnp.bfloat16)
    expected = project(x.astype(jnp.float32), *projections, backend=REFERENCE)
    assert_relative_error(run_kernels(project, gpu, "linear", x, *projections), expected, 1e-5)


def test_a_projection_that_is_not_needed_leaves_the_others_intact(gpu):
    weight, x = make_weight(0, "fp8", 128, 128), noise.floats(2, (3, 128), jnp.bfloat16)
    projections = Projection((weight,), is_needed=jnp.bool_(False)), Projection((weight,))
    expected = apply_linear(x.astype(jnp.float32), weight, backend=REFERENCE)
    assert_relative_error(run_kernels(project, gpu, "linear", x, *projections)[1], expected, 1e-5)


@pytest.mark.parametrize("split_k", [1, 4])
def test_every_fp8_and_fp4_code_is_exact(gpu, split_k):
    """Pitfall 21. FP4 is exact for scales from 2**-61 to 2**65, and a larger one gives no finite result."""
    backend, identity = with_block_sizes(gpu, "linear", split_k=split_k, block_bytes=32), jnp.eye(256, dtype="bfloat16")
    codes = np.arange(256, dtype=np.uint8)
    fp8 = np.resize(codes[codes % 128 != 127], (16, 256))
    actual = run_kernels(apply_linear, backend, "linear", identity, Weight(fp8.view(np.int8), np.float32([[0.5, 0.5]])))
    np.testing.assert_array_equal(actual.T, fp8.view(ml_dtypes.float8_e4m3fn).astype(np.float32) / 2)
    exponents = np.resize(np.arange(66, 193, dtype=np.uint8), (32, 8))
    exponents[-1] = 193
    fp4 = Weight(np.resize(codes, (32, 128)), exponents)
    actual = run_kernels(apply_linear, backend, "linear", identity, fp4)
    np.testing.assert_array_equal(actual.T[:-1], fp4.widen(jnp.float32)[:-1])
    assert not np.isfinite(actual.T[-1]).any()


ROUTINGS = {
    "one token": [[12, -1, 10]],
    "no local expert": [[14, 9]] * 6,
    "empty experts": [[13, 10], [17, 13], [10, -1], [13, 11], [3, 10]],
    "all on one expert": [[11]] * 37,
    "full and half tiles": [[10, 12]] * 140 + [[13, 10]] * 70,
}


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("weight_format", ["fp4", "fp8", pytest.param("bf16", marks=pytest.mark.full)])
def test_experts(gpu, weight_format, routing):
    """Pitfalls 14 and 25. This device has experts 10 to 13."""
    ids = jnp.int32(ROUTINGS[routing])
    shapes = (4, 256, 128), (4, 256, 128), (4, 128, 256)
    experts = Experts(*(make_weight(2 * seed, weight_format, *shape) for seed, shape in enumerate(shapes)))
    operands = noise.floats(7, (len(ids), 128), jnp.bfloat16), ids, noise.floats(8, ids.shape), experts, 10
    kernels = "experts" if len(ids) == 1 else "experts sort_assignments"
    assert_relative_error(*run_both(apply_routed_experts, gpu, kernels, *operands, limit=0.5), 1e-2)


@pytest.mark.parametrize(("assignment_count", "expert_count"), [(7, 12), (200, 12), (5000, 3)])
def test_tiles_hold_every_local_assignment_once(gpu, assignment_count, expert_count):
    from dsjax.ops.experts.gpu import sort_assignments

    sort = jax.jit(lambda ids: sort_assignments(ids, jnp.int32(2), expert_count, 16, gpu.gpu))
    for seed in range(5):
        ids = np.random.default_rng(seed).integers(-1, 4 + 3 * seed, assignment_count, np.int32)
        order, *tiles = map(np.asarray, sort(ids))
        pairs = [(e, a) for e, start, count in zip(*tiles, strict=True) for a in order[start:][: max(count, 0)]]
        assert pairs == sorted((e - 2, a) for a, e in enumerate(ids) if 2 <= e < 2 + expert_count)
        assert tiles[2].max() <= 16


@pytest.mark.parametrize("cache_dtype", CACHE_DTYPES)
@pytest.mark.parametrize(
    ("counts", "head_count", "width", "window", "top_k"),
    [
        ([300], 8, 256, 128, 150),
        ([0, 1, 64, 65, 200], 16, 128, 37, None),
        ([0, *range(30, 66)], 64, 128, 16, 40),
        ([250, 0], 8, 192, 0, 150),
    ],
    ids=["one token", "all entries", "prefill", "mla"],
)
def test_attention(gpu, counts, head_count, width, window, top_k, cache_dtype):
    """Pitfall 6: unused entries are NaN. One token's entries are split among programs."""
    rng, token_count = np.random.default_rng(0), len(counts)
    history, recent, rotation = make_history(rng, counts, width, cache_dtype), None, None
    history, sinks = select_randomly(rng, history, top_k) if top_k else history, jnp.full(head_count, NO_SINK)
    if window:
        sources = np.where(rng.random((token_count, window)) < 0.2, -1, rng.integers(1, 40 + token_count, (1, window)))
        ring, fresh = np.float32(rng.standard_normal((40, width))), rng.standard_normal((token_count, width))
        ring[0] = np.nan
        recent = Recent(cached(ring, cache_dtype, 64), cached(fresh, cache_dtype, 64), jnp.int32(sources))
        rotation, sinks = make_rotation(ROPE, -jnp.int32(counts), width - 64), 3 * noise.floats(1, (head_count,))
    operands = noise.floats(2, (token_count, head_count, width), jnp.bfloat16), sinks, recent, history, rotation
    options = {"scale": 0.2, "value_width": width if window else 128, "return_lse": True}
    backend = with_block_sizes(gpu, "attention", programs_per_multiprocessor=1)
    backend = dataclasses.replace(backend, gpu=dataclasses.replace(backend.gpu, multiprocessor_count=4))
    kernels = "attention merge_splits" if token_count <= 2 else "attention"
    actual, expected = run_both(compute_sparse_attention, backend, kernels, *operands, **options)
    for output, lse in (actual, compute_sparse_attention(*operands, backend=XLA, **options)):
        assert_relative_error(output, expected[0], 1e-2)
        np.testing.assert_allclose(lse, expected[1], rtol=1e-5)


def test_latent_attention_reads_both_parts_of_the_queries_in_place(gpu):
    rng = np.random.default_rng(1)
    history = select_randomly(rng, make_history(rng, [100, 7], 192, "bfloat16"), 48)
    to_keys = make_weight(0, "fp8", 8, 128, 192, scale_block=(128, 64))
    to_values = make_weight(2, "fp8", 8, 64, 128, scale_block=(64, 128))
    operands = noise.floats(4, (2, 8, 256), jnp.bfloat16), to_keys, to_values, history
    backend = with_block_sizes(gpu, "attention", block_entries=64)
    assert_relative_error(*run_both(compute_latent_attention, backend, "linear attention", *operands, scale=0.1), 1e-2)


def select_sorted(gpu, queries, weights, keys, top_k):
    """The block of scores is the smallest, so that the candidates are reduced several times."""
    backend = with_block_sizes(gpu, "indexer", block_scores=64, block_keys=64)
    kernels = "index_top_k" if len(queries) > 128 else "index_scores index_top_k"
    return map(np.sort, run_both(select_top_k_indices, backend, kernels, queries, weights, keys, top_k=top_k))


@pytest.mark.parametrize("cache_dtype", CACHE_DTYPES)
@pytest.mark.parametrize("padding", [0, 130], ids=["split", "fused"])
def test_indexer_around_top_k(gpu, padding, cache_dtype):
    """Pitfalls 6 and 7."""
    counts = [1, 19, 20, 21, 64, 65, 128, *[0] * padding, 700]
    keys = make_history(np.random.default_rng(2), counts, 64, cache_dtype, rotary=0)
    queries, weights = noise.floats(0, (len(counts), 24, 64), jnp.bfloat16), noise.floats(1, (len(counts), 24))
    np.testing.assert_array_equal(*select_sorted(gpu, queries, weights, keys, 20))


@pytest.mark.parametrize("padding", [0, 130], ids=["split", "fused"])
def test_indexer_ties_go_to_the_lowest_index(gpu, padding):
    """Pitfall 8: zeros of both signs, a few distinct values, and scores that keep rising."""
    entries = np.zeros((3, 640, 16), np.float32)
    entries[0, [400, 500], 0] = 1
    entries[1, :, 0], entries[2, :, 0] = np.random.default_rng(3).integers(0, 40, 640), np.arange(640) // 7
    slots = np.pad([0, 0, 1, 1, 2, 2], (0, padding))
    counts, table = np.pad([640] * 6, (0, padding)), np.arange(15).reshape(3, 5)
    keys = History(cached(entries.reshape(15, 128, 16), "bfloat16"), *map(jnp.int32, (table, slots, counts)))
    weights = jnp.float32(np.resize([[1] * 8, [-1] * 8], (len(slots), 8)))
    actual, expected = select_sorted(gpu, jnp.ones((len(slots), 8, 16), jnp.bfloat16), weights, keys, 30)
    np.testing.assert_array_equal(actual, expected)
    assert actual[0].tolist() == [*range(28), 400, 500]


def allocate_zeros(shape, dtype, last_slice):
    """On a CPU, only the pages of `last_slice` are ever touched."""
    byte_count = np.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(byte_count + 64, np.uint8)
    array = memory[-memory.ctypes.data % 64 :][:byte_count].view(dtype).reshape(shape)
    array[-1] = last_slice
    return jax.device_put(array, may_alias=True)


def test_reads_past_two_billion_elements(gpu):
    """Pitfall 13, in the last page of a pool and in the last expert of a stack."""
    rng, page_count = np.random.default_rng(4), 2**31 // 128**2 + 1
    page = cached(rng.standard_normal((1, 128, 128)), "bfloat16")
    small = History(page, *(jnp.int32(x) for x in ([[0]], [0], [128])))
    large = History(
        Rows(allocate_zeros((page_count, 128, 128), "u2", page.plain[0])), jnp.int32([[page_count - 1]]), *small[2:]
    )
    queries, weights = noise.floats(0, (1, 8, 128), jnp.bfloat16), noise.floats(1, (1, 8))
    attend = functools.partial(compute_sparse_attention, queries, weights[0], None, scale=0.1, value_width=128)
    assert_relative_error(attend(large, backend=gpu), attend(small, backend=REFERENCE), 1e-2)
    select = functools.partial(select_top_k_indices, queries, weights, top_k=9)
    np.testing.assert_array_equal(select(large, backend=gpu), np.sort(select(small, backend=REFERENCE)))

    weight = make_weight(2, "bf16", 1, 128, 128)
    stack = Weight(allocate_zeros((page_count, 128, 128), "u2", weight.values[0]))
    actual, expected = (
        apply_routed_experts(
            queries[0, :1], jnp.int32([[w.shape[0] - 1]]), weights[:, :1], Experts(w, w, w), limit=None, backend=b
        )
        for w, b in ((stack, gpu), (weight, REFERENCE))
    )
    assert_relative_error(actual, expected, 1e-2)


def test_writes_past_two_billion_elements(gpu):
    """Pitfall 13."""
    page_count, x = 2**31 // 128**2 + 1, noise.floats(0, (2, 128))

    @jax.jit
    def write_last_entries(x):
        pool = cached(np.zeros((1, 128, 128)), "float8_e4m3fn", 0).map(lambda part: part.repeat(page_count, axis=0))
        last = jnp.int32([page_count * 128 - 1])
        [pool] = transform_vectors(VectorTransform(x[1:], pool=pool, indices=last), dtype="f4", backend=gpu)
        [pool] = write_entries(EntryWrite(pool, last - 1, pool.encode(x[:1])), after=x, backend=gpu)
        return pool.map(lambda part: part[-1, -2:])

    jax.tree.map(np.testing.assert_array_equal, write_last_entries(x), cached(x, "float8_e4m3fn", 0))


@pytest.mark.parametrize("interleaved", [True, False])
def test_norms_and_rotations_share_a_launch(gpu, interleaved):
    rotation = make_rotation(ROPE, jnp.int32([0, 5, 1_000_000]), 128, interleaved=interleaved)
    weight, bias, x = noise.floats(0, (192,)), noise.floats(1, (192,)), 1 + noise.floats(2, (3, 192))
    transforms = (
        VectorTransform(x, noise.floats(3, (3, 192)), Norm(192, 1e-6, weight)),
        VectorTransform(x, None, Norm(192, 1e-6, weight, bias), rotation),
        VectorTransform(x, None, Norm(128, 1e-6, weight[:128]), rotation),
        VectorTransform(noise.floats(4, (3, 5, 192), jnp.bfloat16), None, Norm(192, 1e-6), rotation),
    )
    assert_relative_error(*run_both(transform_vectors, gpu, "norm", *transforms, dtype=jnp.float32), 1e-6)


@pytest.mark.parametrize("cache_dtype", [*CACHE_DTYPES, "float32"])
def test_entries_are_rounded_and_written_bit_for_bit(gpu, cache_dtype):
    """Every E4M3 value and every midpoint between two, at several scales. Other entries keep their contents."""
    values = np.arange(127, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    x = np.resize(np.concatenate([values, -(values[1:] + values[:-1]) / 2, values * 0.99]), (6, 192))
    x[:, ::64] = 448
    x = jnp.float32(x * np.float32([[1, 2**-9, 2**20, 0, 1e-9, 3.3]]).T)
    pool, indices = cached(np.ones((2, 4, 192)), cache_dtype, 64), jnp.int32([7, 2, 0, 5, -1, 3])
    transforms = VectorTransform(x, pool=pool), VectorTransform(x, pool=pool, indices=indices)
    actual, expected = run_both(transform_vectors, gpu, "norm", *transforms, dtype=jnp.float32)
    jax.tree.map(np.testing.assert_array_equal, actual, expected)
    writes = EntryWrite(pool, indices, actual[0]), EntryWrite(cached(np.ones((1, 8, 192)), "float32"), indices, Rows(x))
    jax.tree.map(np.testing.assert_array_equal, *run_both(write_entries, gpu, "cache_write", *writes, after=x))


@pytest.mark.parametrize(("ratio", "span"), [(4, 8), (128, 128)])
def test_compressor(gpu, ratio, span):
    """Pitfall 1: the first group has no previous one."""
    rng, width = np.random.default_rng(5), 96 * span // ratio
    sources = rng.integers(0, 145, (5, span))
    sources[0, : span - ratio] = -1
    recent = Recent(
        Rows(3 * noise.floats(0, (140, 2 * width))), Rows(noise.floats(1, (5, 2 * width))), jnp.int32(sources)
    )
    norm, rotation = Norm(96, 1e-6, noise.floats(2, (96,))), make_rotation(ROPE, jnp.int32([0, 700, 0]), 32)
    operands = recent, jnp.int32([0, 4, -1]), noise.floats(3, (ratio, width)), norm, rotation
    operands += Rows(noise.floats(4, (2, 2, 96))), jnp.int32([3, 0, -1])
    assert_relative_error(*run_both(compress_entries, gpu, "compressor", *operands), 1e-5)


@pytest.mark.parametrize(("token_count", "dtype"), [(1, "float32"), (19, "float32"), (19, "bfloat16")])
def test_hyper_connections(gpu, token_count, dtype):
    """Pitfall 17: the mappings are asymmetric. The second token is padding."""
    gate = Gate(noise.floats(0, (24, 4 * 192)) / 20, noise.floats(1, (3,)), noise.floats(2, (24,)))
    streams = Streams(noise.floats(3, (token_count, 4, 192), dtype).at[1:2].set(0))
    operands, options = (gate, Norm(192, 1e-6, noise.floats(4, (192,)))), {"iterations": 20, "eps": 1e-6}
    for seed in (5, 6):  # without a previous output, and then with one
        actual, expected = run_both(mix_streams, gpu, "stream_gate stream_mix", streams, *operands, **options)
        assert_relative_error(actual, expected, 1e-5 if dtype == "float32" else 1e-3)
        streams = expected[1]._replace(output=noise.floats(seed, (token_count, 192)))


@pytest.mark.parametrize(
    ("expert_count", "scoring", "group_count", "is_hashed"),
    [(384, "sqrtsoftplus", 1, False), (24, "sigmoid", 6, False), (384, "sqrtsoftplus", 1, True)],
)
def test_router(gpu, expert_count, scoring, group_count, is_hashed):
    """Pitfalls 15 and 16: biases near 7, ties, very negative logits, and padding."""
    config = MoeConfig(expert_count, 6, 0, 0, scoring, True, 1.5, group_count, min(group_count, 2), None)
    logits = (3 * noise.floats(0, (9, expert_count))).at[1].set(0).at[2].add(-25)
    bias, table = 7 + 1e-3 * noise.integers(1, (expert_count,), 3), noise.integers(2, (9, 6), expert_count)
    operands = logits, jnp.int32([8, 1, 2, -1, 0, 5, 6, 7, 3]), *((None, table) if is_hashed else (bias, None))
    actual, expected = run_both(route_tokens, gpu, "router", *operands, config=config)
    np.testing.assert_array_equal(actual[0], expected[0])
    close(actual[1], expected[1], 1e-6)


def test_a_kernel_can_be_vectorized(gpu):
    x, weight = noise.floats(0, (2, 3, 128), jnp.bfloat16), make_weight(1, "bf16", 16, 128)
    actual, expected = (jax.vmap(lambda x, b=b: apply_linear(x, weight, backend=b), 1)(x) for b in (gpu, REFERENCE))
    assert_relative_error(actual, expected, 1e-5)


@pytest.mark.parametrize("vocabulary_size", [300, 40_000])
def test_thresholds_match_sorting(gpu, vocabulary_size):
    """Rows are peaked, flat and tied. Weights are multiples of 2**-8 where they are summed, so the sums are exact."""
    spreads = np.float32([[8], [1], [0.01], [0], [3]])
    weights = np.exp(spreads * np.float32(np.random.default_rng(6).standard_normal((5, vocabulary_size))))
    weights /= weights.max(axis=1, keepdims=True)
    counts = np.int32([50, 250, 7, 3, 1])
    actual = run_kernels(find_threshold, gpu, "threshold", weights, np.float32(counts), by_mass=False)
    np.testing.assert_array_equal(actual, np.sort(weights)[np.arange(5), -counts])

    weights = np.round(weights * 256) / 256
    descending, targets = np.sort(weights)[:, ::-1], weights.sum(axis=1) * np.float32([0.9, 0.99, 0.5, 0.3, 2])
    ranks = (np.cumsum(descending, axis=1) < targets[:, None]).sum(axis=1)
    actual = run_kernels(find_threshold, gpu, "threshold", weights, targets, by_mass=True)
    np.testing.assert_array_equal(actual, np.pad(descending, ((0, 0), (0, 1)))[np.arange(5), ranks])
