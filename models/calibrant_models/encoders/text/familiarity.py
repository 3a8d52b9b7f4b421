"""Whether a text is like the training reports, judged by its tokens alone and so the same on every backend.

A text is unfamiliar if most of its words were rare in training, or if they are likelier in the language at large than
in the training reports. The first catches other languages, and the second other subjects.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
from tokenizers import Tokenizer, models

from calibrant_kernels.arrays import Bools, Floats, Ints
from calibrant_kernels.tokens import token_means
from calibrant_models.stored import FloatArray, IntArray, Stored

RARE = 0.001  # a token is rare if a smaller share of the training texts has it
MOST_RARE_SHARE = 0.5
FROM_AT_LARGE = 0.1  # the share of a report's words that is expected to come from the language at large
RARE_MARGIN, RATIO_MARGIN = 0.2, 0.6  # beyond the oddest hundredth of the training texts
FOLDS = 5
MOST_CHANCE_OF_ENGLISH = 0.002  # for a text to count as foreign; English in shorthand gets about 0.03
LEAST_WORDS = 3
LATIN, OTHER_SCRIPT = re.compile("[A-Za-z\u00c0-\u024f]"), re.compile(r"[^\W\d_\x00-\u024f]")
TEXTS_TO_TRY, CHARACTERS_TO_TRY = 2000, 300


@dataclass(frozen=True)
class Language:
    """What a tokenizer knows of the language at large."""

    frequencies: Floats  # of each token; 0 for numbers, punctuation and special tokens

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "Language":
        """Vocabularies list their tokens from the commonest down, so Zipf's law gives each a frequency."""
        tokens = [tokenizer.id_to_token(id_) or "" for id_ in range(tokenizer.get_vocab_size())]
        words = np.array([any(map(str.isalpha, each.lstrip("Ġ"))) and "[unused" not in each for each in tokens])
        words[list(tokenizer.get_added_tokens_decoder())] = False
        ranks = np.cumsum(words)
        if isinstance(tokenizer.model, models.WordPiece):  # it lists its alphabet first, whatever the frequencies
            letters = np.array([len(token.removeprefix("##")) == 1 for token in tokens])
            ranks = np.where(letters, np.where(list(map(str.isascii, tokens)), 100, 5000), np.cumsum(words & ~letters))
        frequencies = words / (ranks + 2.7)
        return cls(frequencies / frequencies.sum())


class Vocabulary(Stored):
    """The tokens that were not rare in training."""

    size: int
    not_words: IntArray
    tokens: IntArray
    log_ratios: FloatArray  # how much likelier each is in the training reports than at large
    most_rare_share: float = MOST_RARE_SHARE
    least_log_ratio: float = 0.0

    @classmethod
    def learn(cls, ids: Sequence[Ints], language: Language) -> "Vocabulary":
        """Few or varied reports are unlike one another, so the limits widen to let held-out ones through."""
        ids = list({row.tobytes(): row for row in ids}.values())
        whole, fold = cls._count(ids, language), np.arange(len(ids)) % FOLDS
        held_out = [
            cls._count([ids[row] for row in np.flatnonzero(fold != each)], language).measure(ids[each::FOLDS])
            for each in range(FOLDS if len(ids) >= FOLDS else 0)
        ]
        rare, ratio = np.vstack(held_out or [whole.measure(ids)]).T
        limits = {
            "most_rare_share": max(MOST_RARE_SHARE, float(np.nanquantile(rare, 0.99)) + RARE_MARGIN),
            "least_log_ratio": min(0.0, float(np.nanquantile(ratio, 0.01)) - RATIO_MARGIN),
        }
        return whole.model_copy(update=limits)

    @classmethod
    def _count(cls, ids: Sequence[Ints], language: Language) -> "Vocabulary":
        size, words = len(language.frequencies), language.frequencies > 0
        texts = np.bincount(np.concatenate([np.unique(row) for row in ids]), minlength=size)
        counts = np.bincount(np.concatenate(ids), minlength=size) * words
        tokens = np.flatnonzero(words & (texts >= RARE * len(ids)))
        ratios = (1 - FROM_AT_LARGE) * counts[tokens] / counts.sum() / language.frequencies[tokens] + FROM_AT_LARGE
        return cls(size=size, not_words=np.flatnonzero(~words), tokens=tokens, log_ratios=np.log(ratios).round(3))

    @cached_property
    def _table(self) -> Floats:
        table = np.tile([1.0, np.log(FROM_AT_LARGE)], (self.size, 1))
        table[self.tokens, 0], table[self.tokens, 1], table[self.not_words] = 0, self.log_ratios, np.nan
        return table

    def measure(self, ids: Sequence[Ints]) -> Floats:
        """Each text's share of rare words, and their mean log ratio. Both are NaN for a text without words."""
        return token_means(np.concatenate(ids), np.cumsum([len(row) for row in ids]), self._table)

    def most_frequency(self, tokens: Sequence[int], language: Language) -> float:
        """The most that a run of these tokens can have had in training: that of the rarest, or 0 if it was rare."""
        rare, log_ratios = self._table[tokens].T
        return float(np.nan_to_num((1 - rare) * np.exp(log_ratios) * language.frequencies[tokens]).min())

    def familiar(self, ids: Sequence[Ints]) -> Bools:
        rare, ratio = self.measure(ids).T
        return np.asarray((rare <= self.most_rare_share) & (ratio >= self.least_log_ratio))


def has_other_script(text: str, share: float = 0.0) -> bool:
    """Whether more than that share of the letters are not Latin."""
    if text.isascii():
        return False
    others = len(OTHER_SCRIPT.findall(text))
    return others > share * (others + len(LATIN.findall(text)))


def other_language_share(texts: Sequence[str]) -> float:
    """The share of the distinct texts that are plainly not in English. Those too short to tell count as English."""
    distinct = list(dict.fromkeys(filter(None, texts)))
    sample = distinct[:: len(distinct) // TEXTS_TO_TRY + 1]
    return sum(_is_foreign(text[:CHARACTERS_TO_TRY].lower()) for text in sample) / max(len(sample), 1)


def _is_foreign(text: str) -> bool:
    if has_other_script(text, 0.5):
        return True
    if " the " in text or not any(map(str.isalpha, text)) or len(text.split()) < LEAST_WORDS:
        return False
    return bool(dict(_identifier().rank(text))["en"] < MOST_CHANCE_OF_ENGLISH)


@cache
def _identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
