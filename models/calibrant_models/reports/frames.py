"""Tables in memory: Arrow's own, any frame that can become one, plain columns or records, or just a list of texts."""

import hashlib
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from calibrant_models.errors import UserError
from calibrant_models.reports.cells import BadCell, is_missing, parse_id, parse_text
from calibrant_models.reports.parser import Kept, Reports
from calibrant_models.reports.reports import ReportTable
from calibrant_models.reports.source import Row, Rows, TableSource
from calibrant_models.schema import Columns

BATCH_ROWS = 4096
BINARY = (pa.binary(), pa.large_binary(), pa.binary_view())


@dataclass(frozen=True)
class FrameSource(TableSource):
    path: Path = Path("the table")
    frame: Any = None

    def open(self, expected: Sequence[str]) -> Rows:
        # pandas converts all of its columns or none, and may hold anything in one that is not needed.
        if hasattr(self.frame, "iloc") or isinstance(self.frame, Mapping | list):
            return _PythonColumns(self.path, self.frame)
        if not hasattr(self.frame, "__arrow_c_stream__"):
            raise UserError(f"A {type(self.frame).__name__} is not a table. Give a data frame or an Arrow table.")
        return _InMemory(self.path, pa.table(self.frame))

    def digest(self) -> str:
        """Of its cells, but for columns that cannot be read."""
        table, digest = self.open(()), hashlib.sha256()
        for at, name in enumerate(table.names):
            with suppress(UserError):
                digest.update(repr((name, list(table.rows([at])))).encode())
        return digest.hexdigest()


class ArrowRows(Rows):
    """With a column for each field of a struct, and one for a named index that pandas stored as a range."""

    def __init__(self, path: Path, schema: pa.Schema) -> None:
        flat = [(field.name, part.name) for field in schema for part in field.flatten()]
        flat += [(name, name) for name in range_indexes(schema)]
        self._path, self._owners, self.names = path, [owner for owner, _ in flat], [name for _, name in flat]

    def rows(self, columns: Sequence[int]) -> Iterator[Row]:
        first = 1
        for batch in self._batches(sorted({self._owners[at] for at in columns})):
            table = pa.table(batch).flatten()
            cells = [_cells(self._plain(table, self.names[at])) for at in columns]
            yield from enumerate(zip(*cells, strict=True), first)
            first += batch.num_rows

    @abstractmethod
    def _batches(self, columns: list[str]) -> Iterable[pa.RecordBatch]: ...

    def _plain(self, table: pa.Table, name: str) -> pa.ChunkedArray:
        if name not in table.column_names:  # a field that only other files' structs have
            return pa.chunked_array([pa.nulls(len(table))])
        column = table[name]
        if pa.types.is_timestamp(column.type):
            return column.cast(pa.timestamp("us", column.type.tz), safe=False)
        if getattr(column.type, "value_type", column.type) not in BINARY or pa.types.is_nested(column.type):
            return column
        try:
            return column.cast(pa.large_string())  # as Impala, Hive and older Spark store text
        except pa.ArrowInvalid:
            raise UserError(f"{self._path}, column {name!r}: its bytes are not UTF-8 text. Save them so.") from None


class _InMemory(ArrowRows):
    def __init__(self, path: Path, table: pa.Table) -> None:
        super().__init__(path, table.schema)
        self._table = table

    def _batches(self, columns: list[str]) -> Iterable[pa.RecordBatch]:
        table = self._table
        batches = table.select([name for name in columns if name in table.column_names]).to_batches(BATCH_ROWS)
        return with_range_index(batches, table.schema, len(table), columns, self._path)


class _PythonColumns(Rows):
    """A column is converted only when it is read."""

    def __init__(self, path: Path, given: Any) -> None:
        if isinstance(given, list):
            given = {
                name: [row.get(name) for row in given] for name in dict.fromkeys(key for row in given for key in row)
            }
        levels = [name for name in getattr(getattr(given, "index", None), "names", ()) if name and name not in given]
        columns = [*((name, given.index.get_level_values(name)) for name in levels), *given.items()]
        self._path, self.names, self._values = path, [str(name) for name, _ in columns], [each for _, each in columns]

    def rows(self, columns: Sequence[int]) -> Iterator[Row]:
        lists = {at: _as_list(self._values[at]) for at in columns if _is_column(self._values[at])}
        if len(lengths := set(map(len, lists.values())) or {1}) > 1:
            raise UserError(
                f"The table's columns differ in length: {sorted(lengths)}. Give one value a report in each."
            )
        count = lengths.pop()  # a single value stands for every row, of which one record has one
        table = pa.table(
            {self.names[at]: _column(self.names[at], lists.get(at, [self._values[at]] * count)) for at in columns}
        )
        return _InMemory(self._path, table).rows(range(len(columns)))


def range_indexes(schema: pa.Schema) -> dict[str, range]:
    """pandas stores an index such as 0, 1, 2, … in no column, but only describes it."""
    described = (schema.pandas_metadata or {}).get("index_columns", ())
    return {
        str(each["name"]): range(each["start"], each["stop"], each["step"])
        for each in described
        if isinstance(each, dict) and each.get("name") is not None and str(each["name"]) not in schema.names
    }


def with_range_index(
    batches: Iterable[pa.RecordBatch], schema: pa.Schema, rows: int, columns: Sequence[str], path: Path
) -> Iterator[pa.RecordBatch]:
    """All the batches of a table, with any of those columns that is its index."""
    indexes, done = {name: index for name, index in range_indexes(schema).items() if name in columns}, 0
    for name, index in indexes.items():
        if len(index) != rows:
            raise UserError(
                f"{path}: pandas stored the index {name!r} only as a range of {len(index):,}, which does not fit these "
                f"{rows:,} rows. Save the table again after reset_index()."
            )
    for batch in batches:
        for name, index in indexes.items():
            batch = batch.append_column(name, pa.array(index[done : done + len(batch)], pa.int64()))
        done += len(batch)
        yield batch


def loaded(given: Any) -> Any:
    """A dataset of Arrow's or Hugging Face's as an Arrow table, and anything else as it is."""
    if hasattr(type(given), "count_rows"):
        return given.to_table()
    if not (hasattr(type(given), "with_format") and hasattr(given, "features")):
        return given
    if not hasattr(given, "__len__"):
        raise UserError(f"A streamed {type(given).__name__} is not a table. Load the dataset without streaming.")
    table = given.with_format("arrow")[:]  # its own table would ignore a shuffle or a selection
    for name, feature in given.features.items():
        if hasattr(feature, "int2str"):  # a ClassLabel, whose 0 may well mean yes
            names = [None if code is None or code < 0 else feature.names[code] for code in table[name].to_pylist()]
            table = table.set_column(table.column_names.index(name), name, pa.array(names, pa.string()))
    return table


def read_in_memory(given: Any, ids: Iterable[object] | None, columns: Columns, kept: Kept) -> Iterator[Reports]:
    """In pieces, of which there is at least one."""
    if isinstance(given, str | bytes):
        raise UserError(f"score takes a list of texts, not the single text {given[:40]!r}. Put it in a list.")
    given = loaded(given)
    if _is_column(given) and not isinstance(given, Mapping | pa.RecordBatchReader) and not hasattr(given, "columns"):
        given = _as_list(given)
    if isinstance(given, list) and not (given and all(isinstance(row, Mapping) for row in given)):
        reports = Reports.of(_texts(given), {"id": list(map(str, range(1, len(given) + 1)))}, kept, numbered=True)
    else:
        table = ReportTable(given if isinstance(given, TableSource) else FrameSource(frame=given), columns, kept)
        pieces = list(table) or [Reports.of([], {}, kept)]
        texts, fields = [text for each in pieces for text in each.texts], pa.concat_tables(p.fields for p in pieces)
        reports = Reports(texts, fields, pieces[0].numbered)
    names = reports.unique_ids if ids is None else _ids(ids, len(reports.texts))
    fields = reports.fields.set_column(0, "id", pa.array(names, pa.string()))
    spans = range(0, max(len(names), 1), BATCH_ROWS)
    return (Reports(reports.texts[at : at + BATCH_ROWS], fields.slice(at, BATCH_ROWS)) for at in spans)


def _cells(column: pa.ChunkedArray) -> list[Any]:
    if not pa.types.is_dictionary(column.type) or column.type.value_type == pa.string_view():  # which has no `take`
        return list(column.to_pylist())
    cells: list[Any] = []
    for chunk in column.chunks:  # each text is made once, however many cells hold it
        used = chunk.indices.dictionary_encode(null_encoding="encode")
        cells += map(chunk.dictionary.take(used.dictionary).to_pylist().__getitem__, used.indices.to_numpy().tolist())
    return cells


def _as_list(values: Any) -> list[Any]:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return list(values.to_pylist())
    if isinstance(values, Mapping):  # a column of pandas' to_dict()
        return list(values.values())
    if isinstance(values, np.ndarray):
        return list((values.astype("datetime64[us]") if values.dtype.kind == "M" else values).tolist())
    if hasattr(values, "isna"):  # pandas has a missing value of its own
        return [None if missing else value for value, missing in zip(values, values.isna(), strict=True)]
    return list(values)


def _texts(given: list[Any]) -> list[str | None]:
    for row, text in enumerate(given):
        if not isinstance(text, str) and not is_missing(text):
            raise UserError(f"texts[{row}] = {text!r:.40} is neither a string nor None.")
    return [text if isinstance(text, str) else None for text in given]


def _ids(given: Iterable[object], reports: int) -> list[str]:
    ids: list[str] = []
    try:
        for id_ in _as_list(given):
            ids.append(parse_id(id_))
    except BadCell as problem:
        raise UserError(f"ids[{len(ids)}] {problem}.") from None
    if len(ids) != reports:
        raise UserError(f"There are {len(ids)} ids for {reports} texts. Give one id a text.")
    return ids


def _is_column(values: Any) -> bool:
    return isinstance(values, Iterable | pa.Array | pa.ChunkedArray) and not isinstance(values, str | bytes)


def _column(name: object, cells: list[Any]) -> pa.Array:
    try:
        if len(kinds := {type(cell) for cell in cells if not is_missing(cell)}) <= 1 and dict not in kinds:
            with suppress(pa.ArrowException, OverflowError):
                return pa.array(cells, from_pandas=True)
        return pa.array(map(parse_text, cells), pa.string())  # mixed types read as a CSV file's would
    except (UnicodeError, BadCell):
        raise UserError(f"The column {name!r} holds something that is neither text, a number nor a time.") from None
