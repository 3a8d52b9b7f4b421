"""Each file format as a header and numbered rows of cells."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

import orjson
import pyarrow as pa
import pyarrow.parquet as pq
import python_calamine

from calibrant_models.errors import UserError
from calibrant_models.schema import fold
from calibrant_models.tables.source import TableSource
from calibrant_models.tables.spreadsheet import unescape

Row = tuple[int, Sequence[Any]]
HEADER_WITHIN = 50  # rows
MOST_CHARACTERS = 10_000_000  # in a cell
DELIMITED = (".csv", ".tsv", ".txt")
JSON_LINES = (".jsonl", ".ndjson", ".json")


class Format(Protocol):
    names: list[str]

    def rows(self, columns: Sequence[int]) -> Iterator[Row]:
        """Each row's number, as an editor would show it, and its cells in those columns."""
        ...


def open_format(source: TableSource, expected: Sequence[str]) -> Format:
    """`expected` are column names that help to tell the header from a title above it."""
    path, suffix = source.path, source.path.suffix.lower()
    if not path.is_file():
        raise UserError(f"{path} is not a file. Check the path.")
    if suffix in DELIMITED:
        return Delimited(source, expected)
    if suffix in JSON_LINES:
        return JsonLines(source)
    if suffix == ".parquet":
        return Parquet(path)
    if suffix == ".xlsx":
        return Workbook(source, expected)
    raise UserError(f"{path}: cannot read {suffix!r} files. Save it as .csv, .tsv, .jsonl, .parquet or .xlsx.")


class Parquet:
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            schema = pq.read_schema(path)
        except pa.ArrowException as error:
            raise UserError(f"{path} is not a whole Parquet file: {error}") from None
        flat = [(field.name, part.name) for field in schema for part in field.flatten()]
        self._owners, self.names = [owner for owner, _ in flat], [name for _, name in flat]

    def rows(self, columns: Sequence[int]) -> Iterator[Row]:
        first, owners = 1, sorted({self._owners[at] for at in columns})
        with pq.ParquetFile(self._path, pre_buffer=False, buffer_size=1 << 20) as file:
            for batch in file.iter_batches(4096, columns=owners, use_threads=False):
                table = pa.table(batch).flatten()
                cells = [_microseconds(table[self.names[at]]).to_pylist() for at in columns]
                yield from enumerate(zip(*cells, strict=True), first)
                first += batch.num_rows


class JsonLines:
    def __init__(self, source: TableSource) -> None:
        self._source = source
        self._folded = {key: "" for _, record in self._records() for key in record}
        self._folded = {key: fold(key) for key in self._folded}
        self.names = list({folded: key for key, folded in reversed(self._folded.items())}.values())[::-1]

    def rows(self, columns: Sequence[int]) -> Iterator[Row]:
        wanted = [fold(self.names[at]) for at in columns]
        for number, record in self._records():
            cells = {self._folded[key]: value for key, value in record.items()}
            if len(cells) < len(record):
                raise UserError(f"{self._source.path}, row {number}: two fields differ only in case. Rename one.")
            yield number, [cells.get(name) for name in wanted]

    def _records(self) -> Iterator[tuple[int, dict[str, Any]]]:
        for number, line in enumerate(_lines(self._source), 1):
            if not line.strip():
                continue
            try:
                record = orjson.loads(line)
            except orjson.JSONDecodeError as error:
                record = error.msg
            if not isinstance(record, dict):
                raise UserError(
                    f"{self._source.path}, row {number}: not a JSON object ({str(record)[:60]}). "
                    "JSON Lines has one whole object on each line."
                )
            for key in [key for key, value in record.items() if isinstance(value, dict)]:
                record |= {f"{key}.{inner}": value for inner, value in record[key].items()}
            yield number, record


class _Grid:
    """Rows of cells under a header that may have a title above it."""

    _path: Path
    _ragged_remedy = "Give that column a name, or clear the cell."

    def _all_rows(self) -> Iterator[Row]:
        raise NotImplementedError

    def _take_header(self, header: Row | None) -> None:
        if header is None:
            raise UserError(f"{self._path} is empty. It needs a header row and some reports.")
        self._header_row, self._header = header
        self.names = [unescape(str(cell).strip()) for cell in self._header]
        while not self.names[-1]:
            self.names.pop()

    def rows(self, columns: Sequence[int]) -> Iterator[Row]:
        width = len(self.names)
        for number, cells in self._all_rows():
            if number <= self._header_row or cells == self._header or not any(map(_filled, cells)):
                continue
            if len(cells) < width or any(map(_filled, cells[width:])):
                raise UserError(
                    f"{self._path}, row {number}: {len(cells)} cells under {width} column names. " + self._ragged_remedy
                )
            yield number, [self._cell(cells[at]) for at in columns]

    def _cell(self, cell: Any) -> Any:
        raise NotImplementedError


class Delimited(_Grid):
    _ragged_remedy = "Put quotes around text that holds the separator or a line break, and remove any footer."

    def __init__(self, source: TableSource, expected: Sequence[str]) -> None:
        csv.field_size_limit(MOST_CHARACTERS)
        self._source, self._path = source, source.path
        top = list(islice(_lines(source), 20 * HEADER_WITHIN))
        found = {}
        for delimiter in "\t,;|" if source.path.suffix.lower() == ".tsv" else ",;\t|":
            try:
                rows = list(islice(self._parse(iter(top), delimiter, strict=False), HEADER_WITHIN))
            except csv.Error as error:
                raise UserError(f"{self._path}: {error}. Is it a text file?") from None
            found[delimiter] = _find_header(rows, expected)
        self.delimiter = max(found, key=lambda delimiter: found[delimiter][0])
        self._take_header(found[self.delimiter][1])

    def _all_rows(self) -> Iterator[Row]:
        number = 0
        try:
            for number, cells in self._parse(_lines(self._source), self.delimiter, strict=True):
                yield number, cells
        except csv.Error as error:
            raise UserError(
                f"{self._path}, row {number + 1}: {error}. Close each quote, and double any quote inside quotes."
            ) from None

    @staticmethod
    def _parse(lines: Iterator[str], delimiter: str, *, strict: bool) -> Iterator[Row]:
        return enumerate(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict), 1)

    def _cell(self, cell: Any) -> Any:
        return unescape(cell)


class Workbook(_Grid):
    def __init__(self, source: TableSource, expected: Sequence[str]) -> None:
        self._path = source.path
        try:
            with python_calamine.CalamineWorkbook.from_path(source.path) as book:
                sheets = {name: book.get_sheet_by_name(name, load_merged_cells=False) for name in book.sheet_names}
        except python_calamine.CalamineError as error:
            raise UserError(f"{source.path} is not a readable xlsx workbook: {error}.") from None
        filled = [name for name, sheet in sheets.items() if sheet.height]
        chosen = [name for name in filled if source.sheet is None or fold(name) == fold(source.sheet)]
        if len(chosen) != 1:
            asked = f", and none named {source.sheet!r}" if source.sheet else ""
            raise UserError(f"{source.path} has the sheets {filled}{asked}. Choose one with --sheet.")
        self._sheet = sheets[chosen[0]]
        self._take_header(_find_header(list(islice(self._all_rows(), HEADER_WITHIN)), expected)[1])

    def _all_rows(self) -> Iterator[Row]:
        return enumerate(self._sheet.iter_rows(), 1)

    def _cell(self, cell: Any) -> Any:
        # A workbook holds every number as a float, with 15 reliable digits.
        return int(cell) if isinstance(cell, float) and cell.is_integer() and abs(cell) < 1e15 else cell


def _find_header(rows: list[Row], expected: Sequence[str]) -> tuple[tuple[int, int, int], Row | None]:
    """How well the rows read as a table, and the first that has expected names or fills the table's width."""
    rows = [row for row in rows if any(map(_filled, row[1]))]
    if not rows:
        return (0, 0, 0), None
    wanted = set(map(fold, expected))
    named = [len(wanted & {fold(str(cell)) for cell in cells}) for _, cells in rows]
    filled = [sum(map(_filled, cells)) for _, cells in rows]
    if max(named):
        at = named.index(max(named))
    else:
        usual = sorted(filled)[len(filled) // 2]
        at = next(at for at, count in enumerate(filled) if count >= usual)
    width = len(rows[at][1])
    agreeing = Counter(len(cells) for _, cells in rows[at:])[width]
    return (max(named), agreeing if width > 1 or max(named) else 0, filled[at]), rows[at]


def _filled(cell: Any) -> bool:
    return bool(cell.strip()) if isinstance(cell, str) else cell is not None


def _lines(source: TableSource) -> Iterator[str]:
    try:
        with source.path.open(encoding=source.encoding, newline="") as file:
            for number, line in enumerate(file):
                if "\0" in line and number == 0:
                    raise UnicodeError("it holds NUL bytes, as UTF-16 does")
                yield line.removeprefix("\ufeff")
    except LookupError:
        raise UserError(f"--encoding {source.encoding} is not an encoding. Try cp1252, gbk or utf-16.") from None
    except UnicodeError as error:
        raise UserError(
            f"{source.path} is not {source.encoding} text ({_undecodable(error)}). Name its encoding with "
            "--encoding: cp1252 for Western Windows, gbk for Chinese, cp932 for Japanese, or utf-16."
        ) from None


def _undecodable(error: UnicodeError) -> str:
    if not isinstance(error, UnicodeDecodeError):
        return str(error)
    before = re.split(rb"[^ -~]", error.object[max(error.start - 30, 0) : error.start])[-1].decode()
    return f"byte 0x{error.object[error.start]:02x}" + (f" after {before!r}" if before else "")


def _microseconds(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if pa.types.is_timestamp(column.type):
        return column.cast(pa.timestamp("us", column.type.tz), safe=False)
    return column
