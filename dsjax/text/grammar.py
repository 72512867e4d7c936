"""Constrained output: grammars for a JSON schema or a required call, and the tokens that llguidance allows."""

import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dsjax.config import Config
from dsjax.errors import InputError
from dsjax.text.conversation import Json
from dsjax.text.grammar_sandbox import GrammarSandbox
from dsjax.text.markup import END_THINK, THINK, Markup, alternatives
from dsjax.text.plain import as_json
from dsjax.text.reply import ReplyForm
from dsjax.text.tokenizer import Tokenizer

# With free whitespace a model can go on indenting for ever.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
MAX_GRAMMAR_CHARACTERS = 2_000_000
MAX_ALTERNATIVES = 10_000  # types and listed values, over all arguments of the functions that may be called


def schema_of(response_format: Any) -> Json | None:
    """The schema that OpenAI's `response_format` asks for, if any."""
    given = as_json("response_format", dict(response_format)) if isinstance(response_format, Mapping) else {}
    if response_format is None or given == {"type": "text"}:
        return None
    if given == {"type": "json_object"}:
        return {"type": "object"}
    described = given.get("json_schema") if given.get("type") == "json_schema" else None
    if not isinstance(described, dict) or not isinstance(described.get("schema"), dict):
        raise InputError(
            'response_format must be {"type": "json_object"} or {"type": "json_schema", "json_schema": {"schema": ...}}'
        )
    return described["schema"]


class Guide:
    """Follows one request's tokens through a grammar."""

    def __init__(self, matcher: Any) -> None:
        self._matcher, self._consumed = matcher, 0

    def copy(self) -> "Guide":
        return Guide(self._matcher.deep_copy())

    @property
    def error(self) -> str:
        return str(self._matcher.get_error()).partition("\n")[0]

    def banned(self, tokens: Sequence[int]) -> bytes:
        """A bit for each token that cannot follow `tokens`. Once the grammar has run into a limit, that is all."""
        known, self._consumed = self._consumed, 0
        if not known:  # also if the last call was interrupted
            self._matcher.reset()
        self._matcher.consume_tokens(list(tokens[known:]))
        self._consumed = len(tokens)
        allowed = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        return (~allowed | np.uint8(255 * self._matcher.is_error())).tobytes()


class Grammars:
    def __init__(self, config: Config, tokenizer: Tokenizer) -> None:
        self._config, self._tokenizer, self._sandbox = config, tokenizer, GrammarSandbox()

    @functools.cached_property
    def _tokens(self) -> Any:
        from llguidance import LLTokenizer

        if not self._config.eos_ids:
            raise InputError("constrained output needs an end-of-sequence token, and config.json names none")
        definition = json.loads(self._tokenizer.backend.to_str())
        for token in definition["added_tokens"]:  # llguidance matches only special tokens by id, as the parser does
            token["special"] = token["content"] in self._tokenizer.controls
        return LLTokenizer(json.dumps(definition), self._config.vocab, list(self._config.eos_ids))

    def guide(self, form: ReplyForm, schema: Json | None, functions: Sequence[Json] = ()) -> Guide:
        """For a call to one of `functions`, or else an answer that follows `schema`. Reasoning is left free."""
        from llguidance import LLMatcher

        rules = _Rules(self._tokenizer, self._tokens)
        answer = rules.calls(form.markup, functions, form.parallel) if form.markup and functions else rules.json(schema)
        thinks, gap = form.thinking or form.opens_thinking, r" /\n{1,2}/? "
        start = (gap + rules.literal(THINK) + " ") * form.opens_thinking + (rules.until(END_THINK) if thinks else "")
        start += gap * bool(thinks or functions)
        grammar = "\n".join([f"start: {start}{answer}", *rules.lines])
        if limit := self._sandbox.find_exceeded_limit(grammar):
            raise InputError(f"the schema is too large when expanded: compiling it takes more than {limit}")
        guide = Guide(LLMatcher(self._tokens, grammar, log_level=0))
        if guide.banned([]) and guide.error:
            raise InputError(f"the schema cannot be enforced: {guide.error}")
        return guide


class _Rules:
    """Builds a grammar in llguidance's Lark. Each method returns an expression."""

    def __init__(self, tokenizer: Tokenizer, tokens: Any) -> None:
        self.lines = ["TEXT: /(?s:.*)/"]
        self._tokenizer, self._tokens = tokenizer, tokens
        self._character_count = self._alternative_count = 0

    def _rule(self, body: str, attributes: str = "") -> str:
        self._character_count += len(body)  # each argument's rule repeats the function's `$defs`
        if self._character_count > MAX_GRAMMAR_CHARACTERS:
            raise InputError(f"the schema is too large when expanded: over {MAX_GRAMMAR_CHARACTERS:,} characters")
        self.lines.append(f"rule{len(self.lines)}{attributes}: {body}")
        return f"rule{len(self.lines) - 1}"

    def literal(self, text: str) -> str:
        """llguidance matches most control tokens by their ids, and not as text."""
        ids = self._tokenizer.controls
        pieces = filter(None, self._tokenizer.split_at_controls(text))
        special = {piece for piece in ids if piece in text and self._tokens.is_special_token(ids[piece])}
        return " ".join(f"<[{ids[p]}]>" if p in special else json.dumps(p, ensure_ascii=False) for p in pieces)

    def until(self, marker: str) -> str:
        ending = self.literal(marker)
        if "<[" not in ending:
            return self._rule(f"TEXT {ending}", "[lazy]")
        # The lexer is greedy, so the text before the marker's control token must be part of the same lexeme.
        prefix = self._tokenizer.split_at_controls(marker)[0]
        self.lines.append(f"FREE{len(self.lines)}: TEXT {self.literal(prefix)}")
        return f"FREE{len(self.lines) - 1} {self.literal(marker.removeprefix(prefix))}"

    def json(self, schema: Any) -> str:
        return self._rule(f"%json {json.dumps(schema | {'x-guidance': _SPACING})}")

    def calls(self, markup: Markup, functions: Sequence[Json], parallel: bool) -> str:
        call = self._rule(" | ".join(self._call(markup, function) for function in functions))
        opening = self.literal(markup.block[0] + markup.gap)
        return f"{opening} {call}{'+' * parallel} {self.literal(markup.block[1])}"

    def _call(self, markup: Markup, function: Json) -> str:
        """Arguments come in the schema's order."""
        parameters = function.get("parameters") or {}
        if parameters.keys() & {"$ref", "anyOf", "oneOf", "allOf"}:
            raise InputError(f"a call to {function['name']} can be forced only if its parameters are plain properties")
        required = parameters["required"] if isinstance(parameters.get("required"), list) else []
        arguments = (
            f"({self._argument(markup, parameters, key)} {self.literal(markup.gap)}){'?' * (key not in required)}"
            for key in parameters.get("properties", {})
        )
        head, tail = markup.call[0].format(function=function["name"]), markup.call[1]
        return self._rule(" ".join([self.literal(head + markup.gap), *arguments, self.literal(tail + markup.gap)]))

    def _argument(self, markup: Markup, parameters: Json, key: str) -> str:
        """A string is bare, and free unless the schema lists its values. Any other value is JSON."""
        schemas, end = alternatives(parameters, key), self.literal(markup.argument[1])
        self._alternative_count += len(schemas)
        if self._alternative_count > MAX_ALTERNATIVES:
            raise InputError(f"the schema is too large when expanded: over {MAX_ALTERNATIVES:,} argument alternatives")
        strings, others = ([s for s in schemas if (s.get("type") == "string") == bare] for bare in (True, False))
        bare, typed = (self.literal(markup.argument[0].format(key=key, string=mark)) for mark in ("true", "false"))
        forms = []
        if free := any("const" not in schema for schema in strings):
            forms.append(f"{bare} {self.until(markup.argument[1])}")
        else:
            forms += [f"{bare} {self.literal(schema['const'])} {end}" for schema in strings]
        if others and not (free and bare == typed):
            shared = {name: parameters[name] for name in ("$defs", "definitions") if name in parameters}
            schema = {"anyOf": others} if strings else parameters["properties"][key]
            forms.append(f"{typed} {self.json(shared | (schema if isinstance(schema, dict) else {}))} {end}")
        return self._rule(" | ".join(forms))
