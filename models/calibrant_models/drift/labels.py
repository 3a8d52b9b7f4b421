"""Labels and right/wrong feedback, as they arrive in records."""

import math
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from calibrant_models.encoders.text.cleaning import UNAVAILABLE
from calibrant_models.identity import name_key
from calibrant_models.outcomes import UNKNOWN
from calibrant_models.reports.audits import REVIEW_WEIGHT, SHEET_COLUMNS, is_from_sheet
from calibrant_models.reports.cells import (
    BadCell,
    BadField,
    LabelParser,
    OffList,
    parse_field,
    parse_id,
    parse_text,
    parse_weight,
    truth_of,
)
from calibrant_models.reports.feedback import FeedbackParser, parse_chance, parse_correct
from calibrant_models.schema import Schema, Variable

SHEET_FIELDS = {name_key(name): name for name in SHEET_COLUMNS}
MOST_CLASS_CHARACTERS = 64  # a longer value may be a narrative, which must not reach an alert


class Label(NamedTuple):
    id: str
    variable: str
    value: str | None  # a class, even one that no bundle has; yes or no. None withdraws the label that stood
    correct: bool | None = None  # for feedback: whether `value`, the answer shown, was right
    weight: float | None = None
    sent: float = math.inf


@dataclass
class Reading:
    """Of one record."""

    labels: list[Label] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # why some field could not be used as it was meant
    unusable: list[tuple[str, str]] = field(default_factory=list)  # the id and variable of each such label
    strays: bool = False  # it has fields that no bundle knows


class _Known(NamedTuple):
    name: str
    variable: Variable
    parser: LabelParser


class LabelReader:
    """Each field is read by the first of the schemas that understands it, so give the newest first."""

    def __init__(self, *schemas: Schema) -> None:
        self._feedback = [(schema, FeedbackParser(schema)) for schema in schemas]
        self._fields: dict[str, list[_Known]] = defaultdict(list)
        for schema in schemas:
            for name, variable in schema.variables.items():
                for key in {name_key(schema.label_column(name)), name_key(name)}:
                    self._fields[key].append(_Known(name, variable, LabelParser(name, variable)))

    def read(self, record: dict[str, Any], sent: float = math.inf) -> Reading:
        """Raises BadCell for a record of which nothing can be used, as without its id or its weight."""
        id_, weight = parse_field(record, "id", parse_id), parse_field(record, "weight", _parse_weight)
        keys = {field: name_key(field) for field in record}
        sheet = {SHEET_FIELDS[key]: record[field] for field, key in keys.items() if key in SHEET_FIELDS}
        if "variable" in record and "correct" in record:
            found = Reading([Label(id_, *self._read_feedback(record), weight, sent)])
            try:
                parse_field(record, "chance", lambda cell: parse_chance(cell, "point"))
            except BadField as problem:  # the monitor has no use for it
                found.problems.append(str(problem))
        else:
            found = self._read_fields(
                Label(id_, "", None, None, weight, sent), record, keys, on_sheet=is_from_sheet(sheet.values())
            )
        if parse_field(sheet, REVIEW_WEIGHT, _parse_weight) == 0:  # chosen, so it says nothing of a random label
            found.labels = [label._replace(weight=0.0) for label in found.labels if label.value is not None]
        elif weight == 0:
            found.labels = [label._replace(value=None) for label in found.labels]
        return found

    def withdrawals(self, id_: str, deleted: dict[str, Any]) -> list[Label]:
        """For a row that was deleted: of its variable if it was feedback, and otherwise of all."""
        named = name_key(deleted["variable"]) if isinstance(deleted.get("variable"), str) else ""
        known = [self._fields.get(named, [])] if named else self._fields.values()
        return [Label(id_, name, None) for name in dict.fromkeys(each.name for own in known for each in own)]

    def _read_fields(self, shared: Label, record: dict[str, Any], keys: dict[str, str], *, on_sheet: bool) -> Reading:
        found, named = Reading(), {field: self._fields[key] for field, key in keys.items() if key in self._fields}
        if not named:
            raise BadCell("no field is a variable of the bundle")
        found.strays = any(key not in ("id", "weight", *SHEET_FIELDS) for f, key in keys.items() if f not in named)
        for name, known in named.items():
            cell = record[name]
            if cell in UNAVAILABLE[:1] or (on_sheet and (cell is None or not name_key(str(cell)))):
                continue  # unchanged, or not filled in
            try:
                variable, value = _meaning(known, cell)
                found.labels.append(shared._replace(variable=variable, value=value))
                continue
            except OffList:
                text = (parse_text(cell) or "").strip()
                if known[0].variable.binary or len(text) > MOST_CLASS_CHARACTERS:
                    found.problems.append(f"the field {name!r} is not a label of {known[0].name}")
                else:
                    found.labels.append(shared._replace(variable=known[0].name, value=text))
                    found.problems.append(f"{known[0].name} is {text!r}, a class that the bundle lacks")
            except BadCell as problem:
                found.problems.append(str(BadField(name, problem.in_record)))
            found.unusable.append((shared.id, known[0].name))
        return found

    def _read_feedback(self, record: dict[str, Any]) -> tuple[str, str | None, bool | None]:
        for schema, parser in self._feedback:
            with suppress(BadCell):
                return _judged(record, schema, parser)
        return _judged(record, *self._feedback[0])  # so that the newest says what is wrong


def _meaning(known: list[_Known], cell: Any) -> tuple[str, str | None]:
    """The variable and its class."""
    (name, variable, parser), *older = known
    try:
        return name, None if (code := parser(cell)) == UNKNOWN else variable.outcomes[code]
    except OffList:
        if not older:
            raise
    return _meaning(older, cell)


def _judged(record: dict[str, Any], schema: Schema, parser: FeedbackParser) -> tuple[str, str | None, bool | None]:
    """The variable, the answer that was shown, and whether it was right."""
    name = parse_field(record, "variable", parser.variable)
    if truth_of(parse_field(record, "correct", parse_text) or "") == UNKNOWN:
        return name, None, None
    answer = parse_field(record, "answer", lambda cell: parser.answer(name, cell))
    return name, schema.variables[name].outcomes[answer], parse_field(record, "correct", parse_correct)


def _parse_weight(cell: Any) -> float | None:
    return parse_weight(cell, "point")


def class_codes(name: str, variable: Variable, values: list[str]) -> list[int]:
    """Of stored labels. UNKNOWN for a class that the variable lacks, unless its codes have since given it a meaning."""
    codes = {outcome: code for code, outcome in enumerate(variable.outcomes)}
    if others := set(values) - codes.keys():
        parser = LabelParser(name, variable)
        for value in others:
            with suppress(BadCell):
                codes[value] = parser(value)
    return [codes.get(value, UNKNOWN) for value in values]
