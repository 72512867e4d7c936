"""How the models spell reasoning and tool calls."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

THINK, END_THINK = "<think>", "</think>"


@dataclass(frozen=True)
class TagPatterns:
    """What the parser accepts, which includes malformed tags. All but the prefixes are regular expressions."""

    block_prefix: str  # starts a block
    value_prefix: str  # precedes a value
    control_token: str
    call: str  # a start tag
    argument: str  # the tags before a value
    ignored: str
    end: str  # any end tag, which ends a call
    # These require control tokens, so that they match no XML inside a value.
    exact_argument: str
    exact_start: str
    exact_end: str


@dataclass(frozen=True)
class Markup:
    """A block holds calls, and a call holds arguments. In their tags, `{string}` says whether a value is bare text."""

    block: tuple[str, str]
    call: tuple[str, str]
    argument: tuple[str, str]
    gap: str  # after each tag of a call
    patterns: TagPatterns

    @property
    def opener(self) -> str:
        return self.block[0] or self.call[0].partition("{")[0]


def can_be_read(function: str, keys: Iterable[str]) -> bool:
    return bool(re.fullmatch(r'[^\s<>"]+', function)) and all(re.fullmatch(r'[^\n<>"]+', key) for key in keys)


def _make_dsml_tag_pattern(word: str, kind: str) -> str:
    """A start tag up to its last attribute. Its bracket and its control token may be missing or malformed.

    The attribute count is bounded, since a search would otherwise take quadratic time on a run of attributes.
    """
    prefix = r"(?:</?)?(?:(?:｜DSML｜|｜DSM[L]｜)[^\s<>]{0,16}?\s*+)?"  # with `[L]`, the token's spelling as text
    attribute = r"""\s++\w++\s*+=\s*+(?:"*+(?:true|false)"|"[^"\n]*+"|"[^"<>]*+"|'[^'\n]*+'|[\w.-]++)"""
    return rf"{prefix}{word}(?=\s++(?:name|string)\s*+=)(?P<{kind}_attributes>(?:{attribute}){{1,16}}+)"


_DSML_END_TAG = r"<?/(?:｜DSML｜)++\s*+\w*+\s*+>?"
_DSML_PATTERNS = TagPatterns(
    block_prefix="<｜DSML｜",
    value_prefix="<｜DSML｜parameter",
    control_token="｜DSML｜",
    call=_make_dsml_tag_pattern("invoke", "call") + r"(?:[^<>\n]{0,64}+>)?",
    argument=_make_dsml_tag_pattern("parameter", "argument") + r"(?:[\s/][^<>]{0,64}+)?>",
    ignored=r"<?｜DSML｜\s*+\w*calls\s*+>?|</｜DSML｜\s*+parameter\s*+>?",
    end=rf"{_DSML_END_TAG}|<?｜DSML｜\s*+invoke>|</invoke>",
    exact_argument=r'<｜DSML｜\s*+parameter name="[^"\n]*+" string="(?:true|false)">',
    exact_start=r"<｜DSML｜\s*+(?:invoke|parameter)\s",
    exact_end=rf"{_DSML_END_TAG}|<[^<>]{{0,10}}parameter>(?=\s*+</?｜DSML｜)",
)


def dsml(block: str) -> Markup:
    tags = (block, 'invoke name="{function}"', 'parameter name="{key}" string="{string}"')
    outer, call, argument = ((f"<｜DSML｜{tag}>", f"</｜DSML｜{tag.split()[0]}>") for tag in tags)
    return Markup(outer, call, argument, "\n", _DSML_PATTERNS)


_GLM_KEY = r"[^\n<>\ud800-\udfff]*+"  # surrogates are control tokens
GLM = Markup(
    block=("", ""),
    call=("<tool_call>{function}", "</tool_call>"),
    argument=("<arg_key>{key}</arg_key><arg_value>", "</arg_value>"),
    gap="",
    patterns=TagPatterns(
        block_prefix="<tool_call>",
        value_prefix="<arg_value>",
        control_token="<tool_call>|<arg_key>|</arg_key>|<arg_value>",
        call=(
            r'<tool_call>\s*+(?P<call_name>[^\s<>"\ud800-\udfff]*+)'
            r"(?=\s*+(?:<arg_key>|</tool_call>|<tool_call>|\{|\Z))"
        ),
        argument=rf"<arg_key>(?P<argument_name>{_GLM_KEY})(?:</arg_key>)?\s*+<arg_value>",
        ignored="</arg_value>",
        end="</tool_call>",
        exact_argument=rf"<arg_key>{_GLM_KEY}</arg_key>\s*+<arg_value>",
        exact_start="<tool_call>|<arg_key>",
        exact_end="</tool_call>|</arg_key>",
    ),
)

_TYPES = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_JSON_SCHEMA_TYPE_COUNT = 7  # a valid `type` list has no duplicates


def alternatives(parameters: Any, key: str) -> list[dict[str, Any]]:
    """An argument's schema as a list of plain ones, each with at most one `type`. Each listed value is a `const`.

    A definition is expanded at most once for each depth, so the result is linear in the size of `parameters`.
    """
    visited: set[tuple[int, int]] = set()

    def spread(schema: Any, depth: int) -> list[dict[str, Any]]:
        if not isinstance(schema, dict) or depth > 3:
            return [{}]
        if (id(schema), depth) in visited:
            return []
        visited.add((id(schema), depth))
        section, _, name = str(schema.get("$ref", "")).removeprefix("#/").partition("/")
        lists = {word: value if isinstance(value, list) else [value] for word, value in schema.items()}
        named = [table.get(name)] if isinstance(table := parameters.get(section), dict) else []
        if choices := named + [choice for word in ("anyOf", "oneOf", "allOf") for choice in lists.get(word, [])]:
            return [plain for choice in choices for plain in spread(choice, depth + 1)]
        if values := [schema["const"]] if "const" in schema else lists.get("enum"):
            return [{"const": value, "type": _TYPES[type(value)]} for value in values]
        return [schema | {"type": kind} for kind in lists.get("type", [])[:_JSON_SCHEMA_TYPE_COUNT]] or [schema]

    return spread(parameters.get("properties", {}).get(key), 0) if parameters else [{}]


def types_of(schemas: list[dict[str, Any]]) -> set[str]:
    return {str(schema.get("type")).replace("integer", "number") for schema in schemas}


def convert_argument(text: str, parameters: Any, key: str, string_attribute: str) -> str:
    """Returns the value `text` as JSON. DSML's `string_attribute` decides its type, or else the schema of `key`."""
    declared_types = {"true": {"string"}, "false": set()}.get(string_attribute.strip().lower())
    return _as_json(text, types_of(alternatives(parameters, key)) if declared_types is None else declared_types)


def _as_json(text: str, types: set[str]) -> str:
    """A value keeps its own spelling if that is JSON, and was not meant as a string."""

    def refuse(constant: str) -> None:
        raise ValueError(constant)

    try:
        kind = _TYPES[type(json.loads(text, parse_constant=refuse))]
    except (ValueError, RecursionError):
        return json.dumps(text, ensure_ascii=False)
    meant = "string" not in types or kind in types - {"string"}
    return text.strip() if meant else json.dumps(text, ensure_ascii=False)
