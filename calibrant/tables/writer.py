"""Writing a table in the format that its extension names, a piece at a time and atomically."""

import csv
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from calibrant.tables.lines import escape
from calibrant_models.errors import UserError
from calibrant_models.files import atomic_file
from calibrant_stream.codecs.arrow import json_rows, write_parquet

SUFFIXES = (".parquet", ".csv", ".tsv", ".jsonl", ".ndjson", ".xlsx")
SHEET_ROWS = 1_048_575
CELL_CHARACTERS = 32_767


def check_writable(path: Path, rows: int = 0) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise UserError(f"{path}: cannot write {path.suffix!r} files. End the name with one of {', '.join(SUFFIXES)}.")
    if path.suffix.lower() == ".xlsx" and rows > SHEET_ROWS:
        raise UserError(f"{path}: a sheet holds {SHEET_ROWS:,} rows, not {rows:,}. Write .parquet or .csv.")


def write_table(path: Path, schema: pa.Schema, pieces: Iterable[pa.Table], *, for_people: bool = False) -> None:
    """`for_people` starts a CSV file with the byte-order mark without which Excel garbles all but ASCII."""
    check_writable(path)
    suffix = path.suffix.lower()
    with atomic_file(path) as scratch:
        if suffix == ".parquet":
            write_parquet(scratch, schema, pieces)
        elif suffix == ".xlsx":
            _write_workbook(scratch, path, _flat_rows(schema, pieces))
        elif suffix in (".csv", ".tsv"):
            with scratch.open("w", encoding="utf-8-sig" if for_people else "utf-8", newline="") as text:
                rows = ([_csv_cell(cell) for cell in row] for row in _flat_rows(schema, pieces))
                csv.writer(text, delimiter="," if suffix == ".csv" else "\t").writerows(rows)
        else:
            with scratch.open("wb") as binary:
                binary.writelines(row + b"\n" for piece in pieces for row in json_rows(piece))


def _write_workbook(scratch: Path, path: Path, rows: Iterator[tuple[Any, ...]]) -> None:
    import xlsxwriter

    options = {"constant_memory": True, "strings_to_formulas": False, "strings_to_urls": False}
    with xlsxwriter.Workbook(scratch, options) as book:
        sheet = book.add_worksheet()
        sheet.freeze_panes(1, 0)
        for number, row in enumerate(rows):
            check_writable(path, number)
            for column, cell in enumerate(row):
                if not isinstance(cell, str):
                    sheet.write(number, column, cell)
                elif sheet.write_string(number, column, cell):
                    raise UserError(
                        f"{path}, row {number + 1}: a cell holds {CELL_CHARACTERS:,} characters, "
                        f"not {len(cell):,}. Write .csv instead."
                    )


def _flat_rows(schema: pa.Schema, pieces: Iterable[pa.Table]) -> Iterator[tuple[Any, ...]]:
    """The header, then the rows, with a column for each class and times as ISO 8601 text."""
    yield tuple(schema.empty_table().flatten().column_names)
    for piece in pieces:
        columns = []
        for column in piece.flatten().columns:
            values = column.to_pylist()
            if pa.types.is_timestamp(column.type):
                values = [time and time.isoformat().replace("+00:00", "Z") for time in values]
            columns.append(values)
        yield from zip(*columns, strict=True)


def _csv_cell(cell: Any) -> Any:
    if isinstance(cell, str):
        return escape(cell)
    return str(cell).lower() if isinstance(cell, bool) else cell
