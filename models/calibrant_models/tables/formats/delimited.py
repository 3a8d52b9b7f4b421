"""CSV and TSV files, with whichever separator makes a table of them."""

import csv
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from calibrant_models.errors import UserError
from calibrant_models.tables.formats.grid import HEADER_WITHIN, Grid, find_header
from calibrant_models.tables.formats.lines import text_lines
from calibrant_models.tables.formats.rows import Row
from calibrant_models.tables.source import TableSource
from calibrant_models.tables.spreadsheet import unescape

MOST_CHARACTERS = 10_000_000  # in a cell


class Delimited(Grid):
    _ragged_remedy = "Put quotes around text that holds the separator or a line break, and remove any footer."

    def __init__(self, source: TableSource, expected: Sequence[str]) -> None:
        csv.field_size_limit(MOST_CHARACTERS)
        self._source, self._path = source, source.path
        top = list(islice(text_lines(source), 20 * HEADER_WITHIN))
        found = {}
        for delimiter in "\t,;|" if source.path.suffix.lower() == ".tsv" else ",;\t|":
            try:
                rows = list(islice(self._parse(iter(top), delimiter, strict=False), HEADER_WITHIN))
            except csv.Error as error:
                raise UserError(f"{self._path}: {error}. Is it a text file?") from None
            found[delimiter] = find_header(rows, expected)
        self.delimiter = max(found, key=lambda delimiter: found[delimiter][0])
        self._take_header(found[self.delimiter][1], expected)

    def _all_rows(self) -> Iterator[Row]:
        number = 0
        try:
            for number, cells in self._parse(text_lines(self._source), self.delimiter, strict=True):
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
