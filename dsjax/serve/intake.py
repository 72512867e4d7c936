"""Turns what users ask for into the engine's requests, which are checked but not yet added. Any thread may do so."""

import secrets
from collections.abc import Mapping
from typing import Any

import numpy as np

from dsjax.config import Config
from dsjax.errors import InputError
from dsjax.serve.hosts import broadcast_object
from dsjax.serve.options import SamplingOptions, sample_key
from dsjax.serve.prompts import encode_prompt, reject_overlong_text, require_short, require_tokenizer
from dsjax.serve.requests import Reading, Sampling
from dsjax.text.chat import ChatFormat, Prompt
from dsjax.text.conversation import CHAT_OPTIONS, Conversation
from dsjax.text.grammar import Grammars, schema_of
from dsjax.text.reply import ReplyForm, create_text_stream
from dsjax.text.tokenizer import Tokenizer


class Intake:
    def __init__(self, config: Config, tokenizer: Tokenizer | None, max_context: int) -> None:
        self.config, self.tokenizer, self.max_context = config, tokenizer, max_context
        self._format: Any = tokenizer and ChatFormat(config, tokenizer)
        self._grammars: Any = tokenizer and Grammars(config, tokenizer)

    def samplings(
        self, prompt: object, options: SamplingOptions, form: ReplyForm | None = None, functions: Any = ()
    ) -> list[Sampling]:
        """The `n` requests for a prompt. A reply in a chat has a `form`, and may have to call one of `functions`."""
        tokens = encode_prompt(prompt, self.tokenizer, self.config.vocab, self.max_context - 1)
        schema, guide, scored = schema_of(options.response_format), None, options.prompt_logprobs is not None
        if options.stop:
            require_tokenizer(self.tokenizer, "match stop strings")
        if schema is not None or functions:
            require_tokenizer(self.tokenizer, "constrain its output")
            if options.ignore_eos or (schema is not None and form and form.markup):
                raise InputError(
                    "constrained output cannot be combined with ignore_eos, nor response_format with tools"
                )
            guide = self._grammars.guide(form or ReplyForm(thinking=False), schema, functions)
        seed = broadcast_object(secrets.randbits(64)) if options.seed is None else options.seed
        family = secrets.token_bytes(16) if options.n > 1 and not scored else b""
        return [
            Sampling(
                tokens=list(tokens),
                limit=min(len(tokens) + options.max_tokens, self.max_context),
                family=family,
                reuses=not scored,
                takes_drafts=guide is None,
                options=options,
                key=sample_key(seed, sample),
                prompt_logprobs=[None] * len(tokens) if scored else None,
                stop_ids=options.stop_ids(self.config),
                text=create_text_stream(self.tokenizer, options.stop, form) if self.tokenizer else None,
                guide=guide and guide.copy(),
            )
            for sample in range(options.n)
        ]

    def render(self, messages: Any, options: Mapping[str, Any]) -> tuple[Conversation, Prompt, SamplingOptions]:
        """Thinking takes many tokens, so by default a reply may fill the context."""
        sampling = {name: value for name, value in options.items() if name not in CHAT_OPTIONS}
        checked = SamplingOptions.of(self.config, {"max_tokens": self.max_context}, sampling)
        require_tokenizer(self.tokenizer, "chat")
        chat = Conversation.of(messages, **{name: options.get(name) for name in CHAT_OPTIONS})
        require_short("".join("".join(message["content"]) for message in chat.messages), self.max_context - 1)
        return chat, self._format.render(chat, schema_of(checked.response_format)), checked

    def replies(self, messages: Any, options: Mapping[str, Any]) -> list[Sampling]:
        chat, prompt, checked = self.render(messages, options)
        reject_overlong_text(prompt.text, require_tokenizer(self.tokenizer, "chat"), self.max_context - 1)
        return self.samplings(prompt.encode(), checked, prompt.form, chat.required)

    def reading(self, prompt: object, *, logits: bool) -> Reading:
        tokens = encode_prompt(prompt, self.tokenizer, self.config.vocab, self.max_context)
        values = np.empty((len(tokens), self.config.vocab) if logits else len(tokens), np.float32)
        return Reading(tokens=tokens, limit=len(tokens), values=values)
