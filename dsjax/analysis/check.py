"""Checks the attached devices: each op at real widths, whole tiny models, and a real checkpoint's perplexity."""

import dataclasses
import gc
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dsjax.analysis.random_weights import random_model
from dsjax.analysis.shapes import model_settings, shaped_model
from dsjax.api import load
from dsjax.cache.batch import Batch
from dsjax.checkpoint.load import load_weights
from dsjax.checkpoint.plan import plan_reads
from dsjax.checkpoint.save import save_model
from dsjax.checkpoint.source import Source
from dsjax.config import parse_config
from dsjax.errors import InputError
from dsjax.model.build import abstract_model
from dsjax.model.checks import check_ops
from dsjax.model.checks.compare import Outcome
from dsjax.model.layers import Setup
from dsjax.model.transformer import Model
from dsjax.ops.dispatch import REFERENCE
from dsjax.serve.prompts import require_tokenizer
from dsjax.serve.steps import rank_cache, step
from dsjax.sharding.spec import MeshSpec, Rules, valid_meshes

WIDTHS = ("v4-flash", "glm-5.2")
# Only bf16 runs the GPU's matmul and attention kernels, and only float32 is exact enough to show a small fault.
FAMILIES = {
    "tiny-v4": ("float32", "bfloat16"),
    "tiny-glm": ("bfloat16",),
    "tiny-v3.2": ("float32",),
    "tiny-v3": ("float32",),
}
_STREAMED = "tiny-v4"  # also runs with a cache that holds two of its experts
_PROMPT, _NEW = 320, 8  # past the windows, both compression ratios and the indexers' top-k
_LIMITS = {"float32": 1e-4, "bfloat16": 5e-2}
_WINDOW = 8192  # tokens of a text that are scored together, at most


def check_preset_ops(preset: str, **options: Any) -> Iterator[Outcome]:
    """For a decode step, and for a prompt that is more than one tile."""
    model = shaped_model(model_settings(preset), Setup.of(MeshSpec(), jax.local_devices(), **options), layers=4)
    return (outcome._replace(name=f"{preset} {outcome.name}") for outcome in check_ops(model, (1, 72)))


def check_family(preset: str, mesh: str | None = None, kernels: str = "auto") -> Iterator[Outcome]:
    """Saves a tiny model, loads it as users do, and compares it with the reference ops on one device, in float32.

    The error is the median over tokens, since rounding may flip one token's choice of experts or rows.
    """
    settings, rng = model_settings(preset), np.random.default_rng(0)
    config = parse_config(settings)
    plain = dataclasses.replace(Setup.of(MeshSpec(), jax.local_devices(), "float32"), backend=REFERENCE)
    mesh = mesh or str(next(valid_meshes(config, jax.device_count(), Rules())))
    with tempfile.TemporaryDirectory() as folder:
        save_model(random_model(config, plain, seed=0), settings, Path(folder))
        reference = abstract_model(config, plain)
        load_weights(plan_reads(reference, Source.find(folder).tensors(config)))
        prompt, everything = rng.integers(0, config.vocab, _PROMPT).tolist(), jax.jit(_all_logprobs)
        small = {"prefill_chunk": 64, "max_requests": 1, "max_context": 512, "prefix_cache": False, "kernels": kernels}
        runs: list[dict[str, Any]] = [{"mesh": mesh, "dtype": dtype} for dtype in FAMILIES[preset]]
        if preset == _STREAMED and jax.process_count() == 1:
            runs.append({"mesh": "tp=1", "dtype": "float32", "expert_cache": "1MiB"})
        for options in runs:
            llm = load(folder, **options | small)  # type: ignore[arg-type]
            [out] = llm.generate([prompt], max_tokens=_NEW, temperature=0, ignore_eos=True, logprobs=20)
            expected = np.asarray(everything(reference, np.int32(prompt + out.token_ids)))
            actual = np.asarray(jax.nn.log_softmax(llm.logits(prompt)))
            prefill = np.median(np.abs(actual - expected[:_PROMPT]).mean(axis=1))
            steps = zip(out.logprobs or [], expected[_PROMPT - 1 :], strict=False)
            decode = np.median([np.abs(row[list(top)] - list(top.values())).mean() for top, row in steps])
            name = f"{preset} in {options['dtype']} on {options['mesh']}" + ", streamed" * ("expert_cache" in options)
            yield Outcome(name, float(np.max([prefill, decode])), _LIMITS[options["dtype"]])


def _all_logprobs(model: Model, tokens: jax.Array) -> jax.Array:
    def run(model: Model, tokens: jax.Array) -> jax.Array:
        batch = Batch(tokens, jnp.arange(len(tokens), dtype=jnp.int32), jnp.zeros_like(tokens))
        return jax.nn.log_softmax(model.logits(step(model, rank_cache(model, 1, len(tokens)), batch)[0]))

    return model.on_ranks(run, tokens)


def perplexity(text: Path, **options: Any) -> tuple[float, int]:
    """Of a UTF-8 file under the model that `options` load, and the number of tokens that were scored."""
    try:
        content = text.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {text}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise InputError(f"{text} is not UTF-8 text: {error}") from None
    tokenizer = require_tokenizer(Source.find(options.get("model", "demo")).tokenizer(), "read text")
    if len(tokens := tokenizer.encode(content)) < 2:
        raise InputError(f"{text} has too little text to score")
    gc.collect()  # frees the last model's weights
    llm = load(**options)
    window = max(2, min(_WINDOW, llm.max_context))
    # Windows overlap by a token, since a window's first has no score.
    scores = np.concatenate(llm.score([tokens[at : at + window] for at in range(0, len(tokens) - 1, window - 1)]))
    return math.exp(-scores.mean(dtype=np.float64)), len(scores)
