"""Guessing which columns hold the narrative, the id, the version and the time."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile
from typing import Any

from calibrant.analysis.review.sheet import REASON, SUGGESTED
from calibrant_models.errors import UserError
from calibrant_models.reports.audits import REVIEW_DRAW, REVIEW_WEIGHT
from calibrant_models.reports.cells import TRUTH, BadCell, label_key
from calibrant_models.reports.kept import parse_version
from calibrant_models.reports.narrative import numbered_series
from calibrant_models.reports.reports import REVIEW_ROW
from calibrant_models.reports.table import Table
from calibrant_models.reports.times import parse_time
from calibrant_models.schema import name_key

Cells = dict[str, list[str]]
ID_NAME = re.compile(r"id$|^id|number$|no\.?$|key$|ref|编号|番号")
TIME_NAME = re.compile(r"time|date|日期|时间|日時|日付")
VERSION_NAME = re.compile(
    r"version|revision|amendment|版本|版数|^(rev|ver)$|^(last|date)?(updated|modified|amended)(at|on|date|time)?$"
)
WORD = re.compile(r"[^\W\d]{2}")
FEW_CELLS = 10


def guess_columns(table: Table, cells: Cells) -> tuple[dict[str, Any], list[str], list[str]]:
    """The schema's [columns]; the columns that are left; and notes."""
    source, notes = table.source, []
    text = [table.require(name, "Check --text-column.") for name in source.text_columns] or _text_columns(cells)
    if not source.text_columns and not any(WORD.search(cell) for name in text for cell in cells[name]):
        raise UserError(f"{source.path} has no column that looks like narratives. Name it with --text-column.")
    if len(text) > 1 and not source.text_columns:
        notes.append(f"The narrative is drafted as {', '.join(text)}, joined. Take out any that is no part of it.")
    others = [
        name
        for name in cells
        if name not in (*text, REASON, REVIEW_DRAW, REVIEW_ROW, REVIEW_WEIGHT) and not name.endswith(SUGGESTED)
    ]
    versions = [
        name for name in others if VERSION_NAME.search(name_key(name)) and _all_read(cells[name], parse_version)
    ]
    ids = [table.require(name, "Check --id-column.") for name in source.id_columns]
    ids = ids or _id_column(cells, [name for name in others if name not in versions], versions)
    # A version is a column that tells apart the rows of a repeated id.
    version = [name for name in versions if ids and _distinct(cells, [*ids, name]) > _distinct(cells, ids)]
    version = sorted(version, key=lambda name: -_distinct(cells, [*ids, name]))[:1]
    if version:
        notes.append(f"Ids repeat, so {version[0]!r} is drafted as the version: the highest counts.")
    others = [name for name in others if name not in (*ids, *version)]
    times = [name for name in others if _holds_times(name, cells[name], source.time_format)]
    time = sorted(times, key=lambda name: not TIME_NAME.search(name_key(name)))[:1]
    if not time and (named := [name for name in others if TIME_NAME.search(name_key(name)) and any(cells[name])]):
        notes.append(f"{named[0]!r} does not read as times. If it holds them, give their pattern as --time-format.")
    found = {"id": ids, "text": text, "time": time, "version": version}
    columns: dict[str, Any] = {key: names[0] if len(names) == 1 else names for key, names in found.items() if names}
    notation = {"time_format": source.time_format, "date_order": source.date_order}
    columns |= {key: value for key, value in notation.items() if value and time}
    return columns, [name for name in others if name not in times], notes


def _text_columns(cells: Cells) -> list[str]:
    """The column with the most text, and those of its numbered series that are text too."""
    longest = max(cells, key=lambda name: sum(map(len, cells[name])) * len(set(cells[name])))
    series = next((each for each in numbered_series(cells) if longest in each), [longest])
    at, width = series.index(longest), max(map(len, cells[longest]))
    before = takewhile(lambda name: 2 * max(map(len, cells[name])) >= width, reversed(series[:at]))
    after = takewhile(lambda name: _may_go_on(cells[name], cells[longest]), series[at + 1 :])
    return [*reversed(list(before)), longest, *after]


def _may_go_on(column: Sequence[str], narratives: Sequence[str]) -> bool:
    """Whether a column may hold the rest of the narratives. Labels repeat far more, and numbers have no words."""
    filled = list(filter(None, column))
    if len(filled) < FEW_CELLS:
        return not filled or any(label_key(cell) not in TRUTH and not cell.isdigit() for cell in filled)
    return any(" " in cell or not cell.isascii() for cell in filled) and (
        len(set(filled)) / len(filled) > len(set(narratives)) / len(narratives) / 4
    )


def _id_column(cells: Cells, names: Sequence[str], versions: Sequence[str]) -> list[str]:
    """A column named id; else one so named, or the first, whose values nearly all differ within a version."""

    def unique(*columns: str) -> bool:
        return _distinct(cells, columns) >= 0.95 * len(cells[columns[0]])

    filled = [name for name in names if all(cells[name])]
    named = [n for n in filled if ID_NAME.search(name_key(n)) and (unique(n) or any(unique(n, v) for v in versions))]
    first = [n for n in filled if n == next(iter(cells)) and unique(n) and not _holds_times(n, cells[n], None)]
    return [*(name for name in filled if name_key(name) == "id"), *named, *first][:1]


def _distinct(cells: Cells, names: Sequence[str]) -> int:
    return len(set(zip(*(cells[name] for name in names), strict=True)))


def _holds_times(name: str, column: Sequence[str], layout: str | None) -> bool:
    numbers = all(re.fullmatch(r"[\d.,]*", value) and value.count(".") < 2 for value in set(column))
    return (not numbers or bool(TIME_NAME.search(name_key(name)))) and _all_read(
        column, partial(parse_time, layout=layout)
    )


def _all_read(column: Sequence[str], parser: Callable[[Any, Any], object]) -> bool:
    values = set(filter(None, column))
    for order in ("dmy", "mdy"):
        try:
            return bool([parser(value, order) for value in values])
        except BadCell:
            continue
    return False
