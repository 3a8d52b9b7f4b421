"""JSON Lines, with a column for each field that any line has."""

from collections.abc import Iterator, Sequence
from typing import Any

import orjson

from calibrant.tables.lines import text_lines
from calibrant_models.errors import UserError
from calibrant_models.identity import name_key
from calibrant_models.reports.source import Row, Rows, TableSource


class JsonLines(Rows):
    def __init__(self, source: TableSource) -> None:
        self._source = source
        keys = dict.fromkeys(key for _, record in self._records() for key in record)
        self._folded = {key: name_key(key) for key in keys}
        self.names = list({folded: key for key, folded in reversed(self._folded.items())}.values())[::-1]

    def rows(self, columns: Sequence[int]) -> Iterator[Row]:
        wanted = [name_key(self.names[at]) for at in columns]
        for number, record in self._records():
            cells = {self._folded[key]: value for key, value in record.items()}
            if len(cells) < len(record):
                raise UserError(f"{self._source.path}, row {number}: two fields differ only in case. Rename one.")
            yield number, [cells.get(name) for name in wanted]

    def _records(self) -> Iterator[tuple[int, dict[str, Any]]]:
        for number, line in enumerate(text_lines(self._source), 1):
            if not line.strip():
                continue
            try:
                record = orjson.loads(line)
            except orjson.JSONDecodeError as error:
                raise self._not_an_object(number, f"at character {error.pos + 1}: {error.msg}") from None
            if not isinstance(record, dict):
                raise self._not_an_object(number, f"it is a {type(record).__name__}")
            for key in [key for key, value in record.items() if isinstance(value, dict)]:
                record |= {f"{key}.{inner}": value for inner, value in record[key].items()}
            yield number, record

    def _not_an_object(self, number: int, problem: str) -> UserError:
        """The line is not quoted, as it holds a narrative."""
        return UserError(
            f"{self._source.path}, row {number}: not a JSON object ({problem}). "
            "JSON Lines has one whole object on each line."
        )
