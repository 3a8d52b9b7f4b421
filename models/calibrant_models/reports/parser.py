"""The one parser that turns fields into reports, whether they come from a file, from Kafka or from Python."""

import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from calibrant_kernels.arrays import Floats
from calibrant_models.reports.cells import parse_id, parse_text
from calibrant_models.reports.kept import ARROW_TYPES, PARSERS, TIMESTAMP, KeptType, parse_version
from calibrant_models.reports.narrative import join_text
from calibrant_models.reports.source import DateOrder, DecimalMark
from calibrant_models.reports.times import parse_time
from calibrant_models.schema import Columns

Kept = Mapping[str, KeptType]
VERSION = "report_version"  # the output's name for the schema's version column


@dataclass(frozen=True)
class Notation:
    """How a source writes its times and numbers, as far as that is known."""

    date_order: DateOrder | None = None
    time_format: str | None = None
    decimal: DecimalMark | None = None

    def applied_to(self, parser: Callable[..., Any]) -> Callable[[Any], Any]:
        if reads_times(parser):
            return partial(parser, order=self.date_order, layout=self.time_format)
        return lambda cell: parser(cell, self.decimal)


class Cells(Protocol):
    """Some rows of a source. What becomes of a cell that does not parse is the source's affair."""

    def parse(self, column: str, parser: Callable[[Any], Any]) -> list[Any]: ...

    def parse_written(self, column: str, parser: Callable[[Any, Any], Any]) -> list[Any]:
        """Under the source's notation."""


@dataclass(frozen=True)
class Reports:
    texts: Sequence[str | None]
    fields: pa.Table  # id, time, then the kept columns, the weight and the version
    numbered: bool = False  # the ids are only row numbers
    deleted: frozenset[int] = frozenset()  # the rows that withdraw their report, and have only its id

    @classmethod
    def of(
        cls, texts: Sequence[str | None], values: Mapping[str, Sequence[Any]], kept: Kept, *, numbered: bool = False
    ) -> "Reports":
        """Fields that `values` lacks are null."""
        schema = field_schema(kept)
        arrays = [
            pa.array(values[field.name], field.type) if field.name in values else pa.nulls(len(texts), field.type)
            for field in schema
        ]
        return cls(texts, pa.table(arrays, schema), numbered)

    def take(self, rows: Sequence[int]) -> "Reports":
        texts, fields = [self.texts[row] for row in rows], self.fields.take(np.array(rows, np.int64))
        return Reports(
            texts, fields, self.numbered, frozenset(at for at, row in enumerate(rows) if row in self.deleted)
        )

    @property
    def ids(self) -> list[str]:
        return list(self.fields["id"].to_numpy())

    @property
    def unique_ids(self) -> list[str]:
        """Row numbers get a digest of the narrative, or every table's first report would be the same one."""
        return list(map(numbered_id, self.ids, self.texts)) if self.numbered else self.ids

    @property
    def versions(self) -> Floats:
        """NaN where there is none."""
        if VERSION not in self.fields.column_names or not pa.types.is_floating(self.fields[VERSION].type):
            return np.full(len(self.texts), np.nan)
        return np.asarray(self.fields[VERSION].to_numpy())


def numbered_id(row: object, text: str | None) -> str:
    words = "".join((text or "").split()).encode(errors="replace")
    return f"{row}-{hashlib.sha256(words).hexdigest()[:12]}"


def field_schema(kept: Kept) -> pa.Schema:
    return pa.schema([("id", pa.string()), ("time", TIMESTAMP), *((n, ARROW_TYPES[t]) for n, t in kept.items())])


def input_names(columns: Columns, kept: Kept) -> dict[str, str]:
    """For each field but the id, the schema's name of the column that it comes from."""
    names = {name: columns.version or name if kind == "version" else name for name, kind in kept.items()}
    return ({"time": columns.time} if columns.time else {}) | names


def version_of(columns: Columns) -> Kept:
    return {VERSION: "version"} if columns.version else {}


def weight_and_version(kept: Kept) -> Kept:
    """Those of the kept columns that bear on which rows count, and for how much."""
    return {name: kind for name, kind in kept.items() if kind in ("weight", "version")}


def join_id(parts: Sequence[str | None]) -> str:
    """Parts are joined with "|". Escaping keeps ("a|", "b") apart from ("a", "|b")."""
    return "|".join((part or "").replace("\\", "\\\\").replace("|", "\\|") for part in parts)


def split_id(id_: str) -> list[str]:
    """The parts that `join_id` joined."""
    return [re.sub(r"\\(.)", r"\1", part) for part in re.findall(r"(?:\\.|[^|\\])+", id_, re.DOTALL)]


@dataclass(frozen=True)
class ReportParser:
    """Columns go by the source's own names for them."""

    id_columns: Sequence[str]
    text_columns: Sequence[str]
    text_width: int | None
    fields: Mapping[str, str]  # the column of each other field that the source has
    kept: Kept

    def parse(self, cells: Cells, row_numbers: Sequence[int] = ()) -> Reports:
        """Without id columns, the row numbers are the ids."""
        parts = [cells.parse(column, parse_id) for column in self.id_columns] or [list(map(str, row_numbers))]
        values = {"id": parts[0] if len(parts) == 1 else list(map(join_id, zip(*parts, strict=True)))}
        texts = self.texts(cells) or [""] * len(parts[0])
        for field, column in self.fields.items():
            values[field] = cells.parse_written(column, parse_time if field == "time" else PARSERS[self.kept[field]])
        return Reports.of(texts, values, self.kept, numbered=not self.id_columns)

    def texts(self, cells: Cells) -> list[str]:
        pieces = [cells.parse(column, parse_text) for column in self.text_columns]
        return [join_text(row, self.text_width) for row in zip(*pieces, strict=True)]


def reads_times(parser: Callable[..., Any]) -> bool:
    return parser in (parse_time, parse_version)
