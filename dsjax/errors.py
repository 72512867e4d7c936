"""The errors that a user's mistake raises. Each message is one line and names the cause."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral, Real
from typing import cast


class DsjaxError(Exception):
    """The base of every error below."""


class CheckpointError(DsjaxError):
    """The checkpoint is missing, damaged, or not what its config describes."""


class UnsupportedModelError(CheckpointError):
    """The checkpoint holds an architecture or a format that dsjax does not run."""


class MeshError(DsjaxError, ValueError):
    """The mesh is malformed, or cannot split this model over these devices."""


class CapacityError(DsjaxError):
    """The weights or the cache do not fit in the devices' memory."""


class InputError(DsjaxError, ValueError):
    """A prompt or an option is not valid."""


class BatchError(DsjaxError):
    """A batch's files cannot be read, written or resumed."""


class ComputationError(DsjaxError):
    """The logits are not finite, as from damaged weights, or a kernel differs from its reference."""


class HostError(DsjaxError):
    """Another host has failed, is unreachable, or has exceeded the control message timeout."""


@contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """For a block that imports optional packages."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise DsjaxError(f"{purpose} needs {error.name}; install dsjax with its `{extra}` extra") from None


def require_count(name: str, value: object, least: int = 1, most: int | None = None) -> None:
    whole = isinstance(value, Integral) and not isinstance(value, bool)
    if not whole or not least <= cast(int, value) <= (math.inf if most is None else most):
        limits = f"of at least {least}" if most is None else f"from {least} to {most:,}"
        raise InputError(f"{name} must be a whole number {limits}, not {value!r}")


def validate_number(name: str, value: object, minimum: float, maximum: float, *, exclusive: bool = False) -> None:
    """Rejects NaN and non-numeric values too. With `exclusive`, `value` must be greater than `minimum`."""
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not is_number or not minimum <= cast(float, value) <= maximum or (exclusive and value == minimum):
        limits = f"{'above' if exclusive else 'from'} {minimum:g} up to {maximum:g}"
        raise InputError(f"{name} must be a number {limits}, not {value!r}")


def parse_bytes(name: str, size: object) -> int:
    """A number of bytes, or a size such as "8GiB" or "500 MB"."""
    if not isinstance(size, str):
        require_count(name, size)
        return int(cast(int, size))
    if not (match := re.fullmatch(r"\s*([0-9]{1,18}(?:\.[0-9]+)?)\s*(?:([KMGT])(I?))?B?\s*", size.upper())):
        raise InputError(f"{name} must be a number of bytes or a size such as '8GiB', not {size!r}")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " "))


def require_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if not any(isinstance(value, type(choice)) and value == choice for choice in choices):
        raise InputError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")
