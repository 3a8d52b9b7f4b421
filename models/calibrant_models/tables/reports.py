"""Reports, read from a table under a schema."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa

from calibrant_kernels.arrays import Floats
from calibrant_models.errors import UserError
from calibrant_models.schema import Columns
from calibrant_models.tables.cells import parse_id, parse_integer, parse_text
from calibrant_models.tables.kept import ARROW_TYPES, PARSERS, TIMESTAMP, KeptType, infer_type
from calibrant_models.tables.narrative import fixed_width, join_text, numbered_series
from calibrant_models.tables.reader import Chunk, Table
from calibrant_models.tables.source import TableSource
from calibrant_models.tables.times import parse_time

Kept = Mapping[str, KeptType]
REVIEW_ROW = "review_row"  # in a review sheet, the report's row number in a table that had no ids
VERSION = "report_version"  # the output's name for the schema's version column
ROWS_TO_MEASURE = 50_000  # for the width of a narrative's cells


@dataclass(frozen=True)
class Reports:
    texts: Sequence[str | None]
    fields: pa.Table  # id, time, then the kept columns, the weight and the version
    numbered: bool = False  # the ids are only row numbers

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


def weight_and_version(kept: Kept) -> Kept:
    """Those of the kept columns that bear on which rows count, and for how much."""
    return {name: kind for name, kind in kept.items() if kind in ("weight", "version")}


def join_id(parts: Sequence[str]) -> str:
    """Parts are joined with "|". Escaping keeps ("a|", "b") apart from ("a", "|b")."""
    if len(parts) == 1:
        return parts[0]
    return "|".join(part.replace("\\", "\\\\").replace("|", "\\|") for part in parts)


class ReportTable:
    """`kept` gives the kept columns' types; without it they must be present, and their types are inferred.

    Only what is asked for is read, so that a bad cell in another column stops nothing.
    """

    def __init__(
        self,
        source: TableSource,
        columns: Columns,
        kept: Kept | None = None,
        *,
        need_text: bool = True,
        need_time: bool = True,
    ) -> None:
        id_names, text_names = source.id_columns or columns.id, source.text_columns or columns.text
        source = replace(source, time_format=source.time_format or columns.time_format)
        self.table = table = Table(source, [*id_names, *text_names], columns.date_order)
        self._columns, text_names = columns, text_names if need_text else ()
        self.text_columns = [table.require(name, "Name the narrative with --text-column.") for name in text_names]
        self.notes, self._review_row = [], table.find(REVIEW_ROW)
        if source.id_columns or any(map(table.find, id_names)):
            self.id_columns = [table.require(name, "Name the id with --id-column.") for name in id_names]
        else:
            self.id_columns = []
            self.notes.append(f"There is no column {id_names[0]!r}, so ids are row numbers; --id-column names one.")
        self.kept = self._infer_kept() if kept is None else dict(kept)
        wanted = input_names(columns if need_time else columns.model_copy(update={"time": None}), self.kept)
        self._fields = {field: own for field, name in wanted.items() if (own := table.find(name))}
        if absent := [name for field, name in wanted.items() if field not in self._fields]:
            self.notes.append(f"These columns are absent, and taken as null: {', '.join(absent)}.")

    def _infer_kept(self) -> dict[str, KeptType]:
        table, columns = self.table, self._columns
        remedy = "Add it, or take it out of the schema's [columns]."
        found = {name: table.require(name, remedy) for name in [*columns.keep, *filter(None, [columns.weight])]}
        sample = table.whole(list(found.values())).cells if found else {}
        kept: dict[str, KeptType] = {
            name: "weight" if name == columns.weight else infer_type(sample[own], untyped=table.untyped)
            for name, own in found.items()
        }
        return kept | ({VERSION: "version"} if columns.version and table.require(columns.version, remedy) else {})

    @property
    def columns(self) -> list[str]:
        return [*self.id_columns, *filter(None, [self._review_row]), *self.text_columns, *self._fields.values()]

    @cached_property
    def text_width(self) -> int | None:
        """The schema's, for its own columns; failing that, what a numbered series of columns shows."""
        if self._columns.text_width and not self.table.source.text_columns:
            return self._columns.text_width
        if list(map(len, numbered_series(self.text_columns))) != [len(self.text_columns)]:
            return self._columns.text_width
        chunks = self.table.chunks(self.text_columns)
        rows = chain.from_iterable(zip(*self._text_parts(chunk), strict=True) for chunk in chunks)
        return fixed_width(islice(rows, ROWS_TO_MEASURE)) or self._columns.text_width

    def learned_columns(self) -> Columns:
        """The schema's columns, with what this table shows of how to read them. A lone record cannot show it."""
        dated = [self._fields[field] for field in ("time", VERSION) if field in self._fields]
        shown = (self.table.notation(column, timed=True) for column in dated)
        order = self.table.source.date_order or next(filter(None, shown), self._columns.date_order)
        found = {"text_width": self.text_width, "date_order": order, "time_format": self.table.source.time_format}
        return self._columns.model_copy(update=found)

    def require_ids(self) -> None:
        if not self.id_columns and not self._review_row:
            raise UserError(f"{self.table.source.path} has no ids to join on. Name their column with --id-column.")

    def __iter__(self) -> Iterator[Reports]:
        return map(self.reports, self.table.chunks(self.columns))

    def reports(self, chunk: Chunk) -> Reports:
        table, rows = self.table, range(len(chunk.numbers))
        if self.id_columns:
            parts = [table.parse(chunk, column, parse_id) for column in self.id_columns]
            values: dict[str, Sequence[Any]] = {"id": list(map(join_id, zip(*parts, strict=True)))}
        else:
            given = table.parse(chunk, self._review_row, parse_integer) if self._review_row else [None] * len(rows)
            values = {"id": [str(given[row] or chunk.before + row + 1) for row in rows]}
        for field, column in self._fields.items():
            parser = parse_time if field == "time" else PARSERS[self.kept[field]]
            values[field] = table.parse_written(chunk, column, parser)
        return Reports.of(self.texts(chunk), values, self.kept, numbered=not self.id_columns)

    def texts(self, chunk: Chunk) -> list[str]:
        pieces, width = self._text_parts(chunk), self.text_width
        return [join_text([piece[row] for piece in pieces], width) for row in range(len(chunk.numbers))]

    def _text_parts(self, chunk: Chunk) -> list[list[str | None]]:
        return [self.table.parse(chunk, column, parse_text) for column in self.text_columns]
