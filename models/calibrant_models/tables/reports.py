"""Reports, read from a table under a schema."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from calibrant_models.errors import UserError
from calibrant_models.schema import Columns
from calibrant_models.tables.cells import parse_id, parse_integer, parse_text
from calibrant_models.tables.kept import ARROW_TYPES, PARSERS, TIMESTAMP, KeptType, infer_type
from calibrant_models.tables.reader import Chunk, Table
from calibrant_models.tables.source import TableSource
from calibrant_models.tables.times import parse_time

Kept = Mapping[str, KeptType]
REVIEW_ROW = "review_row"  # in a review sheet, the report's row number in a table that had no ids


@dataclass(frozen=True)
class Reports:
    texts: Sequence[str | None]
    fields: pa.Table  # id, time, then the kept columns and the weight

    @classmethod
    def of(cls, texts: Sequence[str | None], values: Mapping[str, Sequence[Any]], kept: Kept) -> "Reports":
        """Fields that `values` lacks are null."""
        schema = field_schema(kept)
        arrays = [
            pa.array(values[field.name], field.type) if field.name in values else pa.nulls(len(texts), field.type)
            for field in schema
        ]
        return cls(texts, pa.table(arrays, schema))

    @property
    def ids(self) -> list[str]:
        return list(self.fields["id"].to_numpy())


def field_schema(kept: Kept) -> pa.Schema:
    return pa.schema([("id", pa.string()), ("time", TIMESTAMP), *((n, ARROW_TYPES[t]) for n, t in kept.items())])


def join_id(parts: Sequence[str]) -> str:
    """Parts are joined with "|". Escaping keeps ("a|", "b") apart from ("a", "|b")."""
    if len(parts) == 1:
        return parts[0]
    return "|".join(part.replace("\\", "\\\\").replace("|", "\\|") for part in parts)


def join_text(parts: Sequence[str | None]) -> str:
    return " ".join(filter(None, parts))


class ReportTable:
    """`kept` gives the kept columns' types; without it they must be present, and their types are inferred."""

    def __init__(
        self, source: TableSource, columns: Columns, kept: Kept | None = None, *, need_text: bool = True
    ) -> None:
        id_names, text_names = source.id_columns or columns.id, source.text_columns or columns.text
        self.table = table = Table(source, [*id_names, *text_names])
        text_names = text_names if need_text else ()
        self.text_columns = [table.require(name, "Name the narrative with --text-column.") for name in text_names]
        self.notes, self._review_row = [], table.find(REVIEW_ROW)
        if source.id_columns or any(map(table.find, id_names)):
            self.id_columns = [table.require(name, "Name the id with --id-column.") for name in id_names]
        else:
            self.id_columns = []
            self.notes.append(f"There is no column {id_names[0]!r}, so ids are row numbers; --id-column names one.")
        carried = [*columns.keep, *filter(None, [columns.weight])]
        if kept is None:
            remedy = "Add it, or take it out of the schema's [columns]."
            found = {name: table.require(name, remedy) for name in carried}
            sample = table.whole(list(found.values())).cells if found else {}
            kept = {
                name: "weight" if name == columns.weight else infer_type(sample[own], untyped=table.untyped)
                for name, own in found.items()
            }
        self.kept = dict(kept)
        wanted = ({"time": columns.time} if columns.time else {}) | {name: name for name in kept}
        self._fields = {field: own for field, name in wanted.items() if (own := table.find(name))}
        if absent := [name for field, name in wanted.items() if field not in self._fields]:
            self.notes.append(f"These columns are absent, and taken as null: {', '.join(absent)}.")

    @property
    def columns(self) -> list[str]:
        return [*self.id_columns, *filter(None, [self._review_row]), *self.text_columns, *self._fields.values()]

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
        pieces = [table.parse(chunk, column, parse_text) for column in self.text_columns]
        return Reports.of([join_text([piece[row] for piece in pieces]) for row in rows], values, self.kept)
