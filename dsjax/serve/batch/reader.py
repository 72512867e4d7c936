"""Reads a batch's input, a row at a time."""

import hashlib
import itertools
import json
import math
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from dsjax.errors import BatchError
from dsjax.text.plain import DEEPEST, levels

LONGEST_LINE = 64 << 20  # characters


def digest(value: Any) -> str:
    return hashlib.blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=8).hexdigest()


@dataclass(frozen=True)
class Row:
    id: str | int
    line: int
    fields: dict[str, Any]
    key: str  # the same in every run over this row, and for no other row
    problem: str | None = None  # why it cannot run, if that is known already

    @property
    def is_openai(self) -> bool:
        return "custom_id" in self.fields


class InputFile:
    """The rows that a file had when it was opened. Reading it raises `BatchError` if they have changed since."""

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise BatchError(f"the input {path} {'is not a file' if path.exists() else 'does not exist'}")
        self.path, self.keys, has_object = path, array("Q"), False
        self._status = self._get_status()
        for row in read_rows(path):
            self.keys.append(int(row.key, 16))
            has_object |= bool(row.fields)
        if self.keys and not has_object:
            raise BatchError(f"no line of {path} is a JSON object in UTF-8; the input must be JSON Lines")

    def iterate_rows(self) -> Iterator[Row]:
        for row, key in itertools.zip_longest(read_rows(self.path), self.keys):
            if row is None or int(row.key, 16) != key:
                raise BatchError(f"the input {self.path} was modified or replaced during the run; run again to resume")
            yield row

    def require_unchanged(self, *, always_read: bool = False) -> None:
        """Reads the file again if its status has changed, or if `always_read` is set."""
        if (status := self._get_status()) != self._status or always_read:
            for _ in self.iterate_rows():
                pass
            self._status = status

    def _get_status(self) -> tuple[int, ...]:
        try:
            status = self.path.stat()
        except OSError as error:
            raise BatchError(f"cannot read {self.path}: {error.strerror}") from None
        return status.st_ino, status.st_size, status.st_mtime_ns


def read_rows(path: Path) -> Iterator[Row]:
    """Every line that is not blank gives a row. All that is remembered of each is a digest of its id."""
    uses: dict[int, int] = {}
    try:
        # Bytes that are not UTF-8 are kept as surrogates, so that they spoil only their own row.
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            for line, text in enumerate(_lines(file), 1):
                if text is not None and not text.strip():
                    continue
                fields, problem = _parse(text)
                row_id: Any = fields.get("custom_id", fields.get("id"))
                if type(row_id) not in (str, int):
                    problem = problem or (None if row_id is None else "the id must be a string or a whole number")
                    if problem:  # it has no id of its own, and must not take a later row's
                        yield Row(line, line, {}, digest(["line", line]), problem)
                        continue
                    row_id = line
                name = int(digest(row_id), 16)
                uses[name] = use = uses.get(name, 0) + 1
                if use > 1:
                    problem = f"duplicate id: an earlier row is also {row_id!r}"
                yield Row(row_id, line, fields, digest([row_id, use, fields]), problem)
    except OSError as error:
        raise BatchError(f"cannot read {path}: {error.strerror}") from None


def _lines(file: TextIO) -> Iterator[str | None]:
    """None stands for a line that is too long to hold."""
    while text := file.readline(LONGEST_LINE):
        whole = len(text) < LONGEST_LINE
        yield text if whole else None
        while len(text) == LONGEST_LINE and not text.endswith("\n"):
            text = file.readline(LONGEST_LINE)


def _parse(text: str | None) -> tuple[dict[str, Any], str | None]:
    if text is None:
        return {}, f"the line has {LONGEST_LINE:,} characters or more"
    try:
        text.encode()
        fields = json.loads(text.removeprefix("\ufeff"))  # files that were joined each bring a byte-order mark
    except UnicodeEncodeError:
        return {}, "the line is not UTF-8"
    except (ValueError, RecursionError) as error:
        return {}, f"the line is not valid JSON: {error}"
    if not isinstance(fields, dict):
        return {}, "the line is not a JSON object"
    problem = _unwritable(fields)
    return ({name: fields[name] for name in ("id", "custom_id") if name in fields} if problem else fields), problem


def _unwritable(fields: dict[str, Any]) -> str | None:
    """Why a row could not be written back as JSON, if it could not."""
    for depth, level in enumerate(levels(fields)):
        if depth == DEEPEST:
            return f"the line is nested more than {DEEPEST} deep"
        if any(isinstance(value, float) and not math.isfinite(value) for value in level):
            return "the line has a number that is not finite"
    return None
