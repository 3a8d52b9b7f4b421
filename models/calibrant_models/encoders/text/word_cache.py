"""Tokenizing a word at a time, with the words remembered. Reports repeat their words, so this is many times faster."""

from typing import Any

import numpy as np
from tokenizers import Tokenizer

MOST_WORDS, MOST_CHARACTERS = 100_000, 40
WORD_BY_WORD_NORMALIZERS = {"BertNormalizer", "Lowercase", "NFC", "NFD", "NFKC", "NFKD", "Precompiled", "StripAccents"}


class WordCache:
    """It gives the ids of `tokenizers`, as int32 bytes, and leaves to it any text on which they might differ."""

    def __init__(self, tokenizer: Tokenizer, settings: dict[str, Any]) -> None:
        self._tokenizer = tokenizer
        # A byte-level tokenizer joins a space to the word after it, so the first word is spelled differently.
        self._first, self._later = _Words(tokenizer, ""), _Words(tokenizer, " ")
        whole, bare = (_packed(tokenizer.encode("a", add_special_tokens=special).ids) for special in (True, False))
        self._opening, _, self._closing = whole.partition(bare) if bare else (b"", b"", b"")
        steps = _steps(settings["pre_tokenizer"], "pretokenizers")
        self._any_script = any(map(_drops_spaces, steps)) or (not settings["normalizer"] and any(map(_splits, steps)))
        self._ascii = (
            bool(bare)
            and len(self._opening) % 4 == 0
            and any(map(_splits, steps[:1]))
            and all(step["type"] in WORD_BY_WORD_NORMALIZERS for step in _steps(settings["normalizer"], "normalizers"))
            and all(added["special"] for added in settings["added_tokens"])
            and not settings["model"].get("dropout")
        )

    def encode(self, text: str) -> bytes:
        """Of a text whose only white space is single spaces between words."""
        if self._ascii and (self._any_script or text.isascii()):
            words = iter(text.split(" "))
            try:
                first = self._first[next(words)]
                return b"".join((self._opening, first, b"".join(map(self._later.__getitem__, words)), self._closing))
            except _Unprintable:
                pass
        return _packed(self._tokenizer.encode_batch_fast([text])[0].ids)


class _Unprintable(Exception):
    """A normaliser may drop such a character, or take it for a space."""


class _Words(dict[str, bytes]):
    def __init__(self, tokenizer: Tokenizer, prefix: str) -> None:
        self._tokenizer, self._prefix = tokenizer, prefix

    def __missing__(self, word: str) -> bytes:
        if not word.isprintable():
            raise _Unprintable
        ids = _packed(self._tokenizer.encode(self._prefix + word, add_special_tokens=False).ids)
        if len(word) <= MOST_CHARACTERS:
            if len(self) >= MOST_WORDS:  # the common words are soon back
                self.clear()
            self[word] = ids
        return ids


def _packed(ids: list[int]) -> bytes:
    return np.array(ids, np.int32).tobytes()


def _steps(part: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    return [] if part is None else list(part.get(key, [part]))


def _drops_spaces(step: dict[str, Any]) -> bool:
    return step["type"] in ("BertPreTokenizer", "Whitespace", "WhitespaceSplit")


def _splits(step: dict[str, Any]) -> bool:
    """Whether no token can reach across a space."""
    at_spaces = {"ByteLevel": step.get("use_regex", True), "Metaspace": step.get("split", True)}
    return _drops_spaces(step) or bool(at_spaces.get(step["type"]))
