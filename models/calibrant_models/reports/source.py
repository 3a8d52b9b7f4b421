"""Where a table comes from, and whatever the user has said about how to read it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from calibrant_models.errors import UserError

DateOrder = Literal["dmy", "mdy"]
DecimalMark = Literal["point", "comma"]
Row = tuple[int, Sequence[Any]]
COUNTED_TIMES = ("epoch_s", "epoch_ms", "excel", "sas")


class Rows(ABC):
    """What every kind of table offers: a header, and numbered rows of cells."""

    names: list[str]
    tiers: Mapping[str, tuple[str, str]] = {}  # under a header of two rows, each name's heading and its own part
    delimiter: str | None = None  # of a file that can hold only text

    @abstractmethod
    def rows(self, columns: Sequence[int]) -> Iterator[Row]:
        """Each row's number, as an editor would show it, and its cells in those columns."""


@dataclass(frozen=True)
class TableSource(ABC):
    path: Path  # of a table in memory, only its name in messages
    encoding: str = "utf-8"
    sheet: str | None = None
    id_columns: tuple[str, ...] = ()
    text_columns: tuple[str, ...] = ()
    date_order: DateOrder | None = None
    decimal: DecimalMark | None = None
    time_format: str | None = None

    @abstractmethod
    def open(self, expected: Sequence[str]) -> Rows:
        """`expected` are column names that help to tell the header from a title above it."""

    @abstractmethod
    def digest(self) -> str:
        """The SHA-256 of its content."""


def check_time_format(layout: str) -> str:
    """One that `strptime` can use and that has a year; or the name of a count, such as epoch_s."""
    sample = datetime(2021, 3, 25, 20, 30, tzinfo=UTC)
    try:
        if layout in COUNTED_TIMES or datetime.strptime(sample.strftime(layout), layout).year == sample.year:
            return layout
    except Exception:  # a directive that comes twice raises re.error
        pass
    raise UserError(f"a time format is a pattern with a year, such as %Y%m%d%H%M, or one of {', '.join(COUNTED_TIMES)}")
