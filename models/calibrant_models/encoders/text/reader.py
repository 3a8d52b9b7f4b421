"""From a narrative to token ids, the same way in training and scoring."""

import json
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from calibrant_kernels.arrays import Bools, Ints
from calibrant_models.encoders.text.cleaning import clean, is_null_word, is_stock_placeholder
from calibrant_models.encoders.text.familiarity import Language, Vocabulary, has_other_script
from calibrant_models.encoders.text.word_cache import WordCache
from calibrant_models.identity import text_key
from calibrant_models.reports.status import Status
from calibrant_models.schema import Text

UNKNOWN_SHARE = 0.15
MOST_FOREIGN_SHARE = 0.01  # of a table's texts; above it, the table needs another encoder
CHARACTERS_A_TOKEN = 32  # far above any real text; bounds the work that one huge record can cause
WORD = re.compile(r"[^\W_]")
LETTER = re.compile(r"[^\W\d_]")
SURROGATE = re.compile("[\ud800-\udfff]")
NO_TOKENS: Ints = np.empty(0, np.int32)


@dataclass(frozen=True)
class Tokens:
    """`ids` is empty for each text whose status is not OK."""

    ids: list[Ints]
    status: Ints
    truncated: Bools


class TextReader:
    """With a vocabulary, or failing that by their script, it turns away texts unlike the training reports."""

    def __init__(
        self, tokenizer_json: str, settings: Text, vocabulary: Vocabulary | None = None, *, latin_only: bool = False
    ) -> None:
        self._vocabulary, self._latin_only = vocabulary, latin_only
        self._tokenizer = Tokenizer.from_str(tokenizer_json)
        self._tokenizer.no_truncation()  # tokenizer files cut at 128 tokens, which loses the worst crashes
        self._tokenizer.no_padding()
        self._tokenizer.encode_special_tokens = True  # "[SEP]" in a narrative is text
        stored = json.loads(tokenizer_json)
        model, self._words = stored["model"], WordCache(self._tokenizer, stored)
        unknown = model.get("unk_token")
        self._unknown_id: Any = self._tokenizer.token_to_id(unknown) if unknown else model.get("unk_id")
        self._unknown_characters: dict[str, bool] = {}
        self._max_tokens = settings.max_tokens
        self._replacements = {clean(old): clean(new) for old, new in settings.replace.items()}
        longest_first = sorted(self._replacements, key=len, reverse=True)
        self._replaceable = re.compile("|".join(map(_whole_word, longest_first)))
        self._placeholders = {_placeholder_key(self.normalise(text)) for text in settings.placeholders}
        self._longest_placeholder = max((2 * len(text) + 20 for text in settings.placeholders), default=0)

    @cached_property
    def language(self) -> Language:
        return Language.of(self._tokenizer)

    def spell(self, token: int) -> str:
        return str(self._tokenizer.decode([token])).strip(" #")

    def normalise(self, text: str | None) -> str:
        text = clean(text or "", self._is_one_word)
        if self._replacements:
            text = clean(self._replaceable.sub(lambda match: self._replacements[match[0]], text))
        return text

    def read(self, texts: Sequence[str | None]) -> Tokens:
        tokens = self.tokenize(texts)
        if self._vocabulary is not None and len(texts):
            unlike = ~self._vocabulary.familiar(tokens.ids)
        else:
            unlike = np.array([self._latin_only and has_other_script(text or "", 0.5) for text in texts], bool)
        for row in np.flatnonzero(unlike & (tokens.status == Status.OK)):
            tokens.ids[row], tokens.status[row], tokens.truncated[row] = NO_TOKENS, Status.UNFAMILIAR, False
        return tokens

    def tokenize(self, texts: Sequence[str | None]) -> Tokens:
        """Whatever their subject, for texts that are not reports: probes and descriptions."""
        plain = [self.normalise(text) for text in texts]
        status = np.array([self._status(text) for text in plain], np.int8)
        truncated, ids = np.zeros(len(plain), bool), [NO_TOKENS] * len(plain)
        reach, head = self._max_tokens * CHARACTERS_A_TOKEN // 2, self._max_tokens // 2
        rows = np.flatnonzero(status == Status.OK).tolist()
        for row in rows:
            if len(text := plain[row]) > 2 * reach:
                plain[row], truncated[row] = f"{text[:reach].rstrip()} {text[-reach:].lstrip()}", True
        encoded = [self._words.encode(plain[row]) for row in rows]
        flat, ends, unknown = self._joined(encoded)
        if unknown.any():
            for at in np.flatnonzero(unknown).tolist():
                encoded[at] = self._words.encode(self._around_unknown(plain[rows[at]]))
            flat, ends, unknown = self._joined(encoded)
        for row, start, end in zip(rows, ends[:-1].tolist(), ends[1:].tolist(), strict=True):
            ids[row] = flat[start:end]
        lengths = np.diff(ends)
        for row in compress(rows, lengths > self._max_tokens):
            ids[row], truncated[row] = np.r_[ids[row][:head], ids[row][head - self._max_tokens :]], True
        for row in compress(rows, _mostly_unknown(unknown, lengths - 2)):
            ids[row], status[row], truncated[row] = NO_TOKENS, Status.UNREADABLE, False
        return Tokens(ids, status, truncated)

    def is_placeholder(self, text: str | None) -> bool:
        return self._status(self.normalise(text)) == Status.PLACEHOLDER

    def _joined(self, encoded: Sequence[bytes]) -> tuple[Ints, Ints, Ints]:
        """The texts' ids end to end, where each text ends, and how many of its tokens are unknown."""
        flat, ends = np.frombuffer(b"".join(encoded), np.int32), np.cumsum([0, *map(len, encoded)]) // 4
        return flat, ends, np.diff(np.searchsorted(np.flatnonzero(flat == self._unknown_id), ends))

    def _pieces(self, word: str) -> list[int]:
        return list(self._tokenizer.encode(word, add_special_tokens=False).ids)

    def _around_unknown(self, text: str) -> str:
        """An unknown character makes its whole word unknown. So a sign, such as an emoji, is left out; and a letter,
        which still tells of another language, is parted from any Latin word.
        """
        unknown = [each for each in set(text) if not each.isascii() and self._is_unknown(each)]
        if letters := "".join(filter(str.isalnum, unknown)):
            text = re.sub(rf"(?<=[A-Za-z]{{3}})(?=[{letters}])|(?<=[{letters}])(?=[A-Za-z]{{3}})", " ", text)
        signs = {ord(each): " " for each in unknown if unicodedata.category(each)[0] not in "LMN"}
        return " ".join(text.translate(signs).split()) or text

    def _is_unknown(self, character: str) -> bool:
        if character not in self._unknown_characters:
            self._unknown_characters[character] = self._unknown_id in self._pieces(f"a{character}")
        return self._unknown_characters[character]

    def _is_one_word(self, first: str, second: str) -> bool:
        """over-turned is, and head-on is not. The training reports decide, or else which reading has fewer tokens."""
        if first.islower() and not second.islower():
            return False
        whole, halves = self._pieces(first + second), self._pieces(f"{first} {second}")
        if len(whole) > 1 and (known := self._vocabulary):
            joined, apart = (known.most_frequency(ids, self.language) for ids in (whole, halves))
            if joined or apart:  # the halves also occur on their own, so the whole need not be as frequent
                return joined * (2 if len(whole) <= len(halves) else 1) > apart
        return len(whole) < len(halves) or len(whole) == len(halves) > 2

    def _status(self, text: str) -> Status:
        """Of a normalised text, as far as can be told without its tokens."""
        if 0 < len(text) <= self._longest_placeholder and _placeholder_key(text) in self._placeholders:
            return Status.PLACEHOLDER
        if is_null_word(text):
            return Status.EMPTY
        if is_stock_placeholder(text):
            return Status.PLACEHOLDER
        if not WORD.search(text) or (not text.isascii() and SURROGATE.search(text)):
            return Status.UNREADABLE
        return Status.OK if LETTER.search(text) else Status.UNFAMILIAR


def foreign_share(texts: Sequence[str | None], tokens: Tokens) -> float:
    """The share of texts that have words and are still unreadable; "-" and the like do not count."""
    unreadable = np.flatnonzero(tokens.status == Status.UNREADABLE).tolist()
    return sum(bool(WORD.search(texts[row] or "")) for row in unreadable) / len(texts)


def _placeholder_key(text: str) -> str:
    return text_key(text) or text  # one of dashes alone has no other


def _whole_word(text: str) -> str:
    """A pattern that does not match inside a Latin word, so that "veh" leaves "vehicle" alone."""
    before = "(?<![A-Za-z0-9])" if text[0].isascii() and text[0].isalnum() else ""
    after = "(?![A-Za-z0-9])" if text[-1].isascii() and text[-1].isalnum() else ""
    return before + re.escape(text) + after


def _mostly_unknown(unknown: Ints, tokens: Ints) -> Bools:
    # A single stray symbol does not spoil a short text, unless it is half of it.
    return np.asarray((2 * unknown >= tokens) | ((unknown > 1) & (unknown > UNKNOWN_SHARE * tokens)))
