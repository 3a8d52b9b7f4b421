"""CSV and TSV files, with whichever separator makes a table of them."""

import csv
import re
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from calibrant.tables.grid import HEADER_WITHIN, Grid, find_header
from calibrant.tables.lines import MOST_CHARACTERS, format_suffix, text_lines, unescape
from calibrant_models.errors import UserError
from calibrant_models.reports.narrative import numbered_series
from calibrant_models.reports.source import Row, TableSource
from calibrant_models.schema import name_key

SELDOM_QUOTED = "\t|"  # programs that write these separators often write a narrative's quotes as they stand
IN_PROSE = re.compile(r" |\d{3} [a-z]")  # what follows a comma in a sentence, or in "1,200 dollars"


class Delimited(Grid):
    delimiter: str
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
        wanted = set(map(name_key, expected or self.names))
        cut = any(wanted.issuperset(map(name_key, series[:2])) for series in numbered_series(self.names))
        padded = any(f'{self.delimiter} "' in line for line in top) or f"{self.delimiter} " in top[self._header_row - 1]
        self._dialect: dict[str, Any] = {"delimiter": self.delimiter, "skipinitialspace": padded or not cut}
        if self.delimiter in SELDOM_QUOTED and self._has_stray_quotes():
            try:
                deque(self._all_rows(), maxlen=0)
            except UserError:
                self._dialect["quoting"] = csv.QUOTE_NONE

    def _lines(self) -> Iterator[str]:
        return text_lines(self._source, 2 * MOST_CHARACTERS)

    def _has_stray_quotes(self) -> bool:
        """Whether each line is a whole row as it stands, and has a quote that no writer put around a cell."""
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
        number = 0
        lines: list[str] = []  # of the row in hand

        def remembered() -> Iterator[str]:
            for line in self._lines():
                lines.append(line)
                yield line

        try:
            for number, cells in enumerate(csv.reader(remembered(), strict=True, **self._dialect), 1):
                if len(lines) > 1 and self._look_like_rows(lines, cells):
                    raise UserError(
                        f"{self._path}, row {number}: a quote opens there and closes {len(lines) - 1:,} lines on, and "
                        "those lines look like rows. If they are, double the quotes that are text, and put quotes "
                        "around their cells. If not, save the table as xlsx or Parquet."
                    )
                lines.clear()
                yield number, cells
        except csv.Error as error:
            raise UserError(
                f"{self._path}, row {number + 1}: {error}. Close each quote, and double any quote inside quotes."
            ) from None

    def _look_like_rows(self, lines: Sequence[str], cells: Sequence[str]) -> bool:
        """A quote that opens one narrative and closes in a later one makes one cell of all the rows between."""
        rows = [line.rstrip("\r\n").split(self.delimiter) for line in lines if line.strip()]
        broken = [at for at, cell in enumerate(cells) if "\n" in cell or "\r" in cell]
        if len(broken) != 1 or len(cells) < 2 or len(rows) < 2 or any(len(row) != len(cells) for row in rows):
            return False
        if self.delimiter not in SELDOM_QUOTED and any(IN_PROSE.match(cell) for row in rows[1:] for cell in row[1:]):
            return False
        others = [list(filter(None, column)) for at, column in enumerate(zip(*rows, strict=True)) if at not in broken]
        shapes = [set(map(_shape, column)) for column in others]
        coded = self.delimiter in SELDOM_QUOTED or any(shape & {"number", "code"} for shape in shapes)
        return coded and all(len(shape) <= 1 for shape in shapes) and any(len(c) == len(rows) for c in others)

    def _cell(self, cell: Any) -> Any:
        return unescape(cell)


def _shape(cell: str) -> str:
    if re.fullmatch(r"[-+\d.:/ TZ]*\d[-+\d.:/ TZ]*", cell):
        return "number"
    return "code" if " " not in cell and any(map(str.isdigit, cell)) else "words"
