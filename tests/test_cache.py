"""The step on a paged cache: boundaries, chunks, padding, reused slots and stale memory."""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dsjax
from dsjax.cache.batch import Addresses, Batch, BlockAddresses
from dsjax.cache.pools import Cache
from dsjax.cache.size import REWIND, CacheSize
from dsjax.ops.attention import NO_SINK, compute_sparse_attention
from dsjax.ops.dispatch import CPU
from dsjax.ops.formats import Rows
from dsjax.ops.rows import History
from dsjax.serve.steps import step
from tests import tiny
from tests.helpers import close

TOKENS, WIDTH = tiny.TOKENS, 48


@functools.partial(jax.jit, donate_argnums=1)
def _run(model, cache, batch):
    def logits(model, cache, batch):
        hidden, cache = step(model, cache, batch)
        return model.logits(hidden), cache

    return model.on_ranks(logits, cache, batch)


class Stepper:
    """Feeds `step` batches that are made by hand, padded to one size."""

    def __init__(self, llm):
        self.model, self.cache = llm.model, dsjax.make_cache(llm.model, 3, 384)

    def run(self, *chunks, pad=0):
        """Each chunk is (slot, first position, tokens). Returns their logits."""
        rows = [(token, at, slot) for slot, start, tokens in chunks for at, token in enumerate(tokens, start)]
        logits, self.cache = _run(
            self.model, self.cache, Batch(*np.int32(rows + [(pad, 5, -1)] * (WIDTH - len(rows))).T)
        )
        assert np.isfinite(logits).all()
        return np.asarray(logits)[: len(rows)]

    def feed(self, tokens, start=0, size=WIDTH, slot=0, **options):
        chunks = [(slot, start + at, tokens[at : at + size]) for at in range(0, len(tokens), size)]
        return np.concatenate([self.run(chunk, **options) for chunk in chunks])


@pytest.fixture(params=["v4", "glm"])
def family(request):
    return request.param


@pytest.fixture
def stepper(llm, family):
    return Stepper(llm(family))


@pytest.fixture
def expected(family):
    return tiny.reference(family)["logits"]


@pytest.mark.parametrize(("prompt", "end"), [(3, 40), (4, 13), (5, 13), (127, 300), (128, 140), (129, 140)])
def test_decoding_over_boundaries(stepper, expected, prompt, end):
    """Pitfall 1, and pitfall 7: the context reaches top-k while decoding."""
    close(
        np.concatenate([stepper.feed(TOKENS[:prompt]), stepper.feed(TOKENS[prompt:end], prompt, size=1)]),
        expected[:end],
    )


@pytest.mark.parametrize("size", [1, 3, 47])
def test_chunks_of_any_size(stepper, expected, size):
    """Pitfall 2. A chunk of 47 is longer than the window's ring."""
    close(stepper.feed(TOKENS, size=size), expected)


def test_later_tokens_and_padding_change_nothing(stepper):
    """Pitfalls 3 and 16."""
    before = stepper.feed(TOKENS[:140])
    # An expert's sums are ordered by how many tokens it has, so rounding may differ.
    close(stepper.feed([*TOKENS[:126], *TOKENS[:14]])[:126], before[:126], 1e-5)
    for pad in (-1, 7, tiny.VOCAB):
        np.testing.assert_array_equal(stepper.feed(TOKENS[:140], pad=pad), before)


def test_a_short_prompt_in_a_used_slot(stepper, expected):
    """Pitfall 5."""
    stepper.feed(TOKENS[::-1])
    close(np.concatenate([stepper.feed(TOKENS[:2]), stepper.feed(TOKENS[2:10], 2, size=1)]), expected[:10])


@pytest.mark.parametrize("kernels", ["auto", "xla"])
def test_nan_in_unused_memory_is_never_read(llm, family, expected, kernels):
    """Pitfall 6."""
    stepper = Stepper(llm(family) if kernels == "auto" else llm(family, kernels=kernels))
    stepper.cache = stepper.cache._replace(layers=jax.tree.map(lambda pool: pool * jnp.nan, stepper.cache.layers))
    stepper.run()
    close(stepper.feed(TOKENS[:150], size=31, slot=1), expected[:150])


def test_requests_packed_in_one_step_on_scattered_pages(stepper, expected):
    rng = np.random.default_rng(0)
    table = jax.device_put(np.int32(rng.permutation(9).reshape(3, 3)), stepper.cache.page_table.sharding)
    stepper.cache, lengths = stepper.cache._replace(page_table=table), [0, 0, 0]
    while max(lengths) < 280:
        chunks = [(slot, lengths[slot], TOKENS[lengths[slot] :][: rng.integers(0, 17)]) for slot in rng.permutation(3)]
        close(stepper.run(*chunks), np.concatenate([expected[start : start + len(new)] for _, start, new in chunks]))
        for slot, _, new in chunks:
            lengths[slot] += len(new)
    assert stepper.cache.lengths.tolist() == lengths


def test_rejected_tokens_leave_no_trace(stepper, expected):
    """A draft is rejected by writing its positions again."""
    for start in range(0, 140, 7):
        close(stepper.run((0, start, TOKENS[start : start + 7] + [9] * REWIND))[:7], expected[start : start + 7])


def test_the_top_page_of_a_huge_pool():
    """Pitfall 13, on shapes alone: indices count pages and rows, never elements, so none overflows."""
    pages, width = 2**23, 512
    at = Addresses(*(jnp.int32([x]) for x in (7, 127, 0, 127, 128)), jnp.int32([[pages - 1]]))
    pool = Rows(jax.ShapeDtypeStruct((pages, 128, width), jnp.float32))

    def write_and_read(pool):
        return at.history(pool.write(at.get_page_indices(pool), Rows(jnp.ones((1, width))))).gather(127, 1, "f4")[0]

    def shapes(jaxpr):
        for equation in jaxpr.eqns:
            yield from (variable.aval.shape for variable in equation.outvars)
            yield from (shape for inner in jax.extend.core.jaxprs_in_params(equation.params) for shape in shapes(inner))

    assert (
        max(max(shape, default=0) for shape in shapes(jax.make_jaxpr(write_and_read)(pool).jaxpr))
        == pages * 128
        < 2**31
    )
    with pytest.raises(dsjax.CapacityError, match=r"2\*\*31"):
        CacheSize(1, 2**24, 128)


@pytest.mark.skipif(sys.platform != "linux", reason="relies on untouched memory costing nothing")
def test_the_kernel_reads_past_two_billion_elements():
    """Pitfall 13, for real: only the pool's top page is ever touched."""
    pages = 2**31 // (128 * 512) + 2
    memory = np.zeros(pages * 128 * 512 + 32, np.uint16)
    pool = memory[-memory.ctypes.data % 64 // 2 :][:-32][: (pages - 1) * 128 * 512].reshape(-1, 128, 512)
    pool[-1, 0] = np.float32(3).astype("bfloat16").view(np.uint16)
    rows = History(
        Rows(jax.device_put(pool, may_alias=True)), jnp.int32([[len(pool) - 1]]), jnp.int32([0]), jnp.int32([1])
    )
    out = compute_sparse_attention(
        jnp.ones((1, 1, 512), "bfloat16"), jnp.float32([NO_SINK]), None, rows, scale=1, value_width=512, backend=CPU
    )
    assert (len(pool) - 1) * 128 * 512 >= 2**31
    close(out, 3, 0)


def test_the_block_size_is_static_across_jit():
    cache = Cache((), jnp.zeros((1, 1), jnp.int32), jnp.zeros(1, jnp.int32))
    last = Batch(*jnp.zeros((3, 1), jnp.int32))
    for block_size in (2, 3):
        metadata = jax.eval_shape(functools.partial(BlockAddresses.after, size=block_size, filler=0), last, cache)
        assert jax.eval_shape(jax.jit(lambda x: jnp.zeros(x.block)), metadata).shape == (block_size,)
