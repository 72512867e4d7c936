"""What the compiler allocates at real sizes (pitfall 28), for a CPU and, with no GPU present, for H100s."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from benchmarks.compiled import CompiledStep
from dsjax.analysis.hardware import Hardware
from dsjax.analysis.shapes import model_settings, shaped_model
from dsjax.cache.size import CacheSize
from dsjax.ops.attention import compute_sparse_attention
from dsjax.ops.dispatch import CPU, XLA, select_backend
from dsjax.ops.formats import Rows, storage_dtype
from dsjax.ops.indexer import select_top_k_indices
from dsjax.ops.rows import History, Recent
from tests import tiny

MB = 10**6
# XLA's CPU compiler copies a bf16 argument that enters a loop. In a step, that copy is part of computing
# the queries, so the XLA implementation is given their bits.
FORMS = [
    ("cpu", CPU, "bfloat16"),
    ("cpu", XLA, "float32"),
    ("cpu", XLA, "uint16"),
    pytest.param("h100", XLA, "bfloat16", marks=pytest.mark.gpu_compiler),
    pytest.param("h100", None, "bfloat16", marks=pytest.mark.gpu_compiler),  # its kernels
]


def temporaries(op, target, dtype, context, *, tokens, width, top_k=None, **options):
    devices = jax.devices() if target == "cpu" else Hardware.parse(target).devices

    def like(*shape, dtype=jnp.int32):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(Mesh(devices[:1], ("x",)), PartitionSpec()))

    def rows(*shape):
        return Rows(like(*shape, width, dtype=storage_dtype(jnp.dtype(dtype))))

    queries = like(tokens, 64, width, dtype=dtype)
    history = History(rows(context // 128, 128), like(1, context // 128), like(tokens), like(tokens))
    if op is select_top_k_indices:
        lowered = op.lower(queries, like(tokens, 64, dtype="float32"), history, top_k=top_k, **options)
    else:
        history, window = (
            history._replace(picks=top_k and like(tokens, top_k)),
            Recent(rows(136), rows(tokens), like(tokens, 128)),
        )
        lowered = op.lower(queries, like(64, dtype="float32"), window, history, scale=1.0, value_width=width, **options)
    return lowered.compile().memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize(("target", "backend", "dtype"), FORMS)
@pytest.mark.parametrize(
    ("op", "width", "top_k"),
    [(compute_sparse_attention, 512, 512), (compute_sparse_attention, 512, None), (select_top_k_indices, 128, 512)],
    ids=["sparse", "dense", "indexer"],
)
def test_temporaries_are_small_at_any_context(op, width, top_k, target, backend, dtype):
    backend = backend or select_backend(Hardware.parse(target).devices[0])
    sizes = [
        temporaries(op, target, dtype, context, tokens=4096, width=width, top_k=top_k, backend=backend)
        for context in (1 << 12, 1 << 16, 1 << 20)
    ]
    print(sizes)
    assert max(sizes) <= 128 * MB
    assert sizes[-1] <= sizes[0] + MB


@pytest.mark.parametrize("preset", ["v4-flash", "glm-5.2"])
@pytest.mark.parametrize("backend", [CPU, XLA], ids=["cpu", "xla"])
def test_a_decode_step_copies_no_pool_and_widens_no_stack(preset, backend):
    model = shaped_model(model_settings(preset), tiny.setup("tp=1", "bfloat16", backend), layers=4)
    step, _ = CompiledStep.of(model, CacheSize(slots=37, pages=8191, max_context=1 << 20), tokens=1)
    assert step.copied_pools == []
    assert step.peak_bytes - step.argument_bytes - step.temp_bytes < MB  # the results are the donated arguments
    # Weights stay packed: without the kernels, one expert at a time is widened.
    assert step.temp_bytes < (10 if backend == CPU else 400) * MB
