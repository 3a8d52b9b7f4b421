"""A table of a model's answers: narratives, and `v_prob` for some of the variables. Any system may have written it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from calibrant_kernels.arrays import Floats, Ints
from calibrant_models.calibration.checks import ROW_SUM_ROUNDING
from calibrant_models.card import RAW
from calibrant_models.errors import UserError
from calibrant_models.identity import fingerprints
from calibrant_models.reports.cells import BadCell, parse_number, parse_text
from calibrant_models.reports.reports import ReportTable
from calibrant_models.reports.source import TableSource
from calibrant_models.reports.table import Table
from calibrant_models.schema import Columns, Schema, Variable

LABELLED_BY = "model_labelled_by"


@dataclass(frozen=True)
class TeacherAnswers:
    teacher: str
    rows: int  # in its table
    texts: list[str]  # normalised and distinct
    fingerprints: Ints  # rising
    p: Floats  # in the layout of the logits; NaN is unknown

    def about(self, prints: Ints) -> Floats:
        """The answers on the texts that have those fingerprints."""
        at = np.minimum(np.searchsorted(self.fingerprints, prints), len(self.p) - 1)
        return np.where((self.fingerprints[at] == prints)[:, None], self.p[at], np.nan)


def read_answers(schema: Schema, source: TableSource, normalise: Callable[[str | None], str]) -> TeacherAnswers:
    """Reports are known by their text, so ids need not match those of any other table."""
    reports = _open(schema, source)
    table = reports.table
    found = {name: its for name, variable in schema.variables.items() if (its := _columns(table, name, variable))}
    if not found:
        table.require(next(iter(schema.variables)) + RAW, "Give --answers a table that `calibrant ask` wrote.")
    by = table.find(LABELLED_BY)
    chunk = table.whole([*reports.text_columns, *filter(None, [by]), *(each for own in found.values() for each in own)])
    p = np.full((len(chunk.numbers), schema.width), np.nan)
    for name, columns in found.items():
        own = np.array([chunk.parse_written(column, _parse_probability) for column in columns], np.float64).T
        if len(columns) > 1:
            total = np.nansum(own, axis=1)
            if (wrong := ~np.isnan(own).all(axis=1) & ~(abs(own.sum(axis=1) - 1) <= 5 * ROW_SUM_ROUNDING)).any():
                problem = f"is among probabilities of {name} that sum to {total[wrong][0]:.3g}. Give all, summing to 1"
                raise chunk.error(int(wrong.argmax()), columns[0], problem)
            own /= own.sum(axis=1, keepdims=True)
        p[:, schema.spans[name]] = own
    texts = list(map(normalise, reports.parser.texts(chunk)))
    if np.isnan(p).all():
        raise UserError(f"{source.path} has no answers: every probability is empty.")
    prints, first, of_row = np.unique(fingerprints(texts), return_index=True, return_inverse=True)
    latest = np.full((len(prints), schema.width), np.nan)
    for span in schema.spans.values():  # of rows with one text, the last that has an answer
        rows = np.flatnonzero(~np.isnan(p[:, span.start]))
        latest[of_row[rows], span] = p[rows, span]
    names = dict.fromkeys(filter(None, chunk.parse(by, parse_text) if by else ()))
    return TeacherAnswers(", ".join(names) or source.path.name, len(p), [texts[row] for row in first], prints, latest)


def _open(schema: Schema, source: TableSource) -> ReportTable:
    """The narrative is in the labelled tables' own columns, or else in `text`, as `ask` writes it."""
    plain = replace(source, id_columns=(), text_columns=())
    table = Table(plain, ["text", *schema.columns.text])
    if table.find("text") and not all(map(table.find, source.text_columns or schema.columns.text)):
        return ReportTable(plain, Columns(), {}, need_time=False)
    return ReportTable(replace(source, id_columns=()), schema.columns, {}, need_time=False)


def _columns(table: Table, name: str, variable: Variable) -> list[str]:
    wanted = [f"{name}{RAW}.{each}" for each in variable.classes] or [name + RAW]
    if not variable.binary and table.find(name + RAW):
        table.require(wanted[0], f"{name} needs a probability for each class.")
    if not any(map(table.find, wanted)):
        return []
    return [table.require(each, f"{name} needs a probability for each class.") for each in wanted]


def _parse_probability(cell: Any, decimal: Any) -> float | None:
    if (p := parse_number(cell, decimal)) is not None and not 0 <= p <= 1:
        raise BadCell("is not a probability. Give a number from 0 to 1, or nothing if it is unknown")
    return p
