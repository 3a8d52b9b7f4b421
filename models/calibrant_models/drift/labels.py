"""Labels and right/wrong feedback, as they arrive in records."""

from typing import Any, NamedTuple

from calibrant_models.identity import name_key
from calibrant_models.outcomes import UNKNOWN
from calibrant_models.reports.audits import REVIEW_WEIGHT, SHEET_COLUMNS, is_from_sheet
from calibrant_models.reports.cells import BadCell, LabelParser, parse_field, parse_id, parse_weight
from calibrant_models.reports.feedback import FeedbackParser, parse_chance, parse_correct
from calibrant_models.schema import Schema

SHARED_FIELDS = ("id", "weight", *SHEET_COLUMNS)
SHEET_FIELDS = {name_key(name): name for name in SHEET_COLUMNS}


class Label(NamedTuple):
    id: str
    variable: str
    value: str  # a class; yes or no for a binary variable
    correct: bool | None = None  # for feedback: whether `value`, the answer shown, was right
    weight: float | None = None


class LabelReader:
    def __init__(self, schema: Schema) -> None:
        self._variables, self._parser = schema.variables, FeedbackParser(schema)
        self._labels = {name: LabelParser(name, variable) for name, variable in schema.variables.items()}
        self._fields = {
            name_key(field): name for name in schema.variables for field in (schema.label_column(name), name)
        }

    def unread(self, record: dict[str, Any]) -> dict[str, Any]:
        """What is left of a record that was read, for the reader of another bundle."""
        if _is_feedback(record):
            return {}
        return {
            field: cell
            for field, cell in record.items()
            if field in SHARED_FIELDS or name_key(field) not in self._fields
        }

    def read(self, record: dict[str, Any]) -> list[Label]:
        """Raises BadCell, naming the field, for a record that is neither labels nor feedback."""
        id_ = parse_field(record, "id", parse_id)
        weight = parse_field(record, "weight", lambda cell: parse_weight(cell, "point"))
        keys = {field: name_key(field) for field in record}
        sheet = {SHEET_FIELDS[key]: record[field] for field, key in keys.items() if key in SHEET_FIELDS}
        if parse_field(sheet, REVIEW_WEIGHT, lambda cell: parse_weight(cell, "point")) == 0:  # chosen, not random
            weight = 0.0
        if _is_feedback(record):
            name = parse_field(record, "variable", self._parser.variable)
            answer = parse_field(record, "answer", lambda cell: self._parser.answer(name, cell))
            parse_field(record, "chance", lambda cell: parse_chance(cell, "point"))
            correct = parse_field(record, "correct", parse_correct)
            return [Label(id_, name, self._variables[name].outcomes[answer], correct, weight)]
        named = {field: self._fields[key] for field, key in keys.items() if key in self._fields}
        if not named:
            raise BadCell("no field is a variable of the bundle")
        on_sheet = is_from_sheet(sheet.values())
        codes = {
            name: parse_field(record, field, self._labels[name].on_sheet if on_sheet else self._labels[name])
            for field, name in named.items()
        }
        return [
            Label(id_, n, self._variables[n].outcomes[code], None, weight)
            for n, code in codes.items()
            if code != UNKNOWN
        ]


def _is_feedback(record: dict[str, Any]) -> bool:
    return "variable" in record and "correct" in record
