"""Live comparisons with transformers."""

import numpy as np
import pytest

import dsjax
from dsjax.checkpoint.source import DEMO
from tests import tiny
from tests.conftest import SMALL
from tests.helpers import close, greedy_drafts

pytestmark = pytest.mark.reference


@pytest.mark.parametrize("family", tiny.SETTINGS)
def test_the_stored_references_are_current(checkpoint, family):
    from scripts.make_references import compute

    live, stored = compute(checkpoint(family)), tiny.reference(family)
    close(live["logits"], stored["logits"])
    np.testing.assert_array_equal(live["greedy"], stored["greedy"])


def test_the_demo_is_a_checkpoint_that_transformers_agrees_on(llm):
    import torch

    from scripts.reference_model import reference_model

    [out] = llm("demo").generate("Once upon a time", seed=0, max_tokens=124, ignore_eos=True)
    tokens = out.prompt_token_ids + out.token_ids
    close(
        llm("demo").logits(tokens),
        reference_model(DEMO, torch.float32)(torch.tensor([tokens])).logits[0].detach(),
        1e-3,
    )


@pytest.mark.parametrize("original_format", [True, False])
@pytest.mark.parametrize("family", ["v4", "glm"])
def test_a_model_that_transformers_saved(checkpoint, tmp_path, family, original_format):
    """Pitfall 21: its own names, its own config, and its fused experts."""
    import torch

    from scripts.reference_model import reference_model

    reference_model(checkpoint(family), torch.float32).save_pretrained(tmp_path, save_original_format=original_format)
    close(dsjax.load(tmp_path, **SMALL).logits(tiny.TOKENS[:256]), tiny.reference(family)["logits"][:256])


@pytest.mark.parametrize("family", ["glm", "v3.2", "v3"])
def test_mtp_is_one_of_transformers_decoder_layers(checkpoint, tmp_path, family):
    """The draft layer is saved as a model of one layer, which takes its input as embeddings."""
    import torch

    from scripts.reference_model import reference_model

    folder = tiny.edited_copy(checkpoint(f"{family}+mtp"), tmp_path / "whole", index_share_for_mtp_iteration=False)
    prefix, own = f"model.layers.{tiny.SETTINGS[family]['num_hidden_layers']}.", {}

    def keep_the_draft_layer(tensors):
        own.update({name.removeprefix(prefix): tensors[name] for name in tensors if name.startswith(prefix)})
        for name in [name for name in tensors if name.startswith("model.layers.")]:
            del tensors[name]
        tensors |= {f"model.layers.0.{name}": value for name, value in own.items()}
        tensors["model.norm.weight"] = own["shared_head.norm.weight"]

    shape = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "indexer_types": ["full"]}
    layer = reference_model(tiny.edited_copy(folder, tmp_path / "layer", keep_the_draft_layer, **shape), torch.float32)
    main, tokens = reference_model(checkpoint(family), torch.float32).model, np.int32(tiny.TOKENS[:100])
    weights = {name: torch.tensor(value.astype("f4")) for name, value in own.items() if "norm" in name or "eh_" in name}

    def joined(following, states):
        pairs = (main.embed_tokens(torch.tensor(following)), "enorm.weight"), (states, "hnorm.weight")
        normed = [torch.nn.functional.rms_norm(x, x.shape[-1:], weights[name], 1e-6) for x, name in pairs]
        return torch.cat(normed, dim=-1) @ weights["eh_proj.weight"].T

    drafts, logits, every = greedy_drafts(dsjax.load(folder, speculate=3, **SMALL).model, tokens, 98)
    with torch.no_grad():
        inputs = joined(tokens[1:], main(torch.tensor(tokens[None, :-1])).last_hidden_state[0])
        for draft in drafts[:2].tolist():
            inputs = torch.cat(
                [inputs, joined([draft], layer.model(inputs_embeds=inputs[None]).last_hidden_state[0, -1:])]
            )
        expected = layer(inputs_embeds=inputs[None]).logits[0]
    close(every[:99], expected[:99])
    close(logits, expected[98:])


@pytest.mark.parametrize("family", ["v4", "glm"])
def test_transformers_loads_a_bfloat16_export(checkpoint, tmp_path, family):
    import torch
    from transformers import AutoModelForCausalLM

    dsjax.convert(checkpoint(family), tmp_path / "orbax")
    dsjax.convert(tmp_path / "orbax", tmp_path / "wide", to="safetensors", dtype="bfloat16")
    model, report = AutoModelForCausalLM.from_pretrained(
        tmp_path / "wide", dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values())
    tokens = tiny.TOKENS[:128]
    close(model(torch.tensor([tokens])).logits[0].detach(), dsjax.load(tmp_path / "wide", **SMALL).logits(tokens))


def assert_captures_match(folder, tokens):
    import torch

    from scripts.reference_model import reference_model

    model, theirs = reference_model(folder, torch.float32), {}
    for name, module in model.named_modules():
        if kind := next((kind for kind in ("Indexer", "Router") if type(module).__name__.endswith(kind)), None):
            key = kind, int(name.split(".")[2])
            module.register_forward_hook(lambda _, __, out, key=key: theirs.__setitem__(key, out))
    with torch.no_grad():
        states = model(torch.tensor([tokens]), output_hidden_states=True).hidden_states
    ours = dsjax.load(folder, **SMALL).capture(tokens)
    close(ours["residual"][0], states[1][0], 1e-3)
    assert list(ours["experts"]) == [layer for kind, layer in theirs if kind == "Router"]
    for (kind, layer), out in theirs.items():
        if kind == "Router":
            for own, other in zip((ours["expert_weights"], ours["experts"]), out[1:], strict=True):
                pairs = (own[layer], ours["experts"][layer]), (other.numpy(), out[2].numpy())
                close(*(np.take_along_axis(values, experts.argsort(axis=1), axis=1) for values, experts in pairs))
        else:  # with too few rows to choose from, transformers lists later ones, which its mask then hides
            picks = [{row for row in rows if 0 <= row <= at} for at, rows in enumerate(out[0].tolist())]
            assert [set(rows) - {-1} for rows in ours["selected"][layer].tolist()] == picks
    assert bool(ours["selected"]) == any(kind == "Indexer" for kind, _ in theirs)


@pytest.mark.parametrize("family", ["v4", "glm"])
def test_captures(checkpoint, family):
    assert_captures_match(checkpoint(family), tiny.TOKENS[:256])


@pytest.mark.parametrize("name", ["v4-mtp", "v4-dspark", "glm-dsa", "v3.2", "v3"])
def test_captures_on_the_golden_models(shared, shared_checkpoint, name):
    assert_captures_match(
        shared_checkpoint(f"golden/{name}.json"), np.load(shared / f"golden/{name}.npz")["tokens"].tolist()
    )
