"""A narrative that is spread over several columns."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise

from calibrant_models.encoders.cleaning import is_null_word
from calibrant_models.schema import fold

NUMBERED = re.compile(r"(.*?\D)(\d{1,2})?")
LEAST_WIDTH = 20
SENTENCE_ENDS = tuple(".!?。")


def join_text(parts: Sequence[str | None], width: int | None = None) -> str:
    """With a space between the parts, except after one that fills a fixed width, which may end inside a word."""
    if len(parts) == 1:
        return parts[0] or ""
    text, cut = "", False
    for part in parts:
        if part and (cut or not is_null_word(part)):
            text += part if cut or not text else f" {part}"
        cut = len(part or "") == width
    return text


def numbered_series(names: Iterable[str]) -> list[list[str]]:
    """Columns such as NARR1, NARR2, …, in order. The first may lack its number."""
    by_stem: dict[str, dict[int, str]] = defaultdict(dict)
    for name in names:
        if match := NUMBERED.fullmatch(fold(name)):
            by_stem[match[1].rstrip(".-#")][int(match[2] or -1)] = name
    return [[found[number] for number in sorted(found)] for found in by_stem.values() if len(found) > 1]


def fixed_width(rows: Iterable[Sequence[str | None]]) -> int | None:
    """The width at which these cells were cut, if they were: most that go on in the next are as long as any."""
    lengths, finished, longest = Counter[int](), Counter[int](), 0
    for parts in rows:
        longest = max(longest, *(len(part or "") for part in parts))
        for part, following in pairwise(parts):
            if part and following and not is_null_word(following):
                lengths[len(part)] += 1
                finished[len(part)] += part.endswith(SENTENCE_ENDS)
    full = lengths[longest]
    usual = longest % 10 == 0 or longest in (64, 72, 128, 254, 255, 256)  # for a table too short to show a pattern
    if longest >= LEAST_WIDTH and 2 * full >= lengths.total() and 2 * finished[longest] < full and (full > 2 or usual):
        return longest
    return None
