"""Turns what users give as a prompt into checked token ids."""

from numbers import Integral
from typing import Any

from dsjax.errors import InputError
from dsjax.text.tokenizer import Tokenizer

_LONGEST_TOKEN = 256  # characters, generously: longer text cannot fit, and is refused before it is tokenised
_SEGMENT_CHARACTERS = 1 << 16
_MAX_TOKENS_PER_SPLIT = 256  # the tokens that splitting a text in two may add, generously
_MAX_TYPICAL_TOKEN_CHARACTERS = 8


def require_known(tokens: list[Any], vocab: int) -> None:
    for token in tokens:
        if type(token) is not int and (isinstance(token, bool) or not isinstance(token, Integral)):
            raise InputError(f"a token id must be a whole number, not {token!r}")
        if not 0 <= int(token) < vocab:
            raise InputError(f"token id {token} is outside the vocabulary, which runs from 0 to {vocab - 1}")


def require_tokenizer(tokenizer: Tokenizer | None, purpose: str) -> Tokenizer:
    if tokenizer is None:
        raise InputError(f"the checkpoint has no tokenizer.json, so it takes token ids and cannot {purpose}")
    return tokenizer


def require_short(text: str, most: int) -> None:
    if len(text) > most * _LONGEST_TOKEN:
        raise InputError(f"the prompt has {len(text):,} characters, but max_context leaves room for {most:,} tokens")


def reject_overlong_text(text: str, tokenizer: Tokenizer, max_token_count: int) -> None:
    """Rejects a `text` that cannot fit, after tokenizing at most one segment more than the part that fits.

    Text that is short enough to fit at a typical token length is left to the exact check that follows tokenization.
    """
    require_short(text, max_token_count)
    if len(text) <= max(_SEGMENT_CHARACTERS, max_token_count * _MAX_TYPICAL_TOKEN_CHARACTERS):
        return
    min_token_count = 0
    for start in range(0, len(text), _SEGMENT_CHARACTERS):
        min_token_count += len(tokenizer.encode(text[start : start + _SEGMENT_CHARACTERS])) - _MAX_TOKENS_PER_SPLIT
        if min_token_count > max_token_count:
            raise InputError(
                f"the prompt has {len(text):,} characters and at least {min_token_count:,} tokens, "
                f"but max_context leaves room for {max_token_count:,}"
            )


def encode_prompt(prompt: Any, tokenizer: Tokenizer | None, vocab: int, most: int) -> list[int]:
    """`prompt` is text, or token ids in a list or an array. `most` is how many tokens it may have."""
    if isinstance(prompt, str):
        tokenizer = require_tokenizer(tokenizer, "read text")
        reject_overlong_text(prompt, tokenizer, most)
        prompt = tokenizer.encode(prompt)
    tokens = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if not isinstance(tokens, list | tuple | range):
        raise InputError(f"a prompt must be a string or a list of token ids, not {type(tokens).__name__}")
    if not tokens:
        raise InputError("the prompt is empty")
    if len(tokens) > most:
        raise InputError(f"the prompt has {len(tokens):,} tokens, but max_context leaves room for {most:,}")
    require_known(list(tokens), vocab)
    return list(map(int, tokens))
