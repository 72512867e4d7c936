"""Users' JSON, held to a depth that whatever walks it can manage."""

import json
from collections.abc import Iterator
from typing import Any

from dsjax.errors import InputError

DEEPEST = 64


def levels(value: Any) -> Iterator[list[Any]]:
    """The value, then its members, then theirs, without recursion."""
    level = [value]
    while level:
        yield level
        nested = (node.values() if isinstance(node, dict) else node for node in level if isinstance(node, dict | list))
        level = [member for members in nested for member in members]


def as_json(where: str, value: Any) -> Any:
    """A copy that is plain JSON."""
    try:
        copy = json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{where} is not JSON: {error}") from None
    if sum(1 for _ in levels(copy)) > DEEPEST:
        raise InputError(f"{where} is nested more than {DEEPEST} deep")
    return copy
