"""OpenAI's completions and chat completions: a request's body in, and its response or its chunks out."""

import functools
import hashlib
import itertools
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dsjax.errors import InputError, require_choice, require_count
from dsjax.serve.intake import Intake
from dsjax.serve.options import MAX_LOGPROBS, SamplingOptions
from dsjax.serve.requests import Sampling
from dsjax.text.reply import Parts, ReplyParser
from dsjax.text.tokenizer import Tokenizer

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
Json = dict[str, Any]

_LABELS = (
    "model",
    "user",
    "metadata",
    "safety_identifier",
    "prompt_cache_key",
)  # these say who asks, and change nothing
_NEUTRAL = {"suffix": "", "store": False, "service_tier": "auto", "modalities": ["text"]}


@dataclass
class _Choice:
    """A request, and how much of it the client has had."""

    request: Sampling
    tokens: int = 0
    offset: int = 0
    started: bool = False
    ended: bool = False


class Call:
    """One body, as the engine's requests. `defaults` are options for those that it leaves out."""

    kinds: tuple[str, str, str]  # an id's prefix, a response's object and a chunk's

    def __init__(
        self, body: Mapping[str, Any], intake: Intake, defaults: Mapping[str, Any], model: str, tenant_id: int = 0
    ) -> None:
        """Prefixes are shared only among calls with the same `tenant_id` and the same `cache_salt` in their body."""
        fields = {name: value for name, value in body.items() if value is not None and name not in _LABELS}
        for name, neutral in (_NEUTRAL | {"best_of": fields.get("n", 1)}).items():
            if (value := fields.pop(name, neutral)) != neutral:
                raise InputError(f"{name}={value!r} is not supported")
        if "prompt_logprobs" in fields:
            raise InputError(f"prompt_logprobs is not in OpenAI's API; use echo and logprobs at {COMPLETIONS}")
        self.stream, extras = fields.pop("stream", False), fields.pop("stream_options", {})
        require_choice("stream", self.stream, (True, False))
        if not isinstance(extras, dict) or any(value for name, value in extras.items() if name != "include_usage"):
            raise InputError("stream_options may have include_usage, and nothing else")
        require_choice("include_usage", extras.get("include_usage"), (None, True, False))
        self._with_usage, self._tokenizer = extras.get("include_usage"), intake.tokenizer
        cache_salt = _hash_cache_salt(tenant_id, fields.pop("cache_salt", None))
        self._spell = functools.cache(functools.partial(_decode_token, intake.tokenizer))
        self.by_prompt = self._requests(fields, intake, defaults)
        self.requests = list(itertools.chain(*self.by_prompt))
        self._choices = list(map(_Choice, self.requests))
        for request in self.requests:
            request.cache_salt = cache_salt
        self._head = {
            "id": f"{self.kinds[0]}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": body.get("model") or model,
        }

    def _requests(self, fields: Json, intake: Intake, defaults: Mapping[str, Any]) -> list[list[Sampling]]:
        raise NotImplementedError

    def _news(self, choice: _Choice, text: str, *, whole: bool) -> Json:
        """A choice's fields, for this `text` and the tokens from `choice.tokens` on."""
        raise NotImplementedError

    @property
    def done(self) -> bool:
        return all(request.done for request in self.requests)

    def response(self) -> Json:
        choices = [self._advance(n, choice, whole=True) for n, choice in enumerate(self._choices)]
        return {**self._head, "object": self.kinds[1], "choices": choices, "usage": self._usage()}

    def chunks(self) -> list[Json]:
        """What is new since the last call. It must not run during a step.

        Top log-probabilities are lazy iterators, which may be consumed on another thread.
        """
        ready = [
            (n, c)
            for n, c in enumerate(self._choices)
            if not c.ended and (c.request.done or c.request.accepted > c.tokens)
        ]
        head = {**self._head, "object": self.kinds[2], **({"usage": None} if self._with_usage else {})}
        chunks = [head | {"choices": [self._advance(n, choice, whole=False)]} for n, choice in ready]
        return chunks + ([head | {"choices": [], "usage": self._usage()}] if self.done and self._with_usage else [])

    def _advance(self, index: int, choice: _Choice, *, whole: bool) -> Json:
        request = choice.request
        request.require_no_failure()
        news = self._news(choice, request.text.take() if request.text else "", whole=whole)
        choice.tokens, choice.started, choice.ended = request.accepted, True, request.done
        return {"index": index, "finish_reason": request.finish_reason, **news}

    def _usage(self) -> Json:
        prompt, new = sum(group[0].prompt_length for group in self.by_prompt), sum(map(self._count, self.requests))
        return {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}

    def _count(self, request: Sampling) -> int:
        return request.accepted


def _decode_token(tokenizer: Tokenizer | None, token: int) -> str:
    return tokenizer.decode([token], special=True) if tokenizer else f"token_id:{token}"


def _hash_cache_salt(tenant_id: int, cache_salt: object) -> bytes:
    if cache_salt is not None and not (isinstance(cache_salt, str) and cache_salt):
        raise InputError(f"cache_salt must be a non-empty string, not {cache_salt!r}")
    return hashlib.sha256(ascii((tenant_id, cache_salt)).encode()).digest()


def prompts_of(body: Mapping[str, Any]) -> list[Any]:
    prompt = body.get("prompt")
    return prompt if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list) else [prompt]


class CompletionCall(Call):
    kinds = ("cmpl", "text_completion", "text_completion")

    def _requests(self, fields: Json, intake: Intake, defaults: Mapping[str, Any]) -> list[list[Sampling]]:
        prompts, self._echo = prompts_of(fields), fields.pop("echo", False)
        require_choice("echo", self._echo, (True, False))
        if fields.pop("prompt", None) is None:
            raise InputError("the request has no prompt")
        self._only_echo = self._echo and fields.get("max_tokens") == 0  # one token is sampled, and left out
        fields = {**defaults, **fields} | ({"max_tokens": 1} if self._only_echo else {})
        options = SamplingOptions.of(
            intake.config, fields | {"prompt_logprobs": fields.get("logprobs") if self._echo else None}
        )
        groups = [intake.samplings(prompt, options) for prompt in prompts]
        self._texts = {r: p for p, group in zip(prompts, groups, strict=True) for r in group if isinstance(p, str)}
        return groups

    def _count(self, request: Sampling) -> int:
        return 0 if self._only_echo else request.accepted

    def _width(self, token: int, *, shown: bool) -> int:
        """How many characters of the text start in a token. A special one is there only if it is `shown`."""
        if not self._tokenizer or (not shown and self._spell(token) in self._tokenizer.special):
            return 0
        return sum(byte >> 6 != 2 for byte in self._tokenizer.bytes_of(token))

    def _news(self, choice: _Choice, text: str, *, whole: bool) -> Json:
        request, echo = choice.request, self._echo and not choice.started
        prompt, end = request.prompt_length, request.prompt_length + self._count(request)
        tokens, text = request.tokens[0 if echo else prompt + choice.tokens : end], "" if self._only_echo else text
        if echo and self._tokenizer:
            text = (self._texts.get(request) or self._tokenizer.decode(tokens[:prompt], special=True)) + text
        news: Json = {"text": text, "logprobs": None} | ({"finish_reason": "length"} if self._only_echo else {})
        if request.options.logprobs is None:
            return news
        tops = [*(request.prompt_logprobs or [] if echo else []), *request.logprobs[choice.tokens : end - prompt]]
        spelled = list(map(self._spell, tokens))
        widths = [
            self._width(token, shown=echo and n < prompt and (n > 0 or text.startswith(spelled[0])))
            for n, token in enumerate(tokens)
        ]
        *offsets, choice.offset = itertools.accumulate(widths, initial=choice.offset)
        # Where tokens are spelt alike, the likeliest one's figure stands.
        lazy = ({self._spell(t): top[t] for t in sorted(top, key=top.__getitem__)} if top else None for top in tops)
        ranked = list(lazy) if whole else lazy
        own = [top and top[token] for token, top in zip(tokens, tops, strict=True)]
        return news | {
            "logprobs": {"tokens": spelled, "token_logprobs": own, "top_logprobs": ranked, "text_offset": offsets}
        }


class ChatCall(Call):
    kinds = ("chatcmpl", "chat.completion", "chat.completion.chunk")

    def _requests(self, fields: Json, intake: Intake, defaults: Mapping[str, Any]) -> list[list[Sampling]]:
        wanted, count = fields.pop("logprobs", None), fields.pop("top_logprobs", 0)
        asked = {} if wanted is None else {"logprobs": count if wanted else None}
        require_choice("logprobs", wanted, (None, True, False))
        require_count("top_logprobs", count, least=0, most=MAX_LOGPROBS)
        if count and not wanted:
            raise InputError("top_logprobs needs logprobs to be true")
        # Thinking is switched in DeepSeek's and Z.ai's way, or in vLLM's.
        if isinstance(fields.get("thinking"), dict):
            require_choice("thinking", fields["thinking"], ({"type": "enabled"}, {"type": "disabled"}))
            fields["thinking"] = fields["thinking"]["type"] == "enabled"
        switches, names = fields.pop("chat_template_kwargs", {}), {"enable_thinking", "thinking", "reasoning_effort"}
        if not isinstance(switches, dict) or switches.keys() - names:
            raise InputError(f"chat_template_kwargs may have only {', '.join(sorted(names))}")
        others = [(name.removeprefix("enable_"), value) for name, value in switches.items()]
        for name, value in [*others, ("max_tokens", fields.pop("max_completion_tokens", None))]:
            if value is not None and fields.setdefault(name, value) != value:
                raise InputError(f"{name} is given twice, in ways that differ")
        messages = fields.pop("messages", None)
        return [intake.replies(messages, {**defaults, **fields, **asked})]

    def _news(self, choice: _Choice, text: str, *, whole: bool) -> Json:
        request, parser = choice.request, choice.request.text
        assert isinstance(parser, ReplyParser)
        parts = parser.take_parts()
        news = {"message": parts.message} if whole else {"delta": _delta(parts, parser.call_count, choice.started)}
        return news | {"logprobs": self._logprobs(request, choice.tokens)}

    def _logprobs(self, request: Sampling, start: int) -> Json | None:
        if (count := request.options.logprobs) is None:
            return None

        def entry(token: int, logprob: float) -> Json:
            assert self._tokenizer
            return {"token": self._spell(token), "logprob": logprob, "bytes": list(self._tokenizer.bytes_of(token))}

        def described(top: dict[int, float]) -> Json:
            likeliest = sorted(top.items(), key=lambda item: -item[1])[:count]
            return entry(*next(iter(top.items()))) | {"top_logprobs": list(itertools.starmap(entry, likeliest))}

        return {"content": list(map(described, request.logprobs[start:]))}


def _delta(parts: Parts, calls: int, started: bool) -> Json:
    numbered = [{"index": n, **call} for n, call in enumerate(parts.tool_calls, calls - len(parts.tool_calls))]
    fields = {"reasoning_content": parts.reasoning, "content": parts.content, "tool_calls": numbered}
    return ({} if started else {"role": "assistant", "content": ""}) | {name: x for name, x in fields.items() if x}


CALLS: dict[str, type[Call]] = {COMPLETIONS: CompletionCall, CHAT: ChatCall}
