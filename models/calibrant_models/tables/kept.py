"""The types of the columns that pass through to the output. They are fixed at training."""

import re
from collections.abc import Callable, Sequence
from datetime import date
from decimal import Decimal
from typing import Any, Literal

import pyarrow as pa

from calibrant_models.tables import cells
from calibrant_models.tables.source import DateOrder
from calibrant_models.tables.times import parse_time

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
NUMBERED_VERSION = re.compile(r"(?:v|ver|version|r|rev)?\.? ?(\d{1,15}(?:[.,]\d+)?)", re.IGNORECASE)


def parse_version(cell: Any, order: DateOrder | None = None) -> float | None:
    """A number that grows with each version: the version's own, or its time in seconds."""
    if cells.is_missing(cell):
        return None
    if match := NUMBERED_VERSION.fullmatch((cells.parse_text(cell) or "").strip()):
        return float(match[1].replace(",", "."))
    try:
        return None if (time := parse_time(cell, order)) is None else time.timestamp()
    except cells.Ambiguous:
        raise
    except cells.BadCell:
        raise cells.BadCell("is no version. Give a number, or the time of the amendment") from None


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
        return "number" if numeric else "text"
    kinds: dict[KeptType, Any] = {"boolean": bool, "integer": int, "number": int | float | Decimal, "time": date}
    return next((name for name, kind in kinds.items() if all(isinstance(c, kind) for c in present)), "text")
