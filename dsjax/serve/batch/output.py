"""A batch's output file, which is also the record of what is done.

Every row starts with a stamp, "format:model:settings:row". So the file needs no companion, says for
itself which run it belongs to, and loses at most a truncated last line when the run is killed.
The settings are a digest, followed by "-" and the batch's `max_context` in rows that record it.
"""

import codecs
import fcntl
import hashlib
import json
import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from dsjax.errors import BatchError

FORMAT = "1"
_ROW_PREFIX = f'{{"dsjax": "{FORMAT}:'.encode()
_SYNC_SECONDS = 5


@dataclass
class Contents:
    """What an output file holds, apart from a truncated last line."""

    line_numbers: dict[int, int] = field(default_factory=dict)  # by the key of each row
    error_keys: set[int] = field(default_factory=set)
    models: set[str] = field(default_factory=set)
    settings: set[str] = field(default_factory=set)
    max_context: int | None = None  # of the first row that records it
    byte_count: int = 0
    checksum: Any = field(default_factory=hashlib.blake2b)
    ends_with_newline: bool = True


class Output:
    def __init__(self, path: Path) -> None:
        """Locks the file and reads it. Nothing in it changes before `begin`."""
        self.path = path
        self._stamp_prefix: str | None = None
        self._synced = time.monotonic()
        with self._reporting():
            if path.exists() and not path.is_file():
                raise BatchError(f"{path} is not a regular file")
            self._file = path.open("a+b", buffering=0)
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise BatchError(f"another dsjax batch is writing {path}") from None
        except OSError:
            pass  # some cluster file systems have no locks
        try:
            with self._reporting():
                self._expected_size = os.fstat(self._file.fileno()).st_size
                self.initial_contents = self._read_contents()
        except BaseException:
            self._file.close()
            raise
        self._checksum = self.initial_contents.checksum.copy()

    def _read_contents(self) -> Contents:
        contents = Contents()
        with self.path.open("rb") as file:
            for number, line in enumerate(file, 1):
                # An editor leaves a blank line for a deleted answer.
                if text := line.removeprefix(codecs.BOM_UTF8).strip():
                    if not line.endswith(b"\n") and _is_truncated_row(text, follows_row=bool(contents.line_numbers)):
                        break
                    self._read_row(contents, number, text)
                contents.checksum.update(line)
                contents.byte_count += len(line)
                contents.ends_with_newline = line.endswith(b"\n")
        return contents

    def _read_row(self, contents: Contents, number: int, text: bytes) -> None:
        try:
            row = json.loads(text)
        except (ValueError, RecursionError):
            row = None
        stamp = str(row.get("dsjax")).split(":") if isinstance(row, dict) else []
        if len(stamp) > 1 and stamp[0] != FORMAT:
            raise BatchError(f"{self.path} is in format {stamp[0]}, which needs a newer dsjax")
        if len(stamp) != 4 or not _is_hex(stamp[3]):
            raise BatchError(f"{self.path} is not this batch's output (see its line {number}); choose another file")
        contents.models.add(stamp[1])
        settings, _, max_context = stamp[2].partition("-")
        contents.settings.add(settings)
        if contents.max_context is None and re.fullmatch(r"[1-9][0-9]{0,17}", max_context):
            contents.max_context = int(max_context)
        contents.line_numbers[key := int(stamp[3], 16)] = number
        if row.get("error"):
            contents.error_keys.add(key)

    def begin(self, models: Sequence[str], settings: Sequence[str], max_context: int) -> None:
        """Checks that each row has one of these digests, and drops a truncated last line. New rows get the first."""
        contents = self.initial_contents
        if contents.models.difference(models):
            raise BatchError(f"{self.path} holds output from another model; choose another file")
        if contents.settings.difference(settings):
            raise BatchError(
                f"{self.path} was made with other settings (sampling options, seed, dtype, cache dtype, layers, "
                "max_context, cache_tokens, generation_config.json, tokenizer_config.json or chat template); "
                "repeat those, or choose another file"
            )
        self._stamp_prefix = f"{FORMAT}:{models[0]}:{settings[0]}-{max_context}:"
        with self._reporting():
            self._require_same_file()
            if contents.byte_count < self._expected_size:
                self._read_unchanged_contents()  # so that only the truncated line is dropped
                self._expected_size = self._file.truncate(contents.byte_count)
            if not contents.ends_with_newline:
                self._append(b"\n")

    def write(self, key: str, row: dict[str, Any]) -> None:
        assert self._stamp_prefix
        stamped = {"dsjax": self._stamp_prefix + key, **row}
        line = (
            (json.dumps(stamped, ensure_ascii=False) + "\n").translate(_LINE_BREAKS).encode(errors="backslashreplace")
        )
        with self._reporting():
            self._require_same_file()
            self._append(line)
            if time.monotonic() - self._synced > _SYNC_SECONDS:
                self.sync()

    def finish(self) -> Contents:
        """Syncs the file, and returns its contents as read back from `path`."""
        self.sync()
        with self._reporting():
            self._require_same_file()
            return self._read_unchanged_contents()

    def _append(self, data: bytes) -> None:
        self._checksum.update(data)
        self._expected_size += len(data)
        while data:
            data = data[self._file.write(data) :]

    def _require_same_file(self) -> None:
        """The lock is advisory, so other programs can replace or modify the file."""
        status = os.fstat(self._file.fileno())
        if not self.path.exists() or not os.path.samestat(status, self.path.stat()):
            self._raise_changed("replaced, moved or deleted")
        if status.st_size != self._expected_size:
            self._raise_changed("modified")

    def _read_unchanged_contents(self) -> Contents:
        contents = self._read_contents()
        if contents.checksum.digest() != self._checksum.digest():
            self._raise_changed("modified")
        return contents

    def _raise_changed(self, change: str) -> NoReturn:
        raise BatchError(f"the output {self.path} was {change} during the run; run again to resume")

    def sync(self) -> None:
        with self._reporting():
            os.fsync(self._file.fileno())
        self._synced = time.monotonic()

    def close(self) -> None:
        self._file.close()

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise BatchError(
                f"cannot write {self.path}: {error.strerror}; once that is fixed, run again to resume"
            ) from None


# JSON allows these raw, but `str.splitlines` would cut a row at them.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def _is_truncated_row(text: bytes, *, follows_row: bool) -> bool:
    """Whether `text` begins as a row does, and lacks that row's end."""
    written = text.rstrip(b"\0") if follows_row else text  # after a power failure, unsynced bytes can read as zeros
    if not _ROW_PREFIX.startswith(written[: len(_ROW_PREFIX)]):
        return False
    try:
        json.JSONDecoder().raw_decode(text.decode(errors="replace"))
    except (ValueError, RecursionError):
        return True
    return written != text


def _is_hex(text: str) -> bool:
    return bool(text) and set(text) <= set("0123456789abcdef")
