"""From the records of the narratives topic to reports."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from calibrant_models.card import Card
from calibrant_models.tables.cells import BadCell, parse_field, parse_id, parse_text
from calibrant_models.tables.kept import PARSERS, parse_version
from calibrant_models.tables.narrative import join_text
from calibrant_models.tables.reports import Kept, Reports, input_names, join_id
from calibrant_models.tables.times import parse_time
from calibrant_stream.codecs.records import parse_object
from calibrant_stream.config import Scorer


class NarrativeReader:
    """A lone record cannot show how its dates are written, so they are read as the config says, or as in training."""

    def __init__(self, card: Card, settings: Scorer) -> None:
        self._columns, self._kept = card.spec.columns, card.kept
        order, layout = (
            settings.date_order or self._columns.date_order,
            settings.time_format or self._columns.time_format,
        )
        timed: dict[str, Callable[[Any], Any]] = {
            "time": partial(parse_time, order=order, layout=layout),
            "version": partial(parse_version, order=order, layout=layout),
        }
        kinds: Kept = {"time": "time", **card.kept}
        self._fields = {
            field: (name, timed.get(kinds[field]) or partial(_with_decimal_point, PARSERS[kinds[field]]))
            for field, name in input_names(self._columns, card.kept).items()
        }

    def read(self, value: bytes) -> tuple[Any, ...]:
        """The text, the id and the other fields. Raises BadCell with the reason for a dead letter."""
        record, columns = parse_object(value), self._columns
        id_ = join_id([parse_field(record, name, parse_id) for name in columns.id])
        if record.keys().isdisjoint(columns.text):
            raise BadCell(f"the field {columns.text[0]!r} is missing")
        text = join_text([parse_field(record, name, parse_text) for name in columns.text], columns.text_width)
        return text, id_, *[parse_field(record, name, parser) for name, parser in self._fields.values()]

    def reports(self, rows: Sequence[tuple[Any, ...]]) -> Reports:
        texts, *columns = zip(*rows, strict=True)
        return Reports.of(texts, dict(zip(["id", *self._fields], columns, strict=True)), self._kept)


def _with_decimal_point(parser: Callable[[Any, Any], Any], cell: Any) -> Any:
    return parser(cell, "point")
