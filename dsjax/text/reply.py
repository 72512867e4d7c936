"""Separates a reply into reasoning, content and tool calls, as its tokens arrive."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from dsjax.text.calls import BlockParser, compile_syntax
from dsjax.text.markup import END_THINK, THINK, Markup
from dsjax.text.stream import TextStream, split_at_marker
from dsjax.text.tokenizer import Tokenizer


@dataclass
class Parts:
    reasoning: str = ""
    content: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # in OpenAI's form

    @property
    def message(self) -> dict[str, Any]:
        """To be appended to the conversation."""
        others = {"reasoning_content": self.reasoning, "tool_calls": self.tool_calls}
        return {"role": "assistant", "content": self.content} | {name: x for name, x in others.items() if x}


@dataclass(frozen=True)
class ReplyForm:
    """What a prompt leads the model to write."""

    thinking: bool  # whether the prompt has opened the reasoning
    markup: Markup | None = None  # if tools are on offer
    schemas: dict[str, Any] = field(default_factory=dict)  # each function's parameters
    parallel: bool = True
    opens_thinking: bool = False  # whether the model is to open the reasoning itself


class ReplyParser(TextStream):
    """A text stream that recognizes markers by token id, and matches stop strings in the content only.

    It scans marked text (see `dsjax.text.calls`), and buffers each block of calls until the block ends.
    """

    def __init__(self, tokenizer: Tokenizer, stop: Sequence[str], form: ReplyForm) -> None:
        self._form, self._call_id_prefix, self._taken_event_count = form, f"call_{secrets.token_hex(10)}", 0
        self._table, self._syntax = compile_syntax(tokenizer, form.markup)
        self._think, self._end_think = self._table.mark_text(THINK), self._table.mark_text(END_THINK)
        super().__init__(tokenizer, stop)

    def _reset(self) -> None:
        super()._reset()
        # A `<think>` that has no token of its own cannot be told from content, unless the prompt asked for it.
        may_open_reasoning = self._think != THINK or self._form.opens_thinking
        self._section: Literal["start", "reasoning", "gap", "content"] = (
            "reasoning" if self._form.thinking else "start" if may_open_reasoning else "content"
        )
        self.call_count, self._marker_prefix = 0, ""
        self._events: list[tuple[str, Any]] = []  # a field of `Parts`, and a piece of it
        self._whitespace: list[str] = []  # belongs to the markup, if markup follows
        self._block: list[str] = []
        self._is_in_value = self._block_spans_end_think = False
        self._reasoning_calls: set[tuple[str, str]] = set()

    def add(self, token: int) -> None:
        mark = self._table.by_token_id.get(token)
        self._scan_text(self._detokenizer.flush() + mark if mark else self._detokenizer.decode_token(token))

    def close(self, *, is_truncated: bool = False) -> None:
        prefix, self._marker_prefix = self._marker_prefix, ""
        remainder = prefix + self._detokenizer.flush()
        if self._block:
            self._block.append(remainder)
            self._parse_block(is_truncated=is_truncated)
        elif is_truncated and self._syntax and len(prefix) > 1 and self._syntax.block_start.startswith(prefix):
            self._write_markup(remainder)
        else:
            self._write_text(remainder)
        if self.call_count:
            self._write_markup("")
        self._flush_whitespace()
        self._flush_stop_prefix()

    def get_parts(self) -> Parts:
        return _join_events(self._events)

    def take_parts(self) -> Parts:
        """Returns the parts since the last call."""
        events = self._events[self._taken_event_count :]
        self._taken_event_count += len(events)
        return _join_events(events)

    def _scan_text(self, text: str) -> None:
        text = self._marker_prefix + text
        while True:
            before, marker, text = split_at_marker(text, self._get_markers())
            if self._block:
                self._block.append(before)
            else:
                self._write_text(before)
            if not marker:
                break
            self._read_marker(marker)
        self._marker_prefix = text

    def _get_markers(self) -> list[str]:
        """The markers that change the current state."""
        markers = {"start": [self._think], "reasoning": [self._end_think]}.get(self._section, [])
        if not self._syntax:
            return markers
        if not self._block:
            return [*markers, self._syntax.block_start]
        if self._is_in_value:
            return [self._syntax.value_end]
        expects_end_think = self._section == "reasoning" and not self._block_spans_end_think
        return [self._syntax.value_start, self._syntax.block_end, *(markers if expects_end_think else [])]

    def _read_marker(self, marker: str) -> None:
        syntax = self._syntax
        if syntax and (self._block or marker == syntax.block_start):
            self._block.append(marker)
            self._is_in_value = marker == syntax.value_start
            if marker == self._end_think and syntax.tag.search("".join(self._block)):  # else it only names a token
                self._block_spans_end_think = True
            elif marker in (syntax.block_end, self._end_think):
                self._parse_block(is_truncated=False)
        elif marker == self._think and self._section == "start":
            self._write_markup(marker)
            self._section = "reasoning"
        else:
            self._write_text(marker)

    def _parse_block(self, *, is_truncated: bool) -> None:
        assert self._syntax
        text, self._block, self._block_spans_end_think = "".join(self._block), [], False
        for segment in BlockParser(self._syntax, self._form.schemas, text, is_truncated=is_truncated).parse():
            if segment.is_markup:
                self._write_markup(segment.text)
            else:
                self._write_text(segment.text)
            if segment.function and not self.stopped:
                self._add_call(segment.function)

    def _add_call(self, function: dict[str, str]) -> None:
        """A call that the reasoning made and the content repeats is one call."""
        signature = function["name"], function["arguments"]
        if self._section == "reasoning":
            self._reasoning_calls.add(signature)
        elif signature in self._reasoning_calls:
            self._reasoning_calls.remove(signature)
            return
        if self._form.parallel or not self.call_count:
            call_id = f"{self._call_id_prefix}{self.call_count:04x}"  # the same after `rebuild`
            self._events.append(("tool_calls", {"id": call_id, "type": "function", "function": function}))
            self.call_count += 1

    def _write_text(self, text: str) -> None:
        """Appends `text` to the reasoning or the content."""
        if self._section == "reasoning" and self._end_think in text:
            reasoning, _, text = text.partition(self._end_think)
            self._write_text(reasoning)
            self._flush_whitespace()
            self._write_markup(self._end_think)
            self._section = "gap"
        if self._section == "gap":
            content = text.lstrip("\n")
            self._write_markup(text[: len(text) - len(content)])
            self._section, text = "content" if content else "gap", content
        stripped = text.rstrip() if self._syntax or self._section == "start" else text
        if stripped:
            self._section = "content" if self._section == "start" else self._section
            self._flush_whitespace()
            self._write_to_section(self._table.unmark_text(stripped))
        if len(stripped) < len(text):
            self._whitespace.append(text[len(stripped) :])

    def _flush_whitespace(self) -> None:
        self._write_to_section("".join(self._whitespace))
        self._whitespace = []

    def _write_to_section(self, text: str) -> None:
        if self._section != "reasoning":
            self._extend(text)
        elif text:
            self._pieces.append(text)
            self._events.append(("reasoning", text))

    def _write_markup(self, text: str) -> None:
        """Appends `text`, and the whitespace before it, to `self.text` alone."""
        self._flush_stop_prefix()
        if not self.stopped:
            self._pieces.append("".join(self._whitespace) + self._table.unmark_text(text))
        self._section = "content" if self._section == "start" else self._section
        self._whitespace = []

    def _emit_text(self, text: str) -> None:
        if text:
            self._pieces.append(text)
            self._events.append(("content", text))


def create_text_stream(tokenizer: Tokenizer, stop: Sequence[str], form: ReplyForm | None) -> TextStream:
    """A request in a chat has a `form`."""
    return ReplyParser(tokenizer, stop, form) if form else TextStream(tokenizer, stop)


def _join_events(events: Sequence[tuple[str, Any]]) -> Parts:
    pieces: dict[str, list[Any]] = {"reasoning": [], "content": [], "tool_calls": []}
    for name, piece in events:
        pieces[name].append(piece)
    return Parts("".join(pieces["reasoning"]), "".join(pieces["content"]), pieces["tool_calls"])
