"""Chat templates beside transformers, and the server under lm-eval."""

import os
from pathlib import Path

import huggingface_hub
import pytest

from dsjax.checkpoint.source import DEMO, Source
from dsjax.config import parse_config
from dsjax.serve.intake import Intake
from tests import tiny
from tests.helpers import close, serving
from tests.test_chat import HELLO, WEATHER, history
from tests.test_server import FLAGS

pytestmark = pytest.mark.reference

TURNS = [
    {"role": "system", "content": "Be brief. "},
    {"role": "user", "content": "a b\r\n<i>é & 🦊</i>"},
    {"role": "assistant", "content": "<think>Hm.</think>\nWell."},
    *HELLO,
]


def assert_same_prompts(folder, cases):
    from transformers import AutoTokenizer

    config = parse_config(tiny.SETTINGS["glm"] | {"vocab_size": 50_000})
    ours, theirs = Intake(config, Source.find(folder).tokenizer(), 4096), AutoTokenizer.from_pretrained(folder)
    for messages, options in cases:
        named = {"enable_thinking" if name == "thinking" else name: value for name, value in options.items()}
        given = [message | {"content": message["content"] or ""} for message in messages]
        expected = theirs.apply_chat_template(given, add_generation_prompt=True, tokenize=False, **named)
        assert ours.render(messages, options)[1].text == expected
        assert (
            ours.replies(messages, options)[0].tokens
            == theirs.apply_chat_template(given, add_generation_prompt=True, **named)["input_ids"]
        )


def test_smollm():
    folder = huggingface_hub.snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["tok*", "config.json"]
    )
    assert_same_prompts(folder, [(HELLO, {}), (TURNS, {})])


@pytest.mark.parametrize(
    "template", [DEMO / "chat_template.jinja", *filter(None, os.environ.get("CHAT_TEMPLATES", "").split(os.pathsep))]
)
def test_templates_with_tools_and_thinking(tmp_path, template):
    """Pitfall 33. `CHAT_TEMPLATES` lists further files, such as GLM's."""
    from transformers import PreTrainedTokenizerFast

    tokenizer = PreTrainedTokenizerFast(
        tokenizer_file=str(DEMO / "tokenizer.json"), chat_template=Path(template).read_text()
    )
    tokenizer.add_special_tokens({"additional_special_tokens": ["[gMASK]", "<sop>", "<|user|>", "<|assistant|>"]})
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "<arg_key>"])
    tokenizer.save_pretrained(tmp_path)
    calling = history({"city": "Bé", "days": [2]})
    cases = [(TURNS, {}), (TURNS, {"thinking": False}), (calling, {"tools": [WEATHER], "thinking": True})]
    efforts = ["high", "max"] * ("reasoning_effort" in Path(template).read_text())
    assert_same_prompts(tmp_path, cases + [(HELLO, {"reasoning_effort": effort}) for effort in efforts])


def test_lm_eval_scores_as_dsjax_does(llm, tmp_path):
    import lm_eval
    from transformers import PreTrainedTokenizerFast

    questions = [
        {"start": "Once upon a", "ends": [" time", " fox", " river bank"], "right": 0},
        {"start": "Every day, Pip liked to", "ends": [" lantern", " count the stars"], "right": 1},
    ]
    PreTrainedTokenizerFast(tokenizer_file=str(DEMO / "tokenizer.json"), eos_token="<|end|>").save_pretrained(tmp_path)

    def dataset(**_):
        import datasets

        return {"test": datasets.Dataset.from_list(questions)}

    task = {"task": "stories", "custom_dataset": dataset, "test_split": "test", "output_type": "multiple_choice"}
    task |= {"doc_to_text": "start", "doc_to_choice": "ends", "doc_to_target": "right", "target_delimiter": ""}
    with serving(*FLAGS) as (_, url):
        arguments = {"model": "demo", "base_url": f"{url}/v1/completions", "tokenizer": str(tmp_path), "batch_size": 2}
        results = lm_eval.simple_evaluate("local-completions", arguments, tasks=[task], bootstrap_iters=0)
    assert results["results"]["stories"]["acc,none"] == 1
    demo = llm("demo")
    for question, sample in zip(questions, results["samples"]["stories"], strict=True):
        scores = demo.score([question["start"] + end for end in question["ends"]])
        skipped = len(demo.tokenizer.encode(question["start"])) - 1
        close([value for value, _ in sample["filtered_resps"]], [score[skipped:].sum() for score in scores])
