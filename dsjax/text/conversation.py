"""A conversation as users give it, checked and brought into one form."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from dsjax.errors import InputError, require_choice
from dsjax.text.markup import can_be_read
from dsjax.text.plain import as_json

Json = dict[str, Any]

CHAT_OPTIONS = ("tools", "tool_choice", "parallel_tool_calls", "thinking", "reasoning_effort")
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_FIELDS = {
    "system": {"name"},
    "developer": {"name"},
    "latest_reminder": set(),
    "user": {"name"},
    "assistant": {"name", "reasoning_content", "tool_calls"},
    "tool": {"name", "tool_call_id"},
}


@dataclass(frozen=True)
class Conversation:
    """Every message's content is a string or a list of strings, and every call's arguments are a dict."""

    messages: list[Json]
    tools: list[Json]  # that the model is told of
    required: list[Json]  # the functions, one of which it must call
    parallel: bool
    thinking: bool | None  # None leaves it to the model's own default
    effort: str | None

    @classmethod
    def of(
        cls,
        messages: Any,
        tools: Any = None,
        tool_choice: Any = None,
        parallel_tool_calls: Any = None,
        thinking: Any = None,
        reasoning_effort: Any = None,
    ) -> Self:
        if not isinstance(messages, list | tuple) or not messages:
            raise InputError('messages must be a list such as [{"role": "user", "content": "Hello"}]')
        require_choice("thinking", thinking, (None, True, False))
        require_choice("parallel_tool_calls", parallel_tool_calls, (None, True, False))
        require_choice("reasoning_effort", reasoning_effort, (None, *_EFFORTS))
        if reasoning_effort and thinking == (reasoning_effort == "none"):
            raise InputError(f"reasoning_effort={reasoning_effort!r} contradicts thinking={thinking}")
        thinking = reasoning_effort != "none" if reasoning_effort else thinking
        checked, tools = [_message(f"messages[{n}]", message) for n, message in enumerate(messages)], _tools(tools)
        offered, required = [] if tool_choice == "none" else tools, _required(tool_choice, tools)
        return cls(
            checked,
            offered,
            required,
            parallel_tool_calls is not False,
            thinking,
            (thinking and reasoning_effort) or None,
        )


def _message(where: str, given: Any) -> Json:
    if not isinstance(given, Mapping) or not isinstance(role := given.get("role"), str) or role not in _FIELDS:
        raise InputError(f"{where} must have a role: {', '.join(_FIELDS)}")
    # Clients send a reply back with all its empty fields, and some call the reasoning by another name.
    message = {
        "reasoning_content" if name == "reasoning" else name: value
        for name, value in given.items()
        if value is not None and (value != [] or name == "content")
    }
    for name in sorted(map(str, message.keys() - {"role", "content", *_FIELDS[role]})):
        raise InputError(f"{where} has a field {name!r}, which is not supported in a message of role {role}")
    for name in message.keys() - {"content", "tool_calls"}:
        if not isinstance(message[name], str):
            raise InputError(f"{where}.{name} must be a string")
    if "tool_calls" in message:
        if not isinstance(message["tool_calls"], list):
            raise InputError(f"{where}.tool_calls must be a list")
        message["tool_calls"] = [_call(f"{where}.tool_calls[{n}]", c) for n, c in enumerate(message["tool_calls"])]
    return message | {"content": _content(where, message.get("content", "" if role == "assistant" else None))}


def _content(where: str, content: Any) -> str | list[str]:
    if isinstance(content, str):
        return content
    if not isinstance(content, list) or not all(
        isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)
        for part in content
    ):
        raise InputError(f"{where}.content must be a string or a list of text parts; these models read only text")
    return [part["text"] for part in content]


def _function(where: str, given: Any) -> Json:
    function = given.get("function") if isinstance(given, Mapping) and given.get("type") in (None, "function") else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str) or not function["name"]:
        raise InputError(f'{where} must be as {{"type": "function", "function": {{"name": ...}}}}')
    return as_json(where, dict(function))


def _call(where: str, call: Any) -> Json:
    function = _function(where, call)
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise InputError(f"{where}.function.arguments must be a JSON object, or a string that holds one")
    identifier = {"id": str(call["id"])} if call.get("id") else {}
    return {
        **identifier,
        "type": "function",
        "function": {"name": function["name"], "arguments": as_json(where, arguments)},
    }


def _tools(tools: Any) -> list[Json]:
    if not isinstance(tools := [] if tools is None else tools, list | tuple):
        raise InputError("tools must be a list")
    functions = [_function(f"tools[{n}]", tool) for n, tool in enumerate(tools)]
    for n, function in enumerate(functions):
        parameters = function.get("parameters") or {}
        if not isinstance(parameters, dict) or not isinstance(parameters.get("properties", {}), dict):
            raise InputError(f"tools[{n}].function.parameters must be the JSON schema of an object")
        if not can_be_read(function["name"], parameters.get("properties", {})):
            raise InputError(f"tools[{n}] has a name that a call cannot spell: it has a quote, < or >, or a space")
        if function.get("strict"):
            raise InputError(
                f"tools[{n}] is strict, which is not supported; tool_choice='required' enforces a call's form"
            )
    if len({function["name"] for function in functions}) < len(functions):
        raise InputError("two tools have the same name")
    return [{"type": "function", "function": function} for function in functions]


def _required(choice: Any, tools: list[Json]) -> list[Json]:
    if not isinstance(choice, Mapping):
        require_choice("tool_choice", choice, (None, "none", "auto", "required"))
        if choice != "required":
            return []
    name = None if choice == "required" else _function("tool_choice", choice)["name"]
    if not (functions := [tool["function"] for tool in tools if name in (None, tool["function"]["name"])]):
        raise InputError(f"tool_choice asks for {repr(name) if name else 'a call'}, but tools has no such function")
    return functions
