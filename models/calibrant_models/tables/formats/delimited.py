"""CSV and TSV files, with whichever separator makes a table of them."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from calibrant_models.errors import UserError
from calibrant_models.tables.formats.grid import HEADER_WITHIN, Grid, find_header
from calibrant_models.tables.formats.lines import MOST_CHARACTERS, format_suffix, text_lines
from calibrant_models.tables.formats.rows import Row
from calibrant_models.tables.narrative import numbered_series
from calibrant_models.tables.source import TableSource
from calibrant_models.tables.spreadsheet import unescape

SELDOM_QUOTED = "\t|"  # programs that write these separators often write a narrative's quotes as they stand
DIGITS = re.compile(r"\d+")


class Delimited(Grid):
    _ragged_remedy = "Put quotes around text that holds the separator or a line break, and remove any footer."

    def __init__(self, source: TableSource, expected: Sequence[str]) -> None:
        csv.field_size_limit(MOST_CHARACTERS)
        self._source, self._path = source, source.path
        top, found = list(islice(self._lines(), 20 * HEADER_WITHIN)), {}
        for delimiter in "\t,;|" if format_suffix(source.path) == ".tsv" else ",;\t|":
            try:
                rows = list(
                    islice(enumerate(csv.reader(top, delimiter=delimiter, skipinitialspace=True), 1), HEADER_WITHIN)
                )
            except csv.Error as error:
                raise UserError(f"{self._path}: {error}. Is it a text file?") from None
            found[delimiter] = find_header(rows, expected)
        self.delimiter = max(found, key=lambda delimiter: found[delimiter][0])
        self._take_header(found[self.delimiter][1], expected)
        # In a narrative that was cut into NARR1, NARR2, …, a cell's first space is all that parts two words.
        padded = any(f'{self.delimiter} "' in line for line in top) or f"{self.delimiter} " in top[self._header_row - 1]
        self._dialect: dict[str, Any] = {
            "delimiter": self.delimiter,
            "skipinitialspace": padded or not numbered_series(self.names),
            "strict": True,
        }
        if self.delimiter in SELDOM_QUOTED and self._quotes_are_text():
            self._dialect["quoting"] = csv.QUOTE_NONE

    def _lines(self) -> Iterator[str]:
        return text_lines(self._source, 2 * MOST_CHARACTERS)

    def _quotes_are_text(self) -> bool:
        """Whether each line is a whole row as it stands, and some quote in them is plainly not a writer's."""
        rows = quoted = stray = 0
        for line in islice(self._lines(), self._header_row - 1, None):
            if not line.strip():
                continue
            cells = line.rstrip("\r\n").split(self.delimiter)
            if len(cells) < len(self.names) or any(map(str.strip, cells[len(self.names) :])):
                return False
            opened = [cell for cell in map(str.strip, cells) if cell.startswith('"')] if '"' in line else []
            whole = [len(cell) > 1 and cell[-1] == '"' and '"' not in cell[1:-1].replace('""', "") for cell in opened]
            if opened and not rows:  # a writer that quotes its header quotes the rest
                return False
            rows, quoted, stray = rows + 1, quoted + any(whole), stray + (not all(whole))
        return stray > 0 and 2 * quoted < rows

    def _all_rows(self) -> Iterator[Row]:
        number, reader, line = 0, csv.reader(self._lines(), **self._dialect), 0
        try:
            for number, cells in enumerate(reader, 1):
                if reader.line_num > line + 1:
                    self._refuse_swallowed_rows(number, cells)
                line = reader.line_num
                yield number, cells
        except csv.Error as error:
            raise UserError(
                f"{self._path}, row {number + 1}: {error}. Close each quote, and double any quote inside quotes."
            ) from None

    def _refuse_swallowed_rows(self, number: int, cells: Sequence[str]) -> None:
        """A quote that opens one narrative and closes in a later one makes one cell of all the rows between."""
        shape = DIGITS.sub("0", cells[0])
        for at, cell in enumerate(cells):
            later = [line.split(self.delimiter) for line in cell.splitlines()[1:] if line.strip()]
            like_rows = all(len(parts) > at and DIGITS.sub("0", parts[0]) == shape for parts in later)
            if at and later and "0" in shape and like_rows:
                raise UserError(
                    f"{self._path}, row {number}: a quote opens there and closes {len(later):,} lines on, and those "
                    "lines look like rows. Put quotes around each narrative, and double any quote inside them."
                )

    def _cell(self, cell: Any) -> Any:
        return unescape(cell)
