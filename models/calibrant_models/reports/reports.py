"""Reports, read from a table under a schema."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, islice

from calibrant_models.errors import UserError
from calibrant_models.reports.cells import parse_integer, parse_text
from calibrant_models.reports.kept import KeptType, infer_type, zeros_matter
from calibrant_models.reports.narrative import fixed_width, numbered_series
from calibrant_models.reports.parser import VERSION, Kept, ReportParser, Reports, input_names
from calibrant_models.reports.source import TableSource
from calibrant_models.reports.table import Chunk, Table
from calibrant_models.schema import Columns

REVIEW_ROW = "review_row"  # in a review sheet, the report's row number in a table that had no ids
ROWS_TO_MEASURE = 50_000  # for the width of a narrative's cells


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
            name: columns.keep_types.get(name) or infer_type(sample[own], untyped=table.untyped)
            for name, own in found.items()
        }
        kept |= {columns.weight: "weight"} if columns.weight else {}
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
        rows = chain.from_iterable(
            zip(*(chunk.parse(each, parse_text) for each in self.text_columns), strict=True) for chunk in chunks
        )
        return fixed_width(islice(rows, ROWS_TO_MEASURE)) or self._columns.text_width

    def learned_columns(self) -> Columns:
        """The schema's columns, with what this table shows of how to read them. A lone record cannot show it."""
        dated = [self._fields[field] for field in ("time", VERSION) if field in self._fields]
        shown = (self.table.notation(column, timed=True) for column in dated)
        order = self.table.source.date_order or next(filter(None, shown), self._columns.date_order)
        found = {"text_width": self.text_width, "date_order": order, "time_format": self.table.source.time_format}
        return self._columns.model_copy(update=found)

    def merged_codes(self, chunk: Chunk) -> list[str]:
        """The kept columns that held numbers in training, and here seem to hold codes that differ in a last 0."""
        numbers = {field: own for field, own in self._fields.items() if self.kept.get(field) == "number"}
        return [field for field, own in numbers.items() if zeros_matter(chunk.cells[own])]

    def require_ids(self) -> None:
        if not self.id_columns and not self._review_row:
            raise UserError(f"{self.table.source.path} has no ids to join on. Name their column with --id-column.")

    def __iter__(self) -> Iterator[Reports]:
        return map(self.reports, self.table.chunks(self.columns))

    @cached_property
    def parser(self) -> ReportParser:
        return ReportParser(self.id_columns, self.text_columns, self.text_width, self._fields, self.kept)

    def reports(self, chunk: Chunk) -> Reports:
        numbers: Sequence[int] = range(chunk.before + 1, chunk.before + len(chunk.numbers) + 1)
        if self._review_row and not self.id_columns:
            numbers = [
                given or own for given, own in zip(chunk.parse(self._review_row, parse_integer), numbers, strict=True)
            ]
        return self.parser.parse(chunk, numbers)
