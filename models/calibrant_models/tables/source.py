"""A table's file, and whatever the user has said about how to read it."""

from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from calibrant_models.errors import UserError

if TYPE_CHECKING:
    import pyarrow as pa

DateOrder = Literal["dmy", "mdy"]
DecimalMark = Literal["point", "comma"]
COUNTED_TIMES = ("epoch_s", "epoch_ms", "excel", "sas")


@dataclass(frozen=True)
class TableSource:
    path: Path
    encoding: str = "utf-8"
    sheet: str | None = None
    id_columns: tuple[str, ...] = ()
    text_columns: tuple[str, ...] = ()
    date_order: DateOrder | None = None
    decimal: DecimalMark | None = None
    time_format: str | None = None
    frame: "pa.Table | None" = None  # a table in memory, which `path` then only names in messages


def check_time_format(layout: str) -> str:
    """One that `strptime` can use and that has a year; or the name of a count, such as epoch_s."""
    sample = datetime(2021, 3, 25, 20, 30, tzinfo=UTC)
    try:
        if layout in COUNTED_TIMES or datetime.strptime(sample.strftime(layout), layout).year == sample.year:
            return layout
    except Exception:  # a directive that comes twice raises re.error
        pass
    raise UserError(f"a time format is a pattern with a year, such as %Y%m%d%H%M, or one of {', '.join(COUNTED_TIMES)}")
