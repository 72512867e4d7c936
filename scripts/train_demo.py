"""Trains the embedded demo through dsjax's own model code, and saves it in DeepSeek-V4's published layout.

python -m scripts.train_demo dsjax/demo
"""

import argparse
import json
import random
import time
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from etils import epath
from flax import nnx
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import dsjax
from dsjax.analysis.random_weights import random_model
from dsjax.cache.batch import Batch
from dsjax.checkpoint.files import SINGLE_FILE, read_header, write_file
from dsjax.checkpoint.save import save_model
from dsjax.config import parse_config
from dsjax.model.layers import Setup
from dsjax.model.transformer import Model
from dsjax.serve.steps import rank_cache, step
from dsjax.sharding.spec import MeshSpec
from scripts.stories import story

SETTINGS = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "vocab_size": 800,
    "hidden_size": 128,
    "num_hidden_layers": 3,
    "compress_ratios": [0, 4, 128],
    "num_hash_layers": 1,
    "num_nextn_predict_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 96,
    "qk_rope_head_dim": 32,
    "q_lora_rank": 128,
    "o_groups": 2,
    "o_lora_rank": 64,
    "sliding_window": 48,
    "index_n_heads": 16,
    "index_head_dim": 32,
    "index_topk": 32,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
    "swiglu_limit": 10.0,
    "hidden_act": "silu",
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-6,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 4096,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "rope_scaling": {
        "type": "yarn",
        "factor": 16,
        "original_max_position_embeddings": 256,
        "beta_fast": 32,
        "beta_slow": 1,
    },
    "bos_token_id": 0,
    "eos_token_id": 1,
    "tie_word_embeddings": False,
    "expert_dtype": "fp4",
    "quantization_config": {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "scale_fmt": "ue8m0",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    },
}
STEP_TOKENS, SLOTS, LONGEST = 1024, 8, 256


def train_tokenizer(rng: random.Random) -> Tokenizer:
    """Byte-level, like DeepSeek's, so that any text can be a prompt."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=SETTINGS["vocab_size"],
        special_tokens=["<|begin|>", "<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator((story(rng) for _ in range(2000)), trainer)
    return tokenizer


def pack(tokenizer: Tokenizer, rng: random.Random) -> tuple[Batch, np.ndarray]:
    """Stories end to end, as the engine packs prompts, and each token's successor."""
    rows: list[tuple[int, int, int, int]] = []
    for slot in range(SLOTS):
        ids = [*tokenizer.encode(story(rng)).ids, SETTINGS["eos_token_id"]]
        rows += [(ids[at], at, slot, ids[at + 1]) for at in range(len(ids) - 1)]
    *columns, targets = np.int32((rows + [(0, 0, -1, 0)] * STEP_TOKENS)[:STEP_TOKENS]).T
    return Batch(*columns), targets


def losses(model: Model, batch: Batch, targets: jax.Array) -> jax.Array:
    hidden, _ = step(model, rank_cache(model, SLOTS, LONGEST), batch)
    return optax.softmax_cross_entropy_with_integer_labels(model.logits(hidden), targets) * (batch.slots >= 0)


def draft_losses(model: Model, batch: Batch, targets: jax.Array) -> jax.Array:
    """The draft layer learns the model's own distribution: from the model's states, and then from its own."""
    outputs, cache = model.run(rank_cache(model, SLOTS, LONGEST), batch)
    wanted = jax.nn.softmax(jnp.roll(model.logits(outputs.hidden), -1, axis=0))
    counted, total = (batch.slots >= 0) & (batch.slots == jnp.roll(batch.slots, -1)), 0
    for _ in range(2):
        guess, _ = model.drafter.observe(model, cache, batch._replace(tokens=targets), outputs)
        total += optax.softmax_cross_entropy(model.logits(guess.hidden), wanted) * counted / 2
        outputs = outputs._replace(layers=[{"residual": jnp.roll(guess.state, 1, axis=0)}])
    return total


def train(model: Model, part: nnx.Module, loss: Callable, tokenizer: Tokenizer, steps: int, seed: int) -> Model:
    """Changes only the float parameters of `part`, which is the model or a module of it."""
    (leaves, tree), own, rng = jax.tree.flatten(model), set(map(id, jax.tree.leaves(part))), random.Random(seed)
    weights = {i: leaf for i, leaf in enumerate(leaves) if id(leaf) in own and leaf.dtype == jnp.float32}
    schedule = optax.warmup_cosine_decay_schedule(0, 4e-3, steps // 20, steps, 1e-4)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule, b2=0.95, weight_decay=0.05))

    def with_weights(weights: dict[int, jax.Array]) -> Model:
        return jax.tree.unflatten(tree, [weights.get(i, leaf) for i, leaf in enumerate(leaves)])

    @jax.jit
    def update(weights, state, batch, targets):
        value, gradient = jax.value_and_grad(lambda w: with_weights(w).on_ranks(loss, batch, targets).mean())(weights)
        changes, state = optimizer.update(gradient, state, weights)
        return optax.apply_updates(weights, changes), state, value

    with jax.set_mesh(model.setup.layout.mesh):
        state, start = optimizer.init(weights), time.monotonic()
        for index in range(steps):
            weights, state, value = update(weights, state, *pack(tokenizer, rng))
            if index % 50 == 0 or index == steps - 1:
                print(f"step {index}: loss {float(value):.3f} after {time.monotonic() - start:.0f} s", flush=True)
    return with_weights(weights)


def untrained(drafts: int) -> Model:
    setup = Setup.of(MeshSpec(), jax.devices(), "float32", kernels="xla", speculate=drafts)
    return random_model(parse_config(SETTINGS), setup, seed=0)


def make_model(out: Path, steps: int) -> None:
    tokenizer, model = train_tokenizer(random.Random(0)), untrained(drafts=0)
    save_model(train(model, model, losses, tokenizer, steps, seed=1), SETTINGS, out)
    tokenizer.save(str(out / "tokenizer.json"), pretty=False)
    generation = {"eos_token_id": SETTINGS["eos_token_id"], "temperature": 0.7, "top_p": 0.95}
    (out / "generation_config.json").write_text(json.dumps(generation, indent=2) + "\n")


def add_draft_layer(out: Path, steps: int) -> None:
    """Trains it against the model as that is stored, and leaves the model's tensors as they are."""
    llm, holder = dsjax.load(out, dtype="float32"), untrained(drafts=1)
    llm.model.drafter = holder.drafter
    holder.drafter = train(llm.model, holder.drafter, draft_losses, llm.tokenizer.backend, steps, seed=2).drafter
    file = epath.Path(out) / SINGLE_FILE
    tensors = {t: t.read() for t in read_header(file) if not t.name.startswith("mtp.")}
    save_model(holder, SETTINGS, out)
    tensors |= {t: t.read() for t in read_header(file) if t.name.startswith("mtp.")}
    write_file(file, list(tensors), tensors.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--steps", type=int, default=800, help="0 keeps the model that is there")
    parser.add_argument("--draft-steps", type=int, default=500)
    arguments, rng = parser.parse_args(), random.Random(3)
    if arguments.steps:
        make_model(arguments.out, arguments.steps)
    add_draft_layer(arguments.out, arguments.draft_steps)

    llm = dsjax.load(arguments.out, speculate=3)
    print(f"loss on new stories, as stored: {-np.concatenate(llm.score([story(rng) for _ in range(50)])).mean():.3f}")
    print(llm.generate("Once upon a time", seed=0)[0].text)
    print(f"drafts accepted: {llm.stats.acceptance}")


if __name__ == "__main__":
    main()
