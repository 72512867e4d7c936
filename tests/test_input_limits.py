"""Schemas and prompts that would exhaust the process are rejected."""

import pytest

import dsjax
from dsjax.checkpoint.source import DEMO, Source
from dsjax.serve.intake import Intake
from dsjax.serve.options import SamplingOptions
from dsjax.text.markup import alternatives
from tests.helpers import json_schema, tool
from tests.test_chat import HELLO, allows, v4  # noqa: F401
from tests.test_replies import DSML, format_calls


@pytest.fixture(scope="module")
def intake():
    return Intake(Source(DEMO).config(), Source(DEMO).tokenizer(), 32_768)


@pytest.fixture(scope="module")
def long_context_v4(v4):  # noqa: F811
    return Intake(v4.config, v4.tokenizer, 131_072)


def make_chain(length, make_definition):
    """Returns a schema with `length` definitions, each made from a reference to the next."""
    definitions = {f"d{index}": make_definition({"$ref": f"#/$defs/d{index + 1}"}) for index in range(length)}
    return {"$defs": definitions | {f"d{length}": {"type": "object"}}, "$ref": "#/$defs/d0"}


def make_object(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


ANCHORS = {f"d{index}": {"$anchor": f"a{index}", "$ref": f"#a{index + 1}"} for index in range(5000)}
EXPANDING_SCHEMAS = {
    "references": (make_chain(3000, lambda reference: reference), "stack"),
    "properties": (make_chain(1600, lambda reference: make_object(a=reference)), "stack"),
    "anchors": ({"$defs": ANCHORS, "$ref": "#a0"}, "stack"),
    "doubling": (make_chain(30, lambda r: make_object(**dict.fromkeys("ab", r | {"type": "object"}))), "memory|CPU"),
    "patterns": ({"type": "string", "allOf": [{"pattern": f"a{index}"} for index in range(100)]}, "memory|CPU"),
    "constant": ({"const": "a" * 3_000_000}, "characters"),
}


@pytest.mark.parametrize("name", EXPANDING_SCHEMAS)
def test_an_expanding_schema_is_rejected(intake, name):
    schema, limit = EXPANDING_SCHEMAS[name]
    with pytest.raises(dsjax.InputError, match=f"too large when expanded.*({limit})"):
        intake.replies(HELLO, {"response_format": json_schema(schema)})
    assert allows(intake, "1", response_format=json_schema({"const": 1}))


def test_recursive_and_shared_definitions_are_accepted(intake):
    references = [{"$ref": f"#/$defs/d{index}"} for index in range(30)]
    child = {"anyOf": [*references, {"type": "null"}]}
    recursive = {"$defs": {f"d{index}": make_object(**{f"k{index}": child}) for index in range(30)}, **references[0]}
    assert allows(intake, '{"k0":{"k7":null}}', response_format=json_schema(recursive))
    shared = make_chain(40, lambda reference: {"type": "object", "properties": {"a": reference, "b": reference}})
    assert allows(intake, '{"b":{"a":{}}}', response_format=json_schema(shared))


@pytest.mark.parametrize(
    ("argument_count", "definitions", "limit"),
    [
        (1, make_chain(3000, lambda reference: reference)["$defs"], "stack"),
        (100, {"d0": {"type": "null", "description": "a" * 30_000}}, "characters"),
        (100, {"d0": {"enum": list(map(str, range(1000)))}}, "alternatives"),
    ],
    ids=["references", "repeated-definitions", "repeated-values"],
)
def test_an_expanding_required_tool_is_rejected(long_context_v4, argument_count, definitions, limit):
    offered = tool("f", **{f"x{index}": {"$ref": "#/$defs/d0"} for index in range(argument_count)})
    offered["function"]["parameters"]["$defs"] = definitions
    with pytest.raises(dsjax.InputError, match=f"too large when expanded.*{limit}"):
        long_context_v4.replies(HELLO, {"tools": [offered], "tool_choice": "required"})


@pytest.mark.parametrize("number", [2**64, -(2**63) - 1, 10**300], ids=["2**64", "-2**63-1", "10**300"])
def test_v4_renders_integers_of_more_than_64_bits(v4, number):  # noqa: F811
    schema = {"type": "integer", "maximum": number}
    for options in ({"tools": [tool("f", x=schema)]}, {"response_format": json_schema(schema)}):
        assert f'"maximum": {float(number)}' in v4.render(HELLO, options)[1].text


def test_v4_rejects_an_integer_beyond_the_float_range(v4):  # noqa: F811
    with pytest.raises(dsjax.InputError, match="out of range"):
        v4.render(HELLO, {"tools": [tool("f", x={"maximum": 10**400})]})


@pytest.mark.parametrize("is_chat", [False, True])
def test_an_overlong_prompt_is_rejected_after_tokenizing_a_small_part(intake, monkeypatch, is_chat):
    text, lengths, encode = "Once upon a time " * 230_000, [], intake.tokenizer.encode
    monkeypatch.setattr(intake.tokenizer, "encode", lambda text: (lengths.append(len(text)), encode(text))[1])
    with pytest.raises(dsjax.InputError, match=r"3,910,0\d\d characters .* leaves room for 32,767"):
        intake.replies([HELLO[0] | {"content": text}], {}) if is_chat else intake.samplings(text, SamplingOptions())
    assert 0 < sum(lengths) < 8 * intake.max_context


@pytest.mark.parametrize("unit", [" " * 100, " international", "<｜begin▁of▁sentence｜>"])
def test_a_prompt_of_long_tokens_may_fill_the_context(v4, unit):  # noqa: F811
    text = unit * (300_000 // len(unit))
    expected = v4.tokenizer.encode(text)
    [request] = Intake(v4.config, v4.tokenizer, len(expected) + 1).samplings(text, SamplingOptions())
    assert request.tokens == expected


def test_a_definition_with_many_references_is_expanded_once():
    """`alternatives` runs before any limit is checked, and on the engine's thread when a reply is parsed."""
    references = {"anyOf": [{"anyOf": [{"$ref": "#/$defs/d0"} for _ in range(32)]} for _ in range(32)]}
    parameters = {"$defs": {"d0": {"enum": list(range(100))}}, "properties": {"x": references}}
    assert len(alternatives(parameters, "x")) == 100
    assert len(alternatives({"properties": {"x": {"type": list(map(str, range(100)))}}}, "x")) <= 7


def test_a_required_call_allows_every_member_of_a_long_union(v4):  # noqa: F811
    offered = tool("f", ["x"], x={"oneOf": [{"const": f"v{index}"} for index in range(40)]})
    for value, expected in (("v0", True), ("v39", True), ("v40", False)):
        text = format_calls(DSML, [("f", {"x": value})])
        assert allows(v4, text, tools=[offered], tool_choice="required", thinking=False) == expected
