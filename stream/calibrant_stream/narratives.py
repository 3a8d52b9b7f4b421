"""From the records of the narratives topic to reports."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from calibrant_models.card import Card
from calibrant_models.tables.cells import BadCell, parse_field, parse_id, parse_text
from calibrant_models.tables.kept import PARSERS
from calibrant_models.tables.reports import Reports, join_id, join_text
from calibrant_models.tables.times import parse_time
from calibrant_stream.records import parse_object


class NarrativeReader:
    def __init__(self, card: Card) -> None:
        self._columns, self._kept = card.spec.columns, card.kept
        self._fields: dict[str, tuple[str, Callable[[Any], Any]]] = {
            name: (name, partial(_with_notation, PARSERS[kind], None if kind == "time" else "point"))
            for name, kind in card.kept.items()
        }
        if self._columns.time:
            self._fields["time"] = (self._columns.time, parse_time)

    def read(self, value: bytes) -> tuple[Any, ...]:
        """The text, the id and the other fields. Raises BadCell with the reason for a dead letter."""
        record, columns = parse_object(value), self._columns
        id_ = join_id([parse_field(record, name, parse_id) for name in columns.id])
        if record.keys().isdisjoint(columns.text):
            raise BadCell(f"the field {columns.text[0]!r} is missing")
        text = join_text([parse_field(record, name, parse_text) for name in columns.text])
        return text, id_, *[parse_field(record, name, parser) for name, parser in self._fields.values()]

    def reports(self, rows: Sequence[tuple[Any, ...]]) -> Reports:
        texts, *columns = zip(*rows, strict=True)
        return Reports.of(texts, dict(zip(["id", *self._fields], columns, strict=True)), self._kept)


def _with_notation(parser: Callable[[Any, Any], Any], notation: str | None, cell: Any) -> Any:
    return parser(cell, notation)
