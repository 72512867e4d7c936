"""What the engine runs: a request for new tokens, or one that reads the model's view of its own tokens."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from dsjax.errors import ComputationError, InputError
from dsjax.serve.options import SamplingOptions
from dsjax.serve.sampling import Samples
from dsjax.serve.scheduler import Sequence
from dsjax.text.grammar import Guide
from dsjax.text.reply import Parts, ReplyParser
from dsjax.text.stream import TextStream

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class Completion:
    text: str  # empty if the checkpoint has no tokenizer
    token_ids: list[int]  # the new tokens, with the one that ended the request
    finish_reason: FinishReason
    logprobs: list[dict[int, float]] | None  # for each new token: itself first, then the likeliest ones
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, float] | None] | None = None  # as `logprobs`; the first token has none


@dataclass(frozen=True, kw_only=True)
class Reply(Completion):
    """A completion in a chat. Its `text` is all that the model wrote, markup included."""

    reasoning: str
    content: str
    tool_calls: list[dict[str, Any]]  # in OpenAI's form

    @property
    def message(self) -> dict[str, Any]:
        """To be appended to the conversation."""
        return Parts(self.reasoning, self.content, self.tool_calls).message


@dataclass(eq=False)
class Request(Sequence):
    options: SamplingOptions = field(default_factory=SamplingOptions)
    key: tuple[int, int] = (0, 0)
    done: bool = False
    guide: Guide | None = None
    error: Exception | None = None  # raised by its own grammar or output processing, during a step

    @property
    def wants_logits(self) -> bool:
        return False

    def wants_scores(self, start: int) -> int | None:
        """For a chunk from `start`: with how many of the likeliest tokens it is scored, if it is."""
        return None

    def read(self, start: int, values: Any) -> None:
        """Takes a chunk's logits or its scores."""


@dataclass(eq=False)
class Sampling(Request):
    stop_ids: tuple[int, ...] = ()
    text: TextStream | None = None  # a `ReplyParser` in a chat
    prompt_logprobs: list[dict[int, float] | None] | None = None
    logprobs: list[dict[int, float]] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    accepted: int = 0  # new tokens that `accept` has taken in completely

    def wants_scores(self, start: int) -> int | None:
        return self.options.prompt_logprobs if start + 1 < self.prompt_length else None

    def read(self, start: int, values: Samples) -> None:
        assert self.prompt_logprobs
        for row in range(min(len(values.tokens), self.prompt_length - 1 - start)):
            self.prompt_logprobs[start + 1 + row] = _logprobs(values, row, self.options.prompt_logprobs or 0)

    def accept(self, samples: Samples, row: tuple[int, int]) -> None:
        """Takes the next token from a step's samples."""
        token = int(samples.tokens[row])
        if token < 0:
            self.done = True
            return
        self.tokens.append(token)
        if (count := self.options.logprobs) is not None:
            self.logprobs.append(_logprobs(samples, row, count))
        stopped, full = token in self.stop_ids, len(self.tokens) == self.limit
        if self.text:
            if not stopped:
                self.text.add(token)
            if stopped or full:
                self.text.close(is_truncated=not stopped)
            stopped |= self.text.stopped
        if stopped or full:
            has_calls = isinstance(self.text, ReplyParser) and self.text.call_count
            self.finish_reason, self.done = "length" if not stopped else "tool_calls" if has_calls else "stop", True
        self.accepted += 1

    def drop_unaccepted(self) -> None:
        """Undoes an `accept` that was interrupted. The token will be drawn again."""
        del self.tokens[self.prompt_length + self.accepted :], self.logprobs[self.accepted :]
        if self.text:
            self.text.rebuild(self.tokens[self.prompt_length :])

    def require_no_failure(self) -> None:
        if self.error:
            raise ComputationError(f"output processing failed with {type(self.error).__name__}") from self.error
        if self.done and self.finish_reason is None:
            if self.guide:
                cause = self.guide.error or "logit_bias bans every token that it allows, or the logits are not finite"
                raise InputError(f"the constraint could not be kept: {cause}")
            raise ComputationError(f"no token can follow position {len(self.tokens) - 1}: the logits are not finite")

    def completion(self) -> Completion:
        self.require_no_failure()
        assert self.finish_reason
        prompt, new = self.tokens[: self.prompt_length], self.tokens[self.prompt_length :]
        text, logprobs = self.text.text if self.text else "", None if self.options.logprobs is None else self.logprobs
        if not isinstance(self.text, ReplyParser):
            return Completion(text, new, self.finish_reason, logprobs, prompt, self.prompt_logprobs)
        parts = self.text.get_parts()
        return Reply(text, new, self.finish_reason, logprobs, prompt, self.prompt_logprobs, **vars(parts))


def _logprobs(samples: Samples, row: Any, count: int) -> dict[int, float]:
    top = zip(samples.top_tokens[row][:count].tolist(), samples.top_logprobs[row].tolist(), strict=False)
    return {int(samples.tokens[row]): float(samples.logprobs[row]), **dict(top)}


@dataclass(eq=False)
class Reading(Request):
    """Fills `values` with each position's logits [tokens, V], or with its next token's log-probability [tokens]."""

    reuses: bool = False
    values: np.ndarray = field(default_factory=lambda: np.empty(0))

    @property
    def wants_logits(self) -> bool:
        return self.values.ndim == 2

    def wants_scores(self, start: int) -> int | None:
        return None if self.wants_logits else 0

    def read(self, start: int, values: Any) -> None:
        values = values if self.wants_logits else values.logprobs
        self.values[start : start + len(values)] = values
        self.done = start + len(values) == self.limit
