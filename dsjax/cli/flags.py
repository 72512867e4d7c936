"""The groups of flags that commands share. A flag that is left out takes the default of the Python API."""

import functools
import inspect
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from dsjax.errors import InputError

Group = dict[str, tuple[Any, str]]

MODEL: Group = {
    "model": (str, "A Hub id, a folder, or demo (the default)."),
    "mesh": (str, "Sizes such as tp=2,ep=4, a preset's name, or a TOML file. By default, one that fits."),
    "dtype": (str, "bfloat16 (the default) or float32."),
    "cache_dtype": (str, "bfloat16, float32 or fp8. By default, the same as --dtype."),
    "max_context": (int, "The most tokens in one request."),
    "max_requests": (int, "The most requests that run at once on each rank."),
    "cache_tokens": (int, "The tokens that each rank's cache holds."),
    "prefill_chunk": (int, "The most prompt tokens in one step."),
    "prefix_cache": (bool, "Reuse the cache of prompts that begin the same way (the default)."),
    "speculate": (int, "Tokens that the checkpoint's draft layers propose for each step."),
    "expert_cache": (str, "Leave the routed experts on disk, with a cache of this size, such as 8GiB."),
    "lock_weights": (bool, "Keep the system from paging weights out."),
    "layers": (int, "Load only the first layers."),
    "kernels": (str, "auto (the default) or xla."),
}
SHAPES: Group = {  # for commands that need no weights
    "model": (str, "A preset such as v4-flash, a config.json, a folder, a Hub id, or demo."),
    **{name: MODEL[name] for name in ("mesh", "dtype", "cache_dtype", "prefill_chunk", "layers", "kernels")},
}
SAMPLING: Group = {
    "max_tokens": (int, "The most new tokens: by default 256, or for a chat the rest of the context."),
    "temperature": (float, "0 is greedy. By default, the checkpoint's."),
    "top_k": (int, "Keep the likeliest tokens, by count."),
    "top_p": (float, "Keep the likeliest tokens, by total probability."),
    "min_p": (float, "Drop tokens under this share of the likeliest one's probability."),
    "seed": (int, "Makes sampling repeatable."),
    "n": (int, "Completions for each prompt."),
    "stop": (list[str], "End before this text. May be repeated."),
    "ignore_eos": (bool, "Go on past the end-of-sequence token."),
    "logprobs": (int, "Report each token's log-probability, and those of this many likeliest tokens."),
    "logit_bias": (str, 'JSON such as {"17": -100}, from token ids to biases.'),
    "presence_penalty": (float, "Taken from the logit of each token that was generated."),
    "frequency_penalty": (float, "The same, once for each time."),
    "repetition_penalty": (float, "Divides the logits of tokens in the prompt or the output."),
    "prompt_logprobs": (int, "As --logprobs, for the prompt's tokens."),
    "response_format": (str, 'JSON such as {"type": "json_object"}, in the form that OpenAI takes.'),
}
HOSTS: Group = {
    "distributed": (bool, "Join the other hosts of a Slurm job or a TPU pod."),
    "coordinator": (str, "HOST:PORT of the first host, to join hosts without a cluster manager."),
    "hosts": (int, "With --coordinator, how many hosts there are."),
    "host_index": (int, "With --coordinator, which one this is, from 0."),
}


def with_flags(**groups: Group) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Turns each named parameter of a command into a group of flags, and passes it those that were given."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def run(**values: Any) -> None:
            for group, flags in groups.items():
                values[group] = {name: _parse(name, v) for name in flags if (v := values.pop(name)) not in (None, [])}
            command(**values)

        own = [parameter for name, parameter in inspect.signature(command).parameters.items() if name not in groups]
        shared = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=_flag(group, name, *flag))
            for group, flags in groups.items()
            for name, flag in flags.items()
        ]
        run.__signature__ = inspect.Signature(own + shared)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in own + shared}
        return run

    return decorate


def numbers(flag: str, text: str | None, least: int = 0) -> list[int] | None:
    """Reads a list such as 0,512,8K."""
    if text is None:
        return None
    matches = [re.fullmatch(r"\s*([0-9]{1,9})([KM]?)\s*", item.upper()) for item in text.split(",")]
    values = [int(match[1]) << {"": 0, "K": 10, "M": 20}[match[2]] for match in matches if match]
    if len(values) < len(matches) or min(values) < least:
        raise InputError(f"--{flag} must be whole numbers from {least} up, such as 1,64,8K, not {text!r}")
    return values


def picture(path: Path | None) -> Path | None:
    if path and (path.suffix.lower() not in (".png", ".svg", ".pdf") or not path.parent.is_dir()):
        raise InputError(f"cannot write {path}: --plot needs a PNG, SVG or PDF file in a folder that exists")
    return path


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def _flag(group: str, name: str, kind: Any, text: str) -> Any:
    spellings = ("--n", "-n") if name == "n" else ()
    return Annotated[
        kind | None, typer.Option(*spellings, help=text, rich_help_panel=group.capitalize(), show_default=False)
    ]


def _parse(name: str, value: Any) -> Any:
    try:
        return json.loads(value) if name in ("logit_bias", "response_format") else value
    except ValueError as error:
        raise InputError(f"--{name.replace('_', '-')} is not valid JSON: {error}") from None
