"""Drafting a variable from a column that looks like labels."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import tomli_w

from calibrant_models.reports.cells import NEITHER, TRUTH, label_key
from calibrant_models.schema import UNKNOWN_NAME

MOST_CLASSES = 40
MOST_STRAYS = 0.02  # as a share of a column's yeses and noes; more are taken for a class
NUMERIC = re.compile(r"[-+\d.,']+(e[-+]?\d+)?")
LIST_MARK, LOOSE_MARK = re.compile(r"[;|；\n]"), re.compile(r"[,/+&、，]")


def joined_labels(column: Sequence[str]) -> str | None:
    """A cell that lists several labels, if there is one.

    Classes have commas and slashes in their own names, so those count only between labels that also stand alone.
    """
    values = Counter(filter(None, column))
    lists = {value: list(filter(None, map(label_key, LIST_MARK.split(value)))) for value in values}
    alone, anywhere = set(map(label_key, values)), Counter(part for parts in lists.values() for part in set(parts))
    if len(anywhere) > MOST_CLASSES or all(map(NUMERIC.fullmatch, anywhere)):
        return None
    for value, _ in values.most_common():
        listed, loose = lists[value], list(map(label_key, LOOSE_MARK.split(value)))
        if len(listed) > 1 and (alone.intersection(listed) or min(map(anywhere.__getitem__, listed)) > 1):
            return value
        if len(loose) > 1 and alone.issuperset(loose):
            return value
    return None


def draft_variable(name: str, column: Sequence[str]) -> str | None:
    """Numbers other than 0 and 1 are left out: they are as likely to be years or sites as classes."""
    values = [value for value in column if value and label_key(value) != UNKNOWN_NAME]
    counts = Counter(map(label_key, values))
    spelling = {label_key(value): value for value, _ in reversed(Counter(values).most_common())}
    truths = [TRUTH[key] for key in counts.elements() if key in TRUTH]
    strays = {spelling[key]: n for key, n in counts.items() if key not in TRUTH and key not in NEITHER}
    if truths and sum(strays.values()) <= MOST_STRAYS * len(truths) and not any(map(NUMERIC.fullmatch, strays)):
        if not 0 < (share := sum(truths) / len(truths)) < 1:
            return None
        fields: dict[str, Any] = {"kind": "binary"}
        summary = f"{share:.1%} yes"
        if strays:
            summary += f"\n# Neither yes nor no; correct them, or give their meaning in `codes`: {strays!r:.200}"
    elif 2 <= len(counts) <= min(MOST_CLASSES, len(values) / 2) and not all(map(NUMERIC.fullmatch, counts)):
        fields = {"kind": "choice", "classes": [spelling[key] for key, _ in counts.most_common()]}
        summary = "classes hold " + ", ".join(f"{n / len(values):.1%}" for _, n in counts.most_common())
    else:
        return None
    return tomli_w.dumps({"variables": {name: fields | {"description": ""}}}) + f"# {len(values):,} labels; {summary}\n"
