"""Opening a table by its extension."""

from collections.abc import Sequence

from calibrant_models.errors import UserError
from calibrant_models.tables.formats.delimited import Delimited
from calibrant_models.tables.formats.json_lines import JsonLines
from calibrant_models.tables.formats.parquet import Parquet
from calibrant_models.tables.formats.rows import Format
from calibrant_models.tables.formats.workbook import Workbook
from calibrant_models.tables.source import TableSource

DELIMITED = (".csv", ".tsv", ".txt")
JSON_LINES = (".jsonl", ".ndjson", ".json")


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
