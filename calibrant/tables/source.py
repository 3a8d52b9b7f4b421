"""A table in a file, opened by its extension."""

import hashlib
from collections.abc import Sequence

from calibrant_models.errors import UserError
from calibrant_models.files import sha256_of
from calibrant_models.reports.source import Rows, TableSource

DELIMITED = (".csv", ".tsv", ".txt")
JSON_LINES = (".jsonl", ".ndjson", ".json")
WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")


class FileSource(TableSource):
    def open(self, expected: Sequence[str]) -> Rows:
        from calibrant.tables import delimited, json_lines, lines, parquet, workbook  # late, so that --help is quick

        path, suffix = self.path, lines.format_suffix(self.path)
        if path.is_dir() or (path.is_file() and path.suffix.lower() == ".parquet"):
            return parquet.Parquet(path)
        if not path.is_file():
            raise UserError(f"{path} is not a file. Check the path.")
        if suffix in DELIMITED:
            return delimited.Delimited(self, expected)
        if suffix in JSON_LINES:
            return json_lines.JsonLines(self)
        if path.suffix.lower() in WORKBOOKS:
            return workbook.Workbook(self, expected)
        raise UserError(f"{path}: cannot read {path.suffix!r} files. Save it as .csv, .tsv, .jsonl, .parquet or .xlsx.")

    def digest(self) -> str:
        """Of a folder, that of its Parquet files' own, in order."""
        from calibrant.tables.parquet import parquet_files

        if not self.path.is_dir():
            return sha256_of(self.path)
        return hashlib.sha256("".join(map(sha256_of, parquet_files(self.path))).encode()).hexdigest()
