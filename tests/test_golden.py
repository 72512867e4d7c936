"""The golden models: an independent checkpoint writer, and transformers' logits."""

import itertools

import jax
import numpy as np
import pytest

import dsjax
from tests.helpers import GREEDY, close, greedy_drafts, kernels_in

# Transformers' own bf16 run has this mean KL divergence from its float32 one.
KL = {"v4-mtp": 0.014, "v4-dspark": 0.013, "glm-dsa": 0.15, "v3.2": 0.39, "v3": 0.024}
MESHES = ["tp=1", "tp=2", "tp=4", "ep=4", "tp=2,ep=4", "dp=2,tp=2,ep=2"]
COVERING = [
    ("v4-mtp", 1, "tp=2,ep=4", "float32"),
    ("v4-dspark", 400, "tp=4", "float32"),
    ("glm-dsa", 3, "dp=2,tp=2,ep=2", "float32"),
    ("v3.2", 64, "ep=4", "float32"),
    ("v3", 1, "tp=2", "float32"),
    *((name, 400, "tp=1", "bfloat16") for name in KL),
]
CROSSED = [
    case for case in itertools.product(KL, [1, 3, 64, 400], MESHES, ["float32", "bfloat16"]) if case not in COVERING
]


@pytest.mark.parametrize(
    ("name", "chunk", "mesh", "dtype"), COVERING + [pytest.param(*case, marks=pytest.mark.full) for case in CROSSED]
)
def test_golden(shared, shared_checkpoint, name, chunk, mesh, dtype):
    golden = np.load(shared / f"golden/{name}.npz")
    options = {"mesh": mesh, "dtype": dtype, "prefill_chunk": chunk, "max_requests": 1, "max_context": 512}
    llm = dsjax.load(shared_checkpoint(f"golden/{name}.json"), prefix_cache=False, **options)
    logits = llm.logits(golden["tokens"])
    if dtype == "float32":
        close(logits, golden["logits"], 1e-3)
        # A prompt on every rank, so that all of them compute.
        outs = llm.generate([golden["tokens"][:250]] * llm.model.setup.layout.spec.ranks, max_tokens=24, **GREEDY)
        assert [out.token_ids for out in outs] == [golden["greedy"].tolist()] * len(outs)
    else:
        expected, actual = jax.nn.log_softmax(golden["logits"]), jax.nn.log_softmax(logits)
        assert (np.exp(expected) * (expected - actual)).sum(axis=1).mean() <= 1.5 * KL[name]


@pytest.mark.parametrize("name", ["v4-mtp", "v4-dspark"])
def test_draft_logits(shared, shared_checkpoint, name):
    """Pitfall 20: a drafter that is fed the wrong state would only be accepted less."""
    golden, drafts = np.load(shared / f"golden/{name}.npz"), 5 if name == "v4-dspark" else 1
    model = dsjax.load(
        shared_checkpoint(f"golden/{name}.json"), dtype="float32", max_context=128, speculate=drafts
    ).model
    tokens = np.int32(golden["tokens"])
    if name == "v4-mtp":
        close(greedy_drafts(model, tokens, 398)[2][:399], golden["draft_logits"], 1e-3)
        return
    drafted, logits, _ = zip(*(greedy_drafts(model, tokens, int(at)) for at in golden["draft_positions"]), strict=True)
    close(logits, golden["draft_logits"], 1e-3)
    np.testing.assert_array_equal(drafted, golden["draft_tokens"])


@pytest.mark.full
@pytest.mark.parametrize("name", ["v4", "glm"])
def test_kernels_match_xla_at_real_widths(shared_checkpoint, name):
    """Over 2,200 tokens, which is past both families' top-k, and then some decode steps."""
    tokens, results = np.random.default_rng(0).integers(2, 8192, 2204), []
    for kernels, expected in (("auto", {"product", "attention", "indexer"}), ("xla", set())):
        options = {"dtype": "float32", "kernels": kernels, "prefill_chunk": 440, "max_context": 2304, "max_requests": 1}
        llm = dsjax.load(shared_checkpoint(f"bench/{name}-slice.json"), **options)
        rows = [llm.logits(tokens[:2200])]
        assert kernels_in(llm.engine.runner.programs["step", 440]) == expected
        _, cache = dsjax.prefill(llm.model, dsjax.make_cache(llm.model, 1, 2304), tokens[None, :2200])
        for token in tokens[2200:]:
            logits, cache = dsjax.decode(llm.model, cache, token[None])
            rows.append(np.asarray(logits))
        results.append(np.concatenate(rows))
    errors = np.abs(results[0] - results[1]).max(axis=1)
    medians = [float(np.median(part)) for part in (errors, errors[2048:2200], errors[2200:])]
    print(f"median row error: all rows, past top-k, decoding: {medians}")
    assert max(medians) < 1e-3
