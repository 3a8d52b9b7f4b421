"""When two things are one: the same text, the same name or class, and the latest version of a report.

Splits, sheets, evaluation, learning, aggregates and the monitor must agree on these, so they all ask here.
"""

import hashlib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress

import numpy as np

from calibrant_kernels.arrays import Bools, Floats, Ints

NOT_A_WORD = re.compile(r"[\W_]+")
WHOLE = re.compile(r"(-?\d+)(?:([.,])(0+))?")
THOUSANDS = re.compile(r"-?[1-9]\d{0,2}[.,]000")


def text_key(text: str) -> str:
    """Of a normalised text. Case, spacing and punctuation do not count, as exports change them."""
    return NOT_A_WORD.sub("", text.casefold())


def fingerprints(texts: Iterable[str]) -> Ints:
    """64 bits of each text's key. Bundles store them."""
    return np.frombuffer(b"".join(hashlib.blake2b(text_key(t).encode(), digest_size=8).digest() for t in texts), "<i8")


def each_text_once(rows: Ints, prints: Ints) -> Ints:
    """The first of those rows that has each text, in their order. `prints` are the fingerprints of every row."""
    return np.asarray(rows[np.sort(np.unique(prints[rows], return_index=True)[1])])


def name_key(name: str) -> str:
    """The form in which names are compared: case, width and spacing do not count."""
    return re.sub(r"[\s_\u200b\ufeff]+", "", unicodedata.normalize("NFKC", name).casefold())


def whole_numbers(text: str) -> tuple[str, ...]:
    """The whole numbers that it may be, the likelier first. 12.0 is 12, and 1.000 is a thousand or one."""
    if not (found := WHOLE.fullmatch(name_key(text))):
        return ()
    if not THOUSANDS.fullmatch(found[0]):
        return (found[1],)
    return (found[1] + found[3], found[1]) if found[2] == "." else (found[1] + found[3],)


class Spellings:
    """Which class a label names. The closest match counts, so 250.00 is the class 250 only if it is no class itself."""

    def __init__(self, meanings: Mapping[str, int]) -> None:
        self._exact = {spelling.strip(): {meaning} for spelling, meaning in meanings.items()}
        self._named: dict[str, set[int]] = defaultdict(set)
        self._whole: dict[str, set[int]] = defaultdict(set)
        self._valued: dict[float, set[int]] = defaultdict(set)
        for spelling, meaning in meanings.items():
            self._named[name_key(spelling)].add(meaning)
            for number in whole_numbers(spelling)[:1]:
                self._whole[number].add(meaning)
            with suppress(ValueError):
                self._valued[float(spelling)].add(meaning)

    def meanings(self, text: str, *, was_number: bool = False) -> set[int]:
        """Several, if it is ambiguous. A label that was stored as a number cannot tell 1.1 from 1.10."""
        if was_number and len(found := self._valued.get(float(text), set())) > 1:
            return found
        closest = self._exact.get(text.strip()) or self._named.get(name_key(text))
        return closest or {each for number in whole_numbers(text) for each in self._whole.get(number, ())}


# The same rules in SQL, over one report's scored rows. Its scores are those of the first row by LATEST_FIRST, which is
# `recency`. Its fields are those of the first by NEWEST_FIRST, even if that is a placeholder. A deletion ranks as the
# highest version before it, so only a later version brings the report back. So does a row from a bundle that has no
# versions, which could otherwise never amend a report from one that had.
NEWEST_FIRST = "version DESC NULLS LAST, scored_at DESC"
LATEST_FIRST = f"status != 'placeholder' DESC, {NEWEST_FIRST}"
RANKED_VERSION = (
    "if(status = 'deleted' OR NOT versioned, max(version) OVER (PARTITION BY id ORDER BY scored_at), version)"
)


def recency(placeholders: Bools, versions: Floats, arrivals: Ints) -> tuple[Bools, Floats, Ints]:
    """What ranks the rows of one report, the weightiest first. The greatest is its latest version.

    A placeholder amends no scores, and a missing version (NaN) is the lowest.
    """
    return ~placeholders, np.where(np.isnan(versions), -np.inf, versions), arrivals


def current_rows(ids: Sequence[Hashable], versions: Floats, placeholders: Bools) -> Ints:
    """For each row of a table, the row that is its report's latest version."""
    order = np.lexsort(recency(placeholders, versions, np.arange(len(ids)))[::-1]).tolist()
    last = {ids[row]: row for row in order}
    return np.array([last[id_] for id_ in ids], np.int64)
