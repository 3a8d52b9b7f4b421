"""Telling English from other languages."""

import re
from collections.abc import Sequence
from functools import cache
from typing import Any

MOST_CHANCE_OF_ENGLISH = 0.002  # for a text to count as foreign; English in shorthand gets about 0.03
LEAST_WORDS = 3
LATIN, OTHER_SCRIPT = re.compile("[A-Za-z\u00c0-\u024f]"), re.compile(r"[^\W\d_\x00-\u024f]")
TEXTS_TO_TRY, CHARACTERS_TO_TRY = 2000, 300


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
