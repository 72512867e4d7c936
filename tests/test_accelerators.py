"""The steps through the real GPU compiler, with no GPU, and lowered for TPUs, on a few layers at full width."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.compiled import CompiledStep
from benchmarks.full_size import CASES, STEPS, Case, compile_case
from dsjax.analysis.hardware import Hardware
from dsjax.analysis.hlo import Program
from dsjax.analysis.shapes import model_settings, shaped_model, trace_step
from dsjax.cache.size import CacheSize
from dsjax.model.layers import Setup
from dsjax.ops.dispatch import CPU, XLA, select_backend
from dsjax.ops.experts.xla import build_tiles
from dsjax.sharding.spec import MeshSpec, parse_mesh
from tests import tiny
from tests.helpers import get_gpu_kernel_names

PRESETS, GPUS = ("v4-flash", "glm-5.2"), ("a100", "h100", "b200", "rtx-pro-6000")
# Cases on one kind of GPU share most of their compiled kernels.
QUICK = [
    (Case("v4-flash", "h100", "tp=1"), "decode-1"),
    (Case("glm-5.2", "h100", "tp=1"), "speculative"),
    (Case("glm-5.2", "h100:4", "ep=4"), "decode-64"),
    (Case("glm-5.2", "h100", "tp=1"), "prefill"),
]
GRID = [Case(preset, f"{kind}:4", mesh) for kind in GPUS for preset in PRESETS for mesh in ("tp=1", "tp=4", "ep=4")]
GRID += [CASES[-1], Case("v3.2", "rtx-a6000:8", "tp=2,ep=4")]
SWEEP = [pytest.param(case, step, marks=pytest.mark.full) for case in GRID for step in STEPS]
SIZE = CacheSize(slots=64, pages=2048, max_context=128 << 10)
all_steps = pytest.mark.parametrize(
    ("case", "step"), QUICK + SWEEP, ids=lambda x: x if isinstance(x, str) else "-".join(x)
)


def build_h100_model(preset, mesh="tp=1", layers=None, **settings):
    spec = parse_mesh(mesh)
    setup = Setup.of(spec, Hardware.parse(f"h100:{spec.devices}").devices)
    return shaped_model(model_settings(preset) | settings, setup, layers)


def assert_efficient_kernels(codes):
    """A kernel that needs too much shared memory does not compile."""
    from benchmarks.machine_code import count_opcodes

    assert [(code.spec.kernel.__name__, code.spill_count) for code in codes if code.spill_count] == []
    for code in codes:
        name, loops = code.spec.kernel.__name__, code.inner_loops
        assert not code.is_serialized, name
        assert loops or name not in ("attention_kernel", "experts_kernel")
        # Entries are loaded as vectors. Only an FP8 cache's exponents are loaded one at a time.
        assert name != "attention_kernel" or not any(count_opcodes(loop, r"LDG\.E\.[US]16") for loop in loops)


@pytest.mark.gpu_compiler
@all_steps
def test_four_layers_compile_within_the_limits(case, step):
    from benchmarks.machine_code import disassemble_step

    assert compile_case(case, step, layers=4)[1] == []
    assert_efficient_kernels(disassemble_step(case, step))


@pytest.mark.gpu_compiler
@pytest.mark.full
@pytest.mark.parametrize("step", ["decode-1", "prefill"])
@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("kind", GPUS)
def test_kernels_on_an_fp8_cache(kind, preset, step):
    from benchmarks.machine_code import disassemble_step

    assert_efficient_kernels(disassemble_step(Case(preset, kind, "tp=1"), step, cache_dtype="fp8"))


@pytest.mark.gpu_compiler
@pytest.mark.full
def test_a_dspark_step_is_one_graph():
    dspark = tiny.DRAFTING["v4+dspark"]
    settings = model_settings("v4-slice") | {key: value for key, value in dspark.items() if "dspark" in key}
    settings |= {"num_nextn_predict_layers": 1, "compress_ratios": [4, 128, 4, 128, 0, 0]}
    model = shaped_model(settings, Setup.of(MeshSpec(), Hardware.parse("h100").devices, speculate=5))
    step, _ = CompiledStep.of(model, SIZE, tokens=6)
    assert (step.graphs, step.host_syncs, step.ungraphed_launches) == (1, 0, 0)


@pytest.mark.gpu_compiler
@pytest.mark.full
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("name", ["demo", "v4", "glm", "v3.2"])
def test_small_models_compile_for_a_gpu(name, dtype):
    """Their widths are not all tiled by the kernels, so some ops take their XLA implementations."""
    settings = model_settings(name) if name == "demo" else tiny.SETTINGS[name]
    model = shaped_model(settings, Setup.of(MeshSpec(), Hardware.parse("h100").devices, dtype))
    _, compiled = CompiledStep.of(model, CacheSize(slots=4, pages=9, max_context=512), tokens=16)
    assert get_gpu_kernel_names(compiled) >= {"norm", "router"} | ({"linear"} if dtype == "bfloat16" else set())


@pytest.mark.gpu_compiler
@pytest.mark.parametrize(
    ("preset", "step"),
    [
        ("v4-flash", "decode-1"),
        pytest.param("glm-5.2", "speculative", marks=pytest.mark.full),
        *(pytest.param(preset, "decode-64", marks=pytest.mark.full) for preset in PRESETS),
    ],
)
def test_decode_loops_take_few_instructions_per_weight(preset, step):
    """An H100 issues about five instructions in the time that it reads one FP4 weight.

    With 64 requests an expert has a few tokens, while a dense matmul's loop multiplies each weight by 32 or 64.
    """
    from benchmarks.machine_code import disassemble_step

    codes = disassemble_step(Case(preset, "h100", "tp=1"), step)
    counts = [x.instructions_per_weight for x in codes if step != "decode-64" or "experts" in x.spec.kernel.__name__]
    assert 2 <= min(filter(None, counts)) <= max(filter(None, counts)) <= 3.5


@pytest.mark.gpu_compiler
@pytest.mark.parametrize(
    ("preset", "period", "settings", "limit"),
    [
        ("v4-flash", 2, {"compress_ratios": [4, 128] * 22, "num_hash_layers": 0}, 25),
        ("glm-5.2", 4, {"first_k_dense_replace": 0, "indexer_types": ["full", *["shared"] * 3] * 20}, 20),
    ],
)
def test_kernels_in_a_decode_layer(preset, period, settings, limit):
    """The kinds of layer repeat with this period, so the second period costs what each further one does."""
    models = (
        build_h100_model(preset, layers=layers, n_routed_experts=64, **settings) for layers in (period, 2 * period)
    )
    (first, _), (second, compiled) = (CompiledStep.of(model, SIZE, tokens=64) for model in models)
    assert 15 < 2 * second.kernels - first.kernels <= limit
    assert get_gpu_kernel_names(compiled) >= {
        "linear",
        "experts",
        "attention",
        "index_top_k",
        "norm",
        "router",
        "threshold",
    }


@pytest.mark.parametrize("tokens", [1, 8])
def test_expert_work_follows_the_choices(tokens):
    """XLA multiplies once for each active tile. For one token that is six, among 32 experts or 256."""
    for experts in (32, 256):
        chosen = np.stack([np.random.default_rng(t).permutation(experts)[:6] for t in range(tokens)]).astype(np.int32)
        tiles = build_tiles(jnp.asarray(chosen), experts, tokens)
        needed = np.asarray(tiles.experts)[np.asarray(tiles.experts) < experts]
        assert needed.tolist() == np.unique(chosen).tolist()
        assert len(tiles.experts) <= chosen.size


@pytest.mark.parametrize("seed", range(20))
def test_tiles_hold_every_choice_once(seed):
    rng = np.random.default_rng(seed)
    chosen = rng.integers(-2, rng.integers(1, 9), (19, 3)).astype(np.int32)
    owners, choices = map(np.asarray, jax.jit(build_tiles, static_argnums=(1, 2))(chosen, 5, 4))
    placed = sorted((int(c), int(e)) for e, row in zip(owners, choices, strict=True) for c in row if c < chosen.size)
    assert placed == [(c, e) for c, e in enumerate(chosen.ravel().tolist()) if 0 <= e < 5]


@pytest.mark.gpu_compiler
def test_one_tokens_grids_do_not_grow_with_the_experts():
    def find_grids(jaxpr):
        for equation in jaxpr.eqns:
            if "spec" in equation.params and equation.params["spec"].kernel.__name__ == "experts_kernel":
                yield equation.params["grid"]
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from find_grids(inner)

    models = (build_h100_model("v4-flash", layers=1, n_routed_experts=count) for count in (32, 256))
    few, many = (list(find_grids(trace_step(model, SIZE, 1).jaxpr)) for model in models)
    assert few == many
    assert len(few) == 2


@pytest.mark.parametrize("preset", ["v4-flash", "glm-5.2"])
@pytest.mark.parametrize("tokens", [1, 16, 512])
def test_steps_lower_for_tpus(preset, tokens):
    """The model was built for a CPU, so this also shows that the target platform chooses the implementations."""
    model = shaped_model(model_settings(preset), tiny.setup("tp=2,ep=4", "bfloat16"), layers=4)
    text = trace_step(model, SIZE, tokens).lower(lowering_platforms=("tpu",)).as_text()
    assert "dot_general" in text
    assert "custom_call @dsjax" not in text


def test_the_reader_of_programs_counts_loops_and_finds_copies():
    def loop(x):
        return jax.lax.fori_loop(0, 7, lambda _, x: jnp.sort(jnp.sin(x)), x)

    program = Program(jax.jit(loop).lower(np.zeros(64, "f4")).compile())
    assert sum("sort" in step.name for step in program.launches()) == 7
    assert [program.updates(step) for step in program.writes() if "sort" in step.name] == [False]


@pytest.mark.parametrize("capability", ["7.5", "gfx942"])
def test_other_devices_get_no_gpu_kernels(capability):
    assert select_backend(types.SimpleNamespace(platform="gpu", compute_capability=capability)) == XLA
    assert select_backend(types.SimpleNamespace(platform="tpu")) == XLA
    assert Setup.of(MeshSpec(), jax.devices()).backend == CPU
