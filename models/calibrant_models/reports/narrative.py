"""A narrative that is spread over several columns."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise

from calibrant_models.encoders.text.cleaning import is_null_word
from calibrant_models.identity import name_key

NUMBERED = re.compile(r"(.*?\D)(\d{1,2})?")
LEAST_WIDTH = 20
WORD_ENDS = ("na", "nan", "nat", "nil", "none")  # null words that may be the rest of a word, as in CAROLI|NA
USUAL_WIDTHS = {*range(50, 4001, 10), 64, 72, 128, 254, 255, 256}  # for a table too short to show a pattern
SENTENCE_ENDS = tuple(".!?。")


def join_text(parts: Sequence[str | None], width: int | None = None) -> str:
    """With a space between the parts, except after one that fills a fixed width, which may end inside a word."""
    if len(parts) == 1:
        return parts[0] or ""
    text, cut = "", False
    for part in parts:
        if part and (not is_null_word(part) or (cut and part.lower() in WORD_ENDS)):
            text += part if cut or not text else f" {part}"
        cut = len(part or "") == width
    return text


def numbered_series(names: Iterable[str]) -> list[list[str]]:
    """Columns such as NARR1, NARR2, …, in order. The first may lack its number."""
    by_stem: dict[str, dict[int, str]] = defaultdict(dict)
    for name in names:
        if match := NUMBERED.fullmatch(name_key(name)):
            by_stem[match[1].rstrip(".-#")][int(match[2] or -1)] = name
    return [[found[number] for number in sorted(found)] for found in by_stem.values() if len(found) > 1]


def fixed_width(rows: Iterable[Sequence[str | None]]) -> int | None:
    """The width at which these cells were cut, if they were: most that go on in the next are as long as any."""
    continued: set[str] = set()  # distinct, as a stock phrase that happens to be the longest shows nothing
    longest = 0
    for parts in rows:
        longest = max(longest, *(len(part or "") for part in parts))
        for part, following in pairwise(parts):
            if part and following and not is_null_word(following):
                continued.add(part)
    full = [part for part in continued if len(part) == longest]
    finished = sum(part.endswith(SENTENCE_ENDS) for part in full)
    enough = len(full) > 2 or (longest in USUAL_WIDTHS and len(full) > 0)
    if longest >= LEAST_WIDTH and enough and 2 * len(full) >= len(continued) and 2 * finished < len(full):
        return longest
    return None
