"""What delimited files and workbooks share: telling the rows of data from titles, gaps and totals."""

import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

from calibrant.tables.lines import unescape
from calibrant_models.errors import UserError
from calibrant_models.identity import name_key
from calibrant_models.reports.cells import decimal_marks, truth_of
from calibrant_models.reports.source import Row, Rows

HEADER_WITHIN = 50  # rows
TOTALS = ("total", "totals", "grandtotal", "sum", "合计", "总计", "合計")
NAME = re.compile(r"(?=.*[^\W\d])(?!\d{4}-).{1,100}(?<![a-z]{4}\.)")  # it has a letter, and is no time or sentence
END: Row = (0, ())


class Grid(Rows):
    """Rows of cells under a header that may have a title above it."""

    _path: Path
    _ragged_remedy = "Give that column a name, or clear the cell."

    @abstractmethod
    def _all_rows(self) -> Iterator[Row]: ...

    def _take_header(self, header: Row | None, top: Sequence[Row], expected: Sequence[str]) -> None:
        """A name that comes twice takes its heading from the row above, if that tells them apart."""
        if header is None:
            raise UserError(f"{self._path} is empty. It needs a header row and some reports.")
        self._header_row, self._header = header
        self.names, self._above = _names(self._header), dict(top).get(self._header_row - 1, ())
        counts = Counter(map(name_key, filter(None, self.names)))
        if tiers := _tiers(self._above, self.names):
            self.names = [
                f"{upper} {lower}".strip() if counts[name_key(lower)] > 1 else lower for upper, lower in tiers
            ]
            self.tiers = dict(zip(self.names, tiers, strict=True))
        self._essential = {at for at, name in enumerate(self.names) if name_key(name) in map(name_key, expected)}

    def rows(self, columns: Sequence[int]) -> Iterator[Row]:
        width, headers = len(self.names), [self._header, *([self._above] if self.tiers else [])]
        body = (row for row in self._all_rows() if row[0] > self._header_row and any(map(_filled, row[1])))
        for (number, cells), following in pairwise(chain(body, [END])):
            if cells in headers or (following is END and self._holds_totals(cells)):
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
        at = next((above for above in range(at) if _lacks_only_its_first_name(rows[above][1], rows[above + 1][1])), at)
        at += _has_lower_tier([cells for _, cells in rows[at:]])
    width = len(rows[at][1])
    agreeing = Counter(len(cells) for _, cells in rows[at:])[width]
    return (max(named), agreeing if width > 1 or max(named) else 0, filled[at]), rows[at]


def _names(cells: Sequence[Any]) -> list[str]:
    names = [unescape(str(cell).strip()) for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _tiers(above: Sequence[Any], names: list[str]) -> list[tuple[str, str]]:
    """Each name under its heading, which is repeated or else reaches over the empty cells after it. A title is none."""
    headings = [*_names(above), *[""] * len(names)][: len(names)]
    for at in range(1, len(headings)):
        headings[at] = headings[at] or headings[at - 1]
    tiers = list(zip(headings, names, strict=True))
    named = [(name_key(upper), name_key(lower)) for upper, lower in tiers if lower]
    return tiers if len(set(headings)) > 1 and len(set(named)) == len(named) else []


def _lacks_only_its_first_name(above: Sequence[Any], row: Sequence[Any]) -> bool:
    """Whether `above` is the header, as pandas and R write it, and `row` a report."""
    first, *names = _names(above)
    whole = not first and 1 < len(names) >= len(_names(row)) - 1
    return whole and all(map(may_be_name, names)) and not all(map(may_be_name, _names(row)))


def _has_lower_tier(rows: Sequence[Sequence[Any]]) -> bool:
    """Whether the first row is of headings, which repeat or leave gaps, and the second is of names and no report."""
    if len(rows) < 3:
        return False
    above, names, body = _names(rows[0]), _names(rows[1]), [row for row in rows[2:] if row not in rows[:2]]
    if len(set(above) - {""}) >= len(names) or not _tiers(above, names) or not all(map(may_be_name, names)):
        return False
    columns = [[str(row[at]) for row in body if at < len(row) and _filled(row[at])] for at in range(len(names))]
    if any(name in column for name, column in zip(names, columns, strict=True)):
        return False
    grouped = len(set(above[1:]) - {""}) < len(names) - 1
    numbers = any(column and all(map(decimal_marks, column)) for column in columns)
    return len(set(names)) < len(names) or (grouped and numbers)


def may_be_name(cell: str) -> bool:
    return bool(NAME.fullmatch(cell)) and truth_of(cell) is None


def _filled(cell: Any) -> bool:
    return bool(cell.strip()) if isinstance(cell, str) else cell is not None
