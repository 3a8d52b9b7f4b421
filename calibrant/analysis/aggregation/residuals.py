"""Joining a labelled sample to its scores, to see how far off each group is."""

from collections import defaultdict

import duckdb
import numpy as np
import pyarrow as pa

from calibrant.analysis.aggregation.sources import Scored
from calibrant.analysis.aggregation.sums import Key, fetch_rows
from calibrant_kernels.arrays import Floats
from calibrant_models.errors import UserError
from calibrant_models.reports.labelled import read_labelled
from calibrant_models.reports.parser import version_of
from calibrant_models.reports.reports import ReportTable
from calibrant_models.reports.source import TableSource
from calibrant_models.schema import Schema, Variable


def label_residuals(
    db: duckdb.DuckDBPyConnection, keys: list[str], scored: Scored, source: TableSource, notes: list[str]
) -> dict[tuple[Key, int], Floats]:
    """For each group and quantity, rows of (y − p, weight)."""
    schema = _label_schema(scored)
    table = ReportTable(source, schema.columns, version_of(schema.columns), need_text=False, need_time=False)
    table.require_ids()
    if scored.numbered_tables > 1:
        raise UserError(f"{source.path} cannot be joined to files whose ids are row numbers. Aggregate each apart.")
    data = read_labelled(table, schema)
    data = data.each_id_once(np.zeros(len(data.labels), bool))
    row_of = {id_: row for row, id_ in enumerate(data.reports.ids) if data.weights[row] > 0}
    db.register("labelled", pa.table({"id": pa.array(row_of, pa.string())}))
    columns = ", ".join([*keys, "id", "w", *(f"p{at}" for at in range(len(scored.quantities)))])
    matched = fetch_rows(db, f"SELECT {columns} FROM latest SEMI JOIN labelled USING (id) WHERE ok AND w > 0")
    if not matched:
        raise UserError(f"No id in {source.path} is that of a scored report. Check --id-column.")
    notes += [
        *data.notes,
        f"{len(matched):,} of {len(row_of):,} labelled reports match a scored one, and correct the rates.",
    ]
    places = [list(schema.variables).index(quantity.variable) for quantity in scored.quantities]
    found = defaultdict(list)
    for row in matched:
        id_, w, *p = row[len(keys) :]
        for at, quantity in enumerate(scored.quantities):
            if p[at] is not None and (code := data.labels[row_of[id_], places[at]]) >= 0:
                outcome = schema.variables[quantity.variable].outcomes[code]
                found[row[: len(keys)], at].append(((outcome == (quantity.outcome or "yes")) - p[at], w))
    return {key: np.array(values) for key, values in found.items()}


def _label_schema(scored: Scored) -> Schema:
    """The bundle's own, with its label columns and codes; failing that, what the columns' names tell."""
    if specs := [card.spec for card in scored.cards.values()]:
        variables = {name: variable for spec in specs for name, variable in spec.variables.items()}
        return Schema(columns=specs[0].columns, variables=variables)
    classes: dict[str, list[str]] = defaultdict(list)
    for quantity in scored.quantities:
        classes[quantity.variable] += filter(None, [quantity.outcome])
    return Schema(
        variables={n: Variable(kind="choice" if c else "binary", classes=tuple(c)) for n, c in classes.items()}
    )
