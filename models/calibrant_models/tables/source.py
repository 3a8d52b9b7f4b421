"""A table's file, and whatever the user has said about how to read it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

DateOrder = Literal["dmy", "mdy"]
DecimalMark = Literal["point", "comma"]


@dataclass(frozen=True)
class TableSource:
    path: Path
    encoding: str = "utf-8"
    sheet: str | None = None
    id_columns: tuple[str, ...] = ()
    text_columns: tuple[str, ...] = ()
    date_order: DateOrder | None = None
    decimal: DecimalMark | None = None
