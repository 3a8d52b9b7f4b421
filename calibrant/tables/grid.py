"""What delimited files and workbooks share: telling the rows of data from titles, gaps and totals."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

from calibrant.tables.lines import unescape
from calibrant_models.errors import UserError
from calibrant_models.reports.cells import decimal_marks
from calibrant_models.reports.source import Row, Rows
from calibrant_models.schema import name_key

HEADER_WITHIN = 50  # rows
TOTALS = ("total", "totals", "grandtotal", "sum", "合计", "总计", "合計")
END: Row = (0, ())


class Grid(Rows):
    """Rows of cells under a header that may have a title above it."""

    _path: Path
    _ragged_remedy = "Give that column a name, or clear the cell."

    @abstractmethod
    def _all_rows(self) -> Iterator[Row]: ...

    def _take_header(self, header: Row | None, expected: Sequence[str]) -> None:
        if header is None:
            raise UserError(f"{self._path} is empty. It needs a header row and some reports.")
        self._header_row, self._header = header
        self.names = [unescape(str(cell).strip()) for cell in self._header]
        while not self.names[-1]:
            self.names.pop()
        self._essential = {at for at, name in enumerate(self.names) if name_key(name) in map(name_key, expected)}

    def rows(self, columns: Sequence[int]) -> Iterator[Row]:
        width = len(self.names)
        body = (row for row in self._all_rows() if row[0] > self._header_row and any(map(_filled, row[1])))
        for (number, cells), following in pairwise(chain(body, [END])):
            if cells == self._header or (following is END and self._holds_totals(cells)):
                continue
            if len(cells) < width or any(map(_filled, cells[width:])):
                raise UserError(
                    f"{self._path}, row {number}: {len(cells)} cells under {width} column names. " + self._ragged_remedy
                )
            yield number, [self._cell(cells[at]) for at in columns]

    def _holds_totals(self, cells: Sequence[Any]) -> bool:
        """A spreadsheet's footer: the word for it, and then only numbers, none of them an id or a narrative."""
        label, *rest = [at for at, cell in enumerate(cells) if _filled(cell)] or [0]
        sums = [at not in self._essential and decimal_marks(str(cells[at])) for at in rest]
        return name_key(str(cells[label])).rstrip(":") in TOTALS and bool(sums) and all(sums)

    @abstractmethod
    def _cell(self, cell: Any) -> Any: ...


def find_header(rows: Sequence[Row], expected: Sequence[str]) -> tuple[tuple[int, int, int], Row | None]:
    """How well the rows read as a table, and the first that has expected names or fills the table's width."""
    rows = [row for row in rows if any(map(_filled, row[1]))]
    if not rows:
        return (0, 0, 0), None
    wanted = set(map(name_key, expected))
    named = [len(wanted & {name_key(str(cell)) for cell in cells}) for _, cells in rows]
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
