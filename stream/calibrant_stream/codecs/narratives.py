"""From the records of the narratives topic to reports."""

from collections.abc import Callable, Sequence
from typing import Any

from calibrant_models.card import Card
from calibrant_models.reports.cells import BadCell, parse_field
from calibrant_models.reports.parser import Notation, ReportParser, Reports, input_names
from calibrant_stream.codecs.records import parse_object
from calibrant_stream.config import Scorer


class NarrativeReader:
    """A lone record cannot show how its dates are written, so they are read as the config says, or as in training."""

    def __init__(self, card: Card, settings: Scorer) -> None:
        columns = card.spec.columns
        self._notation = Notation(
            settings.date_order or columns.date_order, settings.time_format or columns.time_format, "point"
        )
        self._parser = ReportParser(
            columns.id, columns.text, columns.text_width, input_names(columns, card.kept), card.kept
        )

    def read(self, values: Sequence[bytes]) -> tuple[Reports, dict[int, str]]:
        """The reports of the sound records; and for each other, by its place, the reason for its dead letter."""
        records, names = _Records(values, self._notation), self._parser.text_columns
        reports = self._parser.parse(records)
        for row, fields in enumerate(records.fields):
            if fields.keys().isdisjoint(names):
                records.problems.setdefault(row, f"the field {names[0]!r} is missing")
        if records.problems:
            reports = reports.take([row for row in range(len(values)) if row not in records.problems])
        return reports, records.problems


class _Records:
    def __init__(self, values: Sequence[bytes], notation: Notation) -> None:
        self._notation, self.problems, self.fields = notation, dict[int, str](), list[dict[str, Any]]()
        for row, value in enumerate(values):
            try:
                self.fields.append(parse_object(value))
            except BadCell as problem:
                self.problems[row] = str(problem)
                self.fields.append({})

    def parse(self, column: str, parser: Callable[[Any], Any]) -> list[Any]:
        values = []
        for row, fields in enumerate(self.fields):
            try:
                values.append(parse_field(fields, column, parser))
            except BadCell as problem:
                self.problems.setdefault(row, str(problem))
                values.append(None)
        return values

    def parse_written(self, column: str, parser: Callable[[Any, Any], Any]) -> list[Any]:
        return self.parse(column, self._notation.applied_to(parser))
