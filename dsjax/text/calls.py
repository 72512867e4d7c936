"""Parses a block of tool call markup, and recovers the calls whose tags are malformed.

The parsers work on marked text: decoded text in which each control token of the markup is one surrogate code point.
Decoding never yields a surrogate, so ordinary tokens that spell a control token match no pattern.
"""

import bisect
import functools
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dsjax.text.markup import END_THINK, THINK, Markup, convert_argument
from dsjax.text.tokenizer import Tokenizer

_FIRST_SURROGATE = 0xD800
_ATTRIBUTE = re.compile(r"""(\w+)\s*=\s*(?:"*(true|false)"|"([^"]*)"|'([^']*)'|([\w.-]+))""")
_INCOMPLETE_TAG = re.compile(r"<[^<>\n]*+\Z")


class MarkerTable:
    """Converts between text and marked text. A marker for which the tokenizer has no token remains text."""

    def __init__(self, tokenizer: Tokenizer, markup: Markup | None) -> None:
        tags = [THINK, END_THINK, *((*markup.block, *markup.call, *markup.argument) if markup else ())]
        controls = sorted({control for tag in tags for control in tokenizer.split_at_controls(tag)[1::2]})
        self._tokenizer = tokenizer
        self._surrogates = {control: chr(_FIRST_SURROGATE + index) for index, control in enumerate(controls)}
        self._controls = dict(enumerate(controls, _FIRST_SURROGATE))
        self.by_token_id = {tokenizer.controls[control]: mark for control, mark in self._surrogates.items()}

    def mark_text(self, text: str) -> str:
        return "".join(self._surrogates.get(piece, piece) for piece in self._tokenizer.split_at_controls(text))

    def unmark_text(self, text: str) -> str:
        return text.translate(self._controls)


class Segment(NamedTuple):
    """A span of a block: markup, or text that belongs to the reply. A call's last segment has its `function`."""

    text: str
    is_markup: bool
    function: dict[str, str] | None = None


@dataclass
class _OpenCall:
    name: str
    first_segment_index: int
    arguments: list[tuple[dict[str, str], str]] = field(default_factory=list)  # each tag's attributes, and its value
    is_malformed: bool = False
    has_control_token: bool = False  # in a tag of its own; otherwise the call is a quotation


class CallSyntax:
    """The markers and the patterns of `markup`, in marked text."""

    def __init__(self, markup: Markup, table: MarkerTable) -> None:
        mark, patterns = table.mark_text, markup.patterns
        self.table = table
        self.block_start, self.block_end = mark(patterns.block_prefix), mark(markup.block[1] or markup.call[1])
        self.call_end = mark(markup.call[1])
        self.value_start, self.value_end = mark(patterns.value_prefix), mark(markup.argument[1])
        self.control_token = re.compile(mark(patterns.control_token))
        self.value_limit = re.compile(f"(?P<end>{re.escape(self.value_end)})|{mark(patterns.exact_argument)}")
        self.exact_tag = re.compile(mark(f"(?P<end>{patterns.exact_end})|{patterns.exact_start}"))
        kinds = ("call", "argument", "ignored", "end")
        self.tag = re.compile(mark("|".join(f"(?P<{kind}>{getattr(patterns, kind)})" for kind in kinds)))


@functools.lru_cache(maxsize=16)
def compile_syntax(tokenizer: Tokenizer, markup: Markup | None) -> tuple[MarkerTable, CallSyntax | None]:
    table = MarkerTable(tokenizer, markup)
    return table, CallSyntax(markup, table) if markup else None


class BlockParser:
    """Splits one block into segments that concatenate to it, in linear time."""

    def __init__(self, syntax: CallSyntax, schemas: Mapping[str, Any], text: str, *, is_truncated: bool) -> None:
        """`is_truncated` means that a length limit ended `text`. An incomplete call is then markup without a call."""
        incomplete_tag = _INCOMPLETE_TAG.search(text) if is_truncated else None
        end = incomplete_tag.start() if incomplete_tag else len(text)
        self._text, self._incomplete_tag = text[:end], text[end:]
        self._syntax, self._schemas, self._is_truncated = syntax, schemas, is_truncated
        self._value_limits = list(syntax.value_limit.finditer(self._text))
        self._segments: list[Segment] = []
        self._call: _OpenCall | None = None

    def parse(self) -> list[Segment]:
        text, index = self._text, 0
        while tag := self._syntax.tag.search(text, index):
            self._add_text(text[index : tag.start()])
            index = self._read_tag(tag)
        self._add_text(text[index:])
        if self._is_truncated:
            if self._call:
                self._merge_segments(self._call.first_segment_index, is_markup=True)
            if self._incomplete_tag:
                self._segments.append(Segment(self._incomplete_tag, is_markup=True))
        else:
            self._close_call(has_end_tag=False)
            if not any(segment.function for segment in self._segments):
                self._merge_segments(0, is_markup=False)
        return self._segments

    def _add_text(self, text: str) -> None:
        if self._call and self._syntax.control_token.search(text):
            self._call.is_malformed = True  # the text may be an argument, without which the call would be wrong
        self._segments.append(Segment(text, is_markup=False))

    def _read_tag(self, tag: re.Match[str]) -> int:
        """Returns the index after `tag`, or after its value."""
        if tag["call"]:
            name = _read_attributes(tag, "call").get("name", "")
            if not self._call or self._call.arguments or self._call.name != name:  # else the start tag is repeated
                self._close_call(has_end_tag=False)
                self._call = _OpenCall(name, len(self._segments))
        if self._call and (tag["call"] or tag["argument"] or tag[0] == self._syntax.call_end):
            self._call.has_control_token |= bool(self._syntax.control_token.search(tag[0]))
        if tag["argument"]:
            value, end = self._read_value(tag.end())
            self._segments.append(Segment(self._text[tag.start() : end], is_markup=self._call is not None))
            if self._call:
                attributes = _read_attributes(tag, "argument")
                self._call.is_malformed |= value is None or "name" not in attributes
                self._call.arguments.append((attributes, value or ""))
            return end
        self._segments.append(Segment(tag[0], is_markup=True))
        if tag["end"]:
            self._close_call(has_end_tag=True)
        return tag.end()

    def _read_value(self, start: int) -> tuple[str | None, int]:
        """Returns the value at `start`, or None if it is unterminated, and the index after it.

        A value may contain any tag if its end tag precedes the next argument. Otherwise the first tag terminates it.
        """
        limit_index = bisect.bisect_left(self._value_limits, start, key=lambda limit: limit.start())
        limit = self._value_limits[limit_index] if limit_index < len(self._value_limits) else None
        if limit and limit["end"]:
            return self._text[start : limit.start()], limit.end()
        if (limit or not self._is_truncated) and (tag := self._syntax.exact_tag.search(self._text, start)):
            return self._text[start : tag.start()], tag.end() if tag["end"] else tag.start()
        return None, len(self._text)

    def _close_call(self, *, has_end_tag: bool) -> None:
        call, self._call = self._call, None
        if call is None:
            return
        unmark = self._syntax.table.unmark_text
        name = unmark(call.name)
        is_complete = has_end_tag or call.arguments or name in self._schemas
        if call.is_malformed or not (name and is_complete and call.has_control_token):
            self._merge_segments(call.first_segment_index, is_markup=False)
            return
        members = {}
        for attributes, value in call.arguments:
            key = unmark(attributes["name"])
            converted = convert_argument(unmark(value), self._schemas.get(name), key, attributes.get("string", ""))
            members[json.dumps(key, ensure_ascii=False)] = converted
        arguments = f"{{{', '.join(map(': '.join, members.items()))}}}"
        body = "".join(segment.text for segment in self._segments[call.first_segment_index :] if not segment.is_markup)
        if not members and _is_json_object(body):  # the arguments as one object, without tags
            self._merge_segments(call.first_segment_index, is_markup=True)
            arguments = unmark(body).strip()
        self._segments.append(Segment("", is_markup=True, function={"name": name, "arguments": arguments}))

    def _merge_segments(self, first_index: int, *, is_markup: bool) -> None:
        text = "".join(segment.text for segment in self._segments[first_index:])
        self._segments[first_index:] = [Segment(text, is_markup)]


def _read_attributes(tag: re.Match[str], kind: str) -> dict[str, str]:
    """A pattern captures either the name alone, as `{kind}_name`, or XML attributes, as `{kind}_attributes`."""
    groups = tag.groupdict()
    if f"{kind}_name" in groups:
        return {"name": groups[f"{kind}_name"]}
    return {key: "".join(values) for key, *values in _ATTRIBUTE.findall(groups[f"{kind}_attributes"])}


def _is_json_object(text: str) -> bool:
    return convert_argument(text, None, "", "false").startswith("{")
