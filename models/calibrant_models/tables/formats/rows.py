"""What every format offers: a header, and numbered rows of cells."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

Row = tuple[int, Sequence[Any]]


class Format(Protocol):
    names: list[str]

    def rows(self, columns: Sequence[int]) -> Iterator[Row]:
        """Each row's number, as an editor would show it, and its cells in those columns."""
        ...
