"""The checkpoint's tokenizer."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import tokenizers
from etils.epath import Path

from dsjax.errors import CheckpointError, InputError

_PADDING_ID = -1  # in the token ids of `dsjax.generate`
_MAX_TOKEN_ID = 2**32 - 1

# A byte-level vocabulary spells the printable bytes as themselves, and the others from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(b): b for b in _PRINTABLE} | {
    chr(256 + n): b for n, b in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


def require_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"the prompt is not valid Unicode: it has half a character, {text[error.start]!a}") from None


def _encode_text(backend: Any, text: str, *, add_special_tokens: bool = False) -> list[int]:
    """The batch method releases the GIL, which `encode` holds, and computes no offsets."""
    return list(backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)


class Tokenizer:
    def __init__(self, file: Path, settings: Mapping[str, Any]) -> None:
        """`settings` are tokenizer_config.json's, with the chat template."""
        try:
            self.backend = tokenizers.Tokenizer.from_str(file.read_bytes().decode("utf-8-sig"))
        except Exception as error:  # the library raises no narrower type
            raise CheckpointError(f"cannot read {file}: {error}") from None
        self.backend.no_truncation()
        self.backend.no_padding()
        start = settings.get("bos_token") if settings.get("add_bos_token") else None
        start = start.get("content") if isinstance(start, dict) else start
        self.settings, self._start = settings, None if start is None else self.backend.token_to_id(start)
        added = self.backend.get_added_tokens_decoder()
        self.special = {token.content for token in added.values() if token.special}
        self.special_ids = {token_id for token_id, token in added.items() if token.special}
        self.is_byte_level = isinstance(self.backend.decoder, tokenizers.decoders.ByteLevel)
        # Markers such as <think> are not called special, but a word that a fine-tune added is no marker.
        self.controls = {t.content: n for n, t in added.items() if t.special or re.match(r"[^\w\s].", t.content)}
        self._control = re.compile(
            f"({'|'.join(map(re.escape, sorted(self.controls, key=len, reverse=True))) or '(?!)'})"
        )

    def encode(self, text: str) -> list[int]:
        """The start token goes before a prompt that lacks it, if the settings ask for one."""
        require_unicode(text)
        ids = _encode_text(self.backend, text, add_special_tokens=self._start is None)
        return ids if self._start is None or ids[:1] == [self._start] else [self._start, *ids]

    def split_at_controls(self, text: str) -> list[str]:
        """Text and control tokens, by turns."""
        return self._control.split(text)

    def break_controls(self, text: str, guard: str, spared: Sequence[str]) -> str:
        for _ in range(2):  # one may have been inside another
            text = self._control.sub(lambda m: m[0] if m[0] in spared else m[0][0] + guard + m[0][1:], text)
        return text

    def encode_guarded(self, text: str, guard: str) -> list[int]:
        """Adds no start token. Control tokens that `guard` breaks are encoded as the text that they spell."""
        if guard not in text:
            return _encode_text(self.backend, text)
        ids: list[int] = []
        for piece in self.split_at_controls(text):
            backend = self._without_controls if guard in piece else self.backend
            ids += _encode_text(backend, piece.replace(guard, ""))
        return ids

    @functools.cached_property
    def _without_controls(self) -> Any:
        return tokenizers.Tokenizer.from_str(json.dumps(json.loads(self.backend.to_str()) | {"added_tokens": []}))

    def bytes_of(self, token: int) -> bytes:
        """Also for a token that is only part of a character."""
        spelling = self.backend.id_to_token(token) or ""
        if self.is_byte_level and set(spelling) <= _BYTES.keys():
            return bytes(map(_BYTES.__getitem__, spelling))
        return self.decode([token], special=True).encode()

    def decode(self, ids: Sequence[int], *, special: bool = False) -> str:
        """Skips the padding id -1, and special tokens unless `special` is set."""
        token_ids = [token_id for token_id in map(int, ids) if token_id != _PADDING_ID]
        for token_id in token_ids:
            if not 0 <= token_id <= _MAX_TOKEN_ID:
                raise InputError(f"cannot decode token id {token_id}: it is outside the vocabulary")
        return str(self.backend.decode(token_ids, skip_special_tokens=not special))
