"""The types of the columns that pass through to the output. They are fixed at training."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from typing import Any, Literal

import pyarrow as pa

from calibrant_models.reports import cells
from calibrant_models.reports.source import DateOrder
from calibrant_models.reports.times import parse_time

KeptType = Literal["text", "integer", "number", "weight", "boolean", "time", "version"]
TIMESTAMP = pa.timestamp("us", "UTC")
ARROW_TYPES: dict[KeptType, pa.DataType] = {
    "text": pa.string(),
    "integer": pa.int64(),
    "number": pa.float64(),
    "weight": pa.float64(),
    "boolean": pa.bool_(),
    "time": TIMESTAMP,
    "version": pa.float64(),
}
NUMBERED_VERSION = re.compile(r"(?:v|ver|version|r|rev)?\.? ?(\d{1,15}(?=[.,]0{1,2}$|$)|\d{5,15}\.\d+)[.,0]*", re.I)
DOTTED_VERSION = re.compile(r"\D*\d{1,3}([.,]\d{1,3})+")


def parse_version(cell: Any, order: DateOrder | None = None, layout: str | None = None) -> float | None:
    """A number that grows with each version: the version's own, or its time in seconds."""
    if cells.is_missing(cell):
        return None
    text = (cells.parse_text(cell) or "").strip()
    if layout and "%" in layout and not isinstance(cell, float):
        with suppress(cells.BadCell):
            return _seconds(parse_time(cell, layout=layout))
    if match := NUMBERED_VERSION.fullmatch(text):
        return float(match[1])
    try:
        if not DOTTED_VERSION.fullmatch(text):  # 1.10 may come before 1.9, or after it
            return _seconds(parse_time(cell, order))
    except cells.Ambiguous:
        raise
    except cells.BadCell:
        pass
    raise cells.BadCell("is no version that can be put in order. Give a whole number, or the time of the amendment")


def _seconds(time: datetime | None) -> float | None:
    return None if time is None else time.timestamp()


PARSERS: dict[KeptType, Callable[[Any, Any], Any]] = {
    "text": lambda cell, _: (cells.parse_text(cell) or "").strip() or None,
    "integer": cells.parse_integer,
    "number": cells.parse_number,
    "weight": cells.parse_weight,
    "boolean": lambda cell, _: cells.parse_truth(cell),
    "time": parse_time,
    "version": parse_version,
}
"""Each takes a cell and its notation, if that is known."""

INTEGER = re.compile(r"-?(0|[1-9]\d{0,17})")
CODE = re.compile(r"[-+]?0\d.*|\+.*|\d{16,}|.*[eE].*")  # 007 and 12E3 are not quantities
FRACTION = re.compile(r"(\d+)(?:\.|,(?!\d{3}$))(\d{1,3})")  # as a code may be, unlike 1,200 or a latitude


def zeros_matter(column: Iterable[Any]) -> bool:
    """Whether it holds codes such as 1.1 and 1.10. A program that pads numbers with zeros pads them all alike."""
    written = {cell.strip() for cell in column if isinstance(cell, str)}
    fractions = [found for cell in written if (found := FRACTION.fullmatch(cell))]
    padded = [found for found in fractions if len(found[2]) > 1 and found[2].endswith("0")]
    return bool(padded) and (
        len({len(found[2]) for found in fractions}) > 1
        or any(found[1] in written and not found[2].strip("0") for found in padded)
    )


def infer_type(column: Sequence[Any], *, untyped: bool) -> KeptType:
    """`untyped` says that the file can hold only text, so that text may stand for numbers."""
    present = [cell for cell in column if not cells.is_missing(cell)]
    if not present:
        return "text"
    if untyped:
        written = {cell.strip() for cell in present}
        if all(map(INTEGER.fullmatch, written)):
            return "integer"
        numeric = all(cells.decimal_marks(t) and any(map(str.isdigit, t)) and not CODE.fullmatch(t) for t in written)
        return "number" if numeric and not zeros_matter(written) else "text"
    kinds: dict[KeptType, Any] = {"boolean": bool, "integer": int, "number": int | float | Decimal, "time": date}
    return next((name for name, kind in kinds.items() if all(isinstance(c, kind) for c in present)), "text")
