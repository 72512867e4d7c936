"""Incremental detokenization and stop strings. The work for a token does not depend on the length of the text."""

import codecs
from collections.abc import Sequence

from tokenizers.decoders import DecodeStream

from dsjax.text.tokenizer import Tokenizer


def split_at_marker(text: str, markers: Sequence[str]) -> tuple[str, str, str]:
    """Like `str.partition` for the earliest of `markers`.

    Without a match, the marker is empty and the remainder is the longest suffix that more text could make a marker.
    """
    if matches := [(index, marker) for marker in markers if (index := text.find(marker)) >= 0]:
        index, marker = min(matches)
        return text[:index], marker, text[index + len(marker) :]
    for index in range(max(0, len(text) - max(map(len, markers), default=0) + 1), len(text)):
        suffix = text[index:]
        if any(marker.startswith(suffix) for marker in markers):
            return text[:index], "", suffix
    return text, "", ""


class _ByteDetokenizer:
    """For byte-level vocabularies. `DecodeStream` decodes a run of tokens that end in U+FFFD again at every token."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._decoder = tokenizer, codecs.getincrementaldecoder("utf-8")("replace")

    def decode_token(self, token: int) -> str:
        return "" if token in self._tokenizer.special_ids else self._decoder.decode(self._tokenizer.bytes_of(token))

    def flush(self) -> str:
        """Returns U+FFFD if a character is incomplete."""
        return self._decoder.decode(b"", final=True)


class _ContextDetokenizer:
    """For vocabularies in which a token's text depends on its neighbours."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._reset()

    def _reset(self) -> None:
        self._stream, self._token_ids, self._text_length = DecodeStream(skip_special_tokens=True), list[int](), 0

    def decode_token(self, token: int) -> str:
        text = self._stream.step(self._tokenizer.backend, token) or ""
        self._token_ids.append(token)
        self._text_length += len(text)
        return text

    def flush(self) -> str:
        text = self._tokenizer.decode(self._token_ids)[self._text_length :]
        self._reset()
        return text


class TextStream:
    """Builds a request's text a token at a time, without special tokens, and ends it before the first stop string."""

    def __init__(self, tokenizer: Tokenizer, stop: Sequence[str]) -> None:
        self._tokenizer, self._stop, self._taken_piece_count = tokenizer, stop, 0
        self._reset()

    def _reset(self) -> None:
        self._detokenizer = (_ByteDetokenizer if self._tokenizer.is_byte_level else _ContextDetokenizer)(
            self._tokenizer
        )
        self._pieces: list[str] = []
        self._stop_prefix, self.stopped = "", False

    @property
    def text(self) -> str:
        """Before `close`, it lacks a suffix that later tokens can change."""
        return "".join(self._pieces)

    def rebuild(self, tokens: Sequence[int]) -> None:
        """Restarts from `tokens`. Text that `take` has returned is not returned again."""
        self._reset()
        for token in tokens:
            self.add(token)

    def add(self, token: int) -> None:
        self._extend(self._detokenizer.decode_token(token))

    def close(self, *, is_truncated: bool = False) -> None:
        """Flushes buffered text. `is_truncated` means that a length limit ended the output."""
        self._extend(self._detokenizer.flush())
        self._flush_stop_prefix()

    def take(self) -> str:
        """Returns the text since the last call."""
        pieces = self._pieces[self._taken_piece_count :]
        self._taken_piece_count += len(pieces)
        return "".join(pieces)

    def _extend(self, text: str) -> None:
        """Appends `text` up to a stop string, and buffers a suffix that may begin one."""
        if not self.stopped:
            before, stop, remainder = split_at_marker(self._stop_prefix + text, self._stop)
            self._emit_text(before)
            self._stop_prefix, self.stopped = "" if stop else remainder, bool(stop)

    def _flush_stop_prefix(self) -> None:
        self._emit_text(self._stop_prefix)
        self._stop_prefix = ""

    def _emit_text(self, text: str) -> None:
        if text:
            self._pieces.append(text)
