"""A row of a delimited file whose writer did not double the quotes inside its cells."""

import csv
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass

MOST_LINES = 200  # of one such row
# What lies between a cell's own quotes: if "" is one quote, and if it is two, of which the second may end the cell.
INSIDES = (r'(?:""|[^"]|"(?!{end}))*+', r"(?s:.*?)")


@dataclass(frozen=True)
class LooseQuotes:
    delimiter: str
    skip_spaces: bool
    padded: bool  # the file puts a space after its separators, as sentences do
    widths: Collection[int]  # the numbers of cells that a whole row may have

    def next_row(self, lines: Iterator[str]) -> tuple[list[str], int] | None:
        """Its cells and how many lines it takes, if it is whole once a quote that ends no cell is taken as text.

        No line that could be a row of its own is ever made part of a cell.
        """
        taken = [next(lines)]
        while True:
            for cells in (self._split("".join(taken), inside) for inside in INSIDES):
                if len(cells) in self.widths:
                    return cells, len(taken)
            if len(taken) == MOST_LINES or not (line := next(lines, "")) or self._may_be_row(line):
                break
            taken.append(line)
        # A cell may only begin with a quotation, as "Stop" he said does.
        [cells] = csv.reader(taken[:1], delimiter=self.delimiter, skipinitialspace=self.skip_spaces)
        closed = not cells[-1].endswith(("\n", "\r")) and taken[0].count('"') % 2 == 0
        return (cells, 1) if closed and len(cells) in self.widths else None

    def _may_be_row(self, line: str) -> bool:
        in_prose = 0 if self.padded else line.count(f"{self.delimiter} ")
        return line.count(self.delimiter) - in_prose + 1 >= min(self.widths)

    def _split(self, row: str, inside: str) -> list[str]:
        """No cells, if a quoted one does not end."""
        mark = re.escape(self.delimiter)
        quoted = inside.format(end=rf" *(?:{mark}|[\r\n]*\Z)")
        cell = re.compile(rf'{" *+" * self.skip_spaces}(?:"({quoted})" *|(?!")([^{mark}\r\n]*+))(?:({mark})|[\r\n]*\Z)')
        cells, at = [], 0
        while found := cell.match(row, at):
            cells.append(found[2] if found[1] is None else found[1].replace('""', '"'))
            if not found[3]:
                return cells
            at = found.end()
        return []
