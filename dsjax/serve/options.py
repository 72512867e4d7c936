"""A request's sampling options, under vLLM's names."""

import dataclasses
import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, Self

from dsjax.config import SAMPLING_VALIDATORS, Config
from dsjax.errors import InputError, require_count, validate_number
from dsjax.text.conversation import CHAT_OPTIONS

MAX_LOGPROBS = 20
MAX_SAMPLES = 16_384


@dataclass(frozen=True)
class SamplingOptions:
    max_tokens: int = 256
    temperature: float = 1.0
    top_k: int = 0  # 0 or -1: no limit
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    n: int = 1
    stop: Sequence[str] = ()
    ignore_eos: bool = False
    logprobs: int | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    prompt_logprobs: int | None = None
    response_format: Mapping[str, Any] | None = None

    @classmethod
    def of(cls, config: Config, *layers: Mapping[str, Any]) -> Self:
        """Checks options. Each layer overrides those before it and the checkpoint's defaults, except with None."""
        for name in set().union(*layers) - set(OPTION_NAMES):
            known = f"the options are {', '.join(OPTION_NAMES)}, and for a chat's messages {', '.join(CHAT_OPTIONS)}"
            raise InputError(f"unknown option {name!r}; {known}")
        given: dict[str, Any] = dict(config.sampling_defaults) | {
            name: value for layer in layers for name, value in layer.items() if value is not None
        }
        stop = given.get("stop", ())
        stop = [stop] if isinstance(stop, str) else stop
        if not isinstance(stop, list | tuple) or not all(isinstance(text, str) and text for text in stop):
            raise InputError(f"stop must be a string or a list of strings, none of them empty, not {given['stop']!r}")
        given |= {"stop": tuple(stop), "logit_bias": _logit_bias(given.get("logit_bias", {}), config.vocab)}
        return cls(**given)

    def __post_init__(self) -> None:
        require_count("max_tokens", self.max_tokens)
        require_count("n", self.n, most=MAX_SAMPLES)
        for name in ("logprobs", "prompt_logprobs"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name), least=0, most=MAX_LOGPROBS)
        if self.seed is not None and (isinstance(self.seed, bool) or not isinstance(self.seed, Integral)):
            raise InputError(f"seed must be a whole number, not {self.seed!r}")
        if not isinstance(self.ignore_eos, bool):
            raise InputError(f"ignore_eos must be true or false, not {self.ignore_eos!r}")
        for name, validate in SAMPLING_VALIDATORS.items():
            validate(name, getattr(self, name))
        validate_number("presence_penalty", self.presence_penalty, -2, 2)
        validate_number("frequency_penalty", self.frequency_penalty, -2, 2)

    def stop_ids(self, config: Config) -> tuple[int, ...]:
        return () if self.ignore_eos else config.eos_ids

    @property
    def adjusts_logits(self) -> bool:
        return bool(self.logit_bias or self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)


OPTION_NAMES = tuple(option.name for option in dataclasses.fields(SamplingOptions))


def sample_key(seed: int, sample: int) -> tuple[int, int]:
    """The two words of the random key for one of a request's `n` samples."""
    digest = hashlib.blake2b(f"{int(seed)} {sample}".encode(), digest_size=8).digest()
    return int.from_bytes(digest[:4], "little"), int.from_bytes(digest[4:], "little")


def _logit_bias(bias: Any, vocab: int) -> dict[int, float]:
    """JSON can only spell the token ids as strings."""
    if not isinstance(bias, Mapping):
        raise InputError(f"logit_bias must map token ids to numbers, not {bias!r}")
    parsed = {}
    for token, value in bias.items():
        token_id = int(token) if isinstance(token, str) and token.isdecimal() and len(token) < 10 else token
        require_count("a token id in logit_bias", token_id, least=0, most=vocab - 1)
        if value != -math.inf:
            validate_number("a logit_bias", value, -1e30, 1e30)
        parsed[int(token_id)] = float(value)
    if list(parsed.values()).count(-math.inf) == vocab:
        raise InputError("logit_bias bans every token")
    return parsed
