"""Guessing which columns hold the narrative, the id, the version, the time and the split."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile
from typing import Any

from calibrant.analysis.review.sheet import SUGGESTED
from calibrant_models.errors import UserError
from calibrant_models.identity import name_key
from calibrant_models.reports.audits import SHEET_COLUMNS
from calibrant_models.reports.cells import BadCell, truth_of
from calibrant_models.reports.kept import parse_version
from calibrant_models.reports.narrative import numbered_series
from calibrant_models.reports.reports import REVIEW_ROW
from calibrant_models.reports.table import Table
from calibrant_models.reports.times import parse_time
from calibrant_models.training.parts import SPELLINGS, Part

Cells = dict[str, list[str]]
ID_NAME = re.compile(r"id$|^id|number$|no\.?$|key$|ref|编号|番号")
TIME_NAME = re.compile(r"time|date|日期|时间|日時|日付")
VERSION_NAME = re.compile(
    r"version|revision|amendment|版本|版数|^(rev|ver)$|^(last|date)?(updated|modified|amended)(at|on|date|time)?$"
)
INCIDENT_NAME = re.compile(r"incident|event|crash|accident|collision|loss|occur|injur|发生|発生|事故")
PAPERWORK_NAME = re.compile(
    r"receiv|report|submi|enter|entry|creat|updat|modif|filed|filing|notif|clos|load|export|birth|hire|"
    r"policy|effective|expir|受理|报告|報告|受付"
)
COUNTER_NAME = re.compile(r"unnamed:?\d*|index(level\d)?|row(number|no\.?)?|#")
SPLIT_NAME = re.compile(r"(data(set)?)?split|fold")
WORD = re.compile(r"[^\W\d]{2}")
FEW_CELLS = 10


def guess_columns(table: Table, cells: Cells) -> tuple[dict[str, Any], list[str], list[str]]:
    """The schema's [columns]; the columns that are left; and notes, which belong in the draft too."""
    source, notes = table.source, list[str]()
    text = [table.require(name, "Check --text-column.") for name in source.text_columns] or _text_columns(table, cells)
    if not source.text_columns and not any(WORD.search(cell) for name in text for cell in cells[name]):
        raise UserError(f"{source.path} has no column that looks like narratives. Name it with --text-column.")
    if len(text) > 1 and not source.text_columns:
        notes.append(f"The narrative is drafted as {', '.join(text)}, joined. Take out any that is no part of it.")
    others = [
        name for name in cells if name not in (*text, *SHEET_COLUMNS, REVIEW_ROW) and not name.endswith(SUGGESTED)
    ]
    versions = [
        name for name in others if VERSION_NAME.search(name_key(name)) and _all_read(cells[name], parse_version)
    ]
    ids = [table.require(name, "Check --id-column.") for name in source.id_columns]
    ids = ids or _id_column(cells, [name for name in others if name not in versions], versions, text, notes)
    # A version is a column that tells apart the rows of a repeated id.
    version = [name for name in versions if ids and _distinct(cells, [*ids, name]) > _distinct(cells, ids)]
    version = sorted(version, key=lambda name: -_distinct(cells, [*ids, name]))[:1]
    if version:
        notes.append(f"Ids repeat, so {version[0]!r} is drafted as the version: the highest counts.")
    others = [name for name in others if name not in (*ids, *version)]
    times = [name for name in others if _holds_times(name, cells[name], source.time_format)]
    time = _time_column(cells, others, times, notes)
    splits = [name for name in others if SPLIT_NAME.fullmatch(name_key(name)) or _holds_parts(cells[name])]
    if split := [name for name in splits if all(cells[name]) and _holds_parts(cells[name])][:1]:
        notes.append(f"{split[0]!r} is drafted as the split, which says what each row is for. Remove it to split anew.")
    found = {"id": ids, "text": text, "time": time, "version": version, "split": split}
    columns: dict[str, Any] = {key: names[0] if len(names) == 1 else names for key, names in found.items() if names}
    notation = {"time_format": source.time_format, "date_order": source.date_order}
    columns |= {key: value for key, value in notation.items() if value and time}
    return columns, [name for name in others if name not in (*times, *splits)], notes


def _text_columns(table: Table, cells: Cells) -> list[str]:
    """The column with the most text, and those of its numbered series, or of its name under other headings."""
    longest = max(cells, key=lambda name: sum(map(len, cells[name])) * len(set(cells[name])))
    if longest in table.tiers:
        alike = [name for name in cells if name_key(table.tiers[name][1]) == name_key(table.tiers[longest][1])]
        if len(alike) > 1:
            return alike
    series = next((each for each in numbered_series(cells) if longest in each), [longest])
    at, width = series.index(longest), max(map(len, cells[longest]))
    before = takewhile(lambda name: 2 * max(map(len, cells[name])) >= width, reversed(series[:at]))
    after = takewhile(lambda name: _may_go_on(cells[name], cells[longest]), series[at + 1 :])
    return [*reversed(list(before)), longest, *after]


def _may_go_on(column: Sequence[str], narratives: Sequence[str]) -> bool:
    """Whether a column may hold the rest of the narratives. Labels repeat far more, and numbers have no words."""
    filled = list(filter(None, column))
    if len(filled) < FEW_CELLS:
        return not filled or any(truth_of(cell) is None and not cell.isdigit() for cell in filled)
    return any(" " in cell or not cell.isascii() for cell in filled) and (
        len(set(filled)) / len(filled) > len(set(narratives)) / len(narratives) / 4
    )


def _id_column(
    cells: Cells, names: Sequence[str], versions: Sequence[str], text: Sequence[str], notes: list[str]
) -> list[str]:
    """A column named id; else one so named, or the first, whose values nearly all differ within a version.

    If it gives different narratives one id, and no version explains that, a key that is unique takes its place.
    """
    rows = len(cells[text[0]])

    def unique(*columns: str, share: float = 0.95) -> bool:
        return _distinct(cells, columns) >= share * rows

    filled = [name for name in names if all(cells[name])]
    named = [n for n in filled if ID_NAME.search(name_key(n)) and (unique(n) or any(unique(n, v) for v in versions))]
    first = [n for n in filled if n == next(iter(cells)) and unique(n) and not _holds_times(n, cells[n], None)]
    if not (found := [*(name for name in filled if name_key(name) == "id"), *named, *first][:1]):
        return []
    [id_], repeats = found, rows - _distinct(cells, found)
    if not repeats or any(
        _distinct(cells, [id_, v]) == _distinct(cells, [id_, v, *text]) > rows - repeats for v in versions
    ):
        return found
    keys = [name for name in filled if unique(name, share=1) and _may_be_key(name, cells[name])]
    if keys and _distinct(cells, [id_, *text]) > rows - repeats:
        key = min(keys, key=lambda name: name not in named)
        notes.append(f"{id_!r} repeats in {repeats:,} rows and {key!r} in none, so {key!r} is drafted as the id.")
        return [key]
    notes.append(f"{id_!r} repeats in {repeats:,} rows. The last row of each id counts, as its amended report.")
    return found


def _may_be_key(name: str, column: Sequence[str]) -> bool:
    """A row number is none, as the next export starts it again. Amounts and times may differ by chance."""
    if COUNTER_NAME.fullmatch(name_key(name)) or _holds_times(name, column, None):
        return False
    digits, lengths = all(map(str.isdecimal, column)), set(map(len, column))
    rising = digits and sorted(column, key=int) == list(column)
    same_length = len(lengths) == 1 or (digits and max(lengths) - min(lengths) == 1)  # a count may gain a digit
    alike = same_length and not any(re.search(r"\s|^\d+[.,]\d+$", cell) for cell in column)
    coded = all(re.fullmatch(r"[A-Za-z]+[-_/]?\d+", cell) for cell in column)
    return bool(ID_NAME.search(name_key(name))) or rising or alike or coded


def _time_column(cells: Cells, names: Sequence[str], times: Sequence[str], notes: list[str]) -> list[str]:
    """Rates go by when the incident happened, and not by when its paperwork did."""

    def rank(name: str) -> tuple[bool, ...]:
        key = name_key(name)
        return bool(PAPERWORK_NAME.search(key)), not INCIDENT_NAME.search(key), not TIME_NAME.search(key)

    time = sorted(times, key=rank)[:1]
    if passed := [name for name in times if name not in time]:
        listed = ", ".join(map(repr, passed))
        notes.append(f"{time[0]!r} is drafted as the time, which should be the incident's. Passed over: {listed}.")
    unread = [name for name in names if name not in times and TIME_NAME.search(name_key(name)) and any(cells[name])]
    if unread := [name for name in sorted(unread, key=rank) if not time or rank(name) < rank(time[0])]:
        notes.append(f"{unread[0]!r} does not read as times. If it holds them, give their pattern as --time-format.")
    return time


def _holds_parts(column: Sequence[str]) -> bool:
    parts = {SPELLINGS.get(name_key(cell)) for cell in set(column) if cell}
    return None not in parts and Part.TRAIN in parts and len(parts) > 1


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
