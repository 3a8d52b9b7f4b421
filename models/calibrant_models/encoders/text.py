"""From a narrative to token ids, the same way in training and scoring."""

import json
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from calibrant_kernels.arrays import Bools, Ints
from calibrant_models.schema import Text
from calibrant_models.status import Status

UNKNOWN_SHARE = 0.15
MOST_FOREIGN_SHARE = 0.01  # of a table's texts; above it, the table needs another encoder
CHARACTERS_A_TOKEN = 32  # far above any real text; bounds the work that one huge record can cause
WORD = re.compile(r"[^\W_]")
SURROGATE = re.compile("[\ud800-\udfff]")
PLAIN_PUNCTUATION = str.maketrans("‘’“”–—", "''\"\"--")  # undoes a word processor's autocorrect
TEXTS_A_CALL = 1024


@dataclass(frozen=True)
class Tokens:
    """`ids` is empty for each text whose status is not OK."""

    ids: list[Ints]
    status: Ints
    truncated: Bools


class TextReader:
    def __init__(self, tokenizer_json: str, settings: Text) -> None:
        self._tokenizer = Tokenizer.from_str(tokenizer_json)
        self._tokenizer.no_truncation()  # tokenizer files cut at 128 tokens, which loses the worst crashes
        self._tokenizer.no_padding()
        self._tokenizer.encode_special_tokens = True  # "[SEP]" in a narrative is text
        model = json.loads(tokenizer_json)["model"]
        unknown = model.get("unk_token")
        self._unknown_id: Any = self._tokenizer.token_to_id(unknown) if unknown else model.get("unk_id")
        self._max_tokens = settings.max_tokens
        self._replacements = {_tidy(old): _tidy(new) for old, new in settings.replace.items()}
        longest_first = sorted(self._replacements, key=len, reverse=True)
        self._replaceable = re.compile("|".join(map(_whole_word, longest_first)))
        self._placeholders = {self.normalise(text).casefold() for text in settings.placeholders}

    def normalise(self, text: str | None) -> str:
        text = _tidy(text or "")
        if self._replacements:
            text = _tidy(self._replaceable.sub(lambda match: self._replacements[match[0]], text))
        return text

    def read(self, texts: Sequence[str | None]) -> Tokens:
        clean = [self.normalise(text) for text in texts]
        status = np.array([self._status(text) for text in clean], np.int8)
        truncated = np.zeros(len(clean), bool)
        ids: list[Ints] = [np.empty(0, np.int32)] * len(clean)
        reach, head = self._max_tokens * CHARACTERS_A_TOKEN // 2, self._max_tokens // 2
        rows = np.flatnonzero(status == Status.OK).tolist()
        for start in range(0, len(rows), TEXTS_A_CALL):
            part = rows[start : start + TEXTS_A_CALL]
            for row in part:
                if len(clean[row]) > 2 * reach:
                    clean[row], truncated[row] = f"{clean[row][:reach]} {clean[row][-reach:]}", True
            encodings = self._tokenizer.encode_batch_fast([clean[row] for row in part])
            for row, encoding in zip(part, encodings, strict=True):
                found = encoding.ids
                if _mostly_unknown(found.count(self._unknown_id), len(found) - 2):
                    status[row], truncated[row] = Status.UNREADABLE, False
                    continue
                if len(found) > self._max_tokens:
                    found, truncated[row] = found[:head] + found[head - self._max_tokens :], True
                ids[row] = np.array(found, np.int32)
        return Tokens(ids, status, truncated)

    def _status(self, text: str) -> Status:
        if not text:
            return Status.EMPTY
        if self._placeholders and text.casefold() in self._placeholders:
            return Status.PLACEHOLDER
        if not WORD.search(text) or (not text.isascii() and SURROGATE.search(text)):
            return Status.UNREADABLE
        return Status.OK


def foreign_share(texts: Sequence[str | None], tokens: Tokens) -> float:
    """The share of texts that have words and are still unreadable; "-" and the like do not count."""
    unreadable = np.flatnonzero(tokens.status == Status.UNREADABLE).tolist()
    return sum(bool(WORD.search(texts[row] or "")) for row in unreadable) / len(texts)


def _tidy(text: str) -> str:
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).translate(PLAIN_PUNCTUATION)
    return " ".join(text.split())


def _whole_word(text: str) -> str:
    """A pattern that does not match inside a Latin word, so that "veh" leaves "vehicle" alone."""
    before = "(?<![A-Za-z0-9])" if text[0].isascii() and text[0].isalnum() else ""
    after = "(?![A-Za-z0-9])" if text[-1].isascii() and text[-1].isalnum() else ""
    return before + re.escape(text) + after


def _mostly_unknown(unknown: int, tokens: int) -> bool:
    # A single stray symbol does not spoil a short text, unless it is half of it.
    return 2 * unknown >= tokens or (unknown > 1 and unknown > UNKNOWN_SHARE * tokens)
