"""Opening a table by its extension."""

from collections.abc import Sequence

from calibrant_models.errors import UserError
from calibrant_models.tables.formats.delimited import Delimited
from calibrant_models.tables.formats.json_lines import JsonLines
from calibrant_models.tables.formats.lines import format_suffix
from calibrant_models.tables.formats.parquet import Arrow
from calibrant_models.tables.formats.rows import Format
from calibrant_models.tables.formats.workbook import Workbook
from calibrant_models.tables.source import TableSource

DELIMITED = (".csv", ".tsv", ".txt")
JSON_LINES = (".jsonl", ".ndjson", ".json")
WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")


def open_format(source: TableSource, expected: Sequence[str]) -> Format:
    """`expected` are column names that help to tell the header from a title above it."""
    path, suffix = source.path, format_suffix(source.path)
    if source.frame is not None or path.is_dir() or (path.is_file() and path.suffix.lower() == ".parquet"):
        return Arrow(path, source.frame)
    if not path.is_file():
        raise UserError(f"{path} is not a file. Check the path.")
    if suffix in DELIMITED:
        return Delimited(source, expected)
    if suffix in JSON_LINES:
        return JsonLines(source)
    if path.suffix.lower() in WORKBOOKS:
        return Workbook(source, expected)
    raise UserError(f"{path}: cannot read {path.suffix!r} files. Save it as .csv, .tsv, .jsonl, .parquet or .xlsx.")
