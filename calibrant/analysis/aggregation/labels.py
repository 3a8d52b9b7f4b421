"""Joining a labelled sample to the scored reports."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import duckdb
import numpy as np
import pyarrow as pa

from calibrant.analysis.aggregation.estimates import ScoredRows
from calibrant.analysis.aggregation.sources import Scored
from calibrant.analysis.aggregation.sums import COUNT, Key
from calibrant_models.errors import UserError
from calibrant_models.identity import name_key
from calibrant_models.outcomes import UNKNOWN
from calibrant_models.reports.labelled import read_labelled
from calibrant_models.reports.parser import version_of
from calibrant_models.reports.reports import ReportTable
from calibrant_models.reports.source import TableSource
from calibrant_models.schema import Schema, Variable

CELLS_A_BATCH = 500_000


class JoinedLabels:
    """Groups are numbered in the order of `groups`."""

    def __init__(
        self,
        db: duckdb.DuckDBPyConnection,
        scored: Scored,
        groups: Sequence[Key],
        key_types: Sequence[pa.DataType],
        source: TableSource,
    ) -> None:
        if scored.weights and not scored.cards:
            raise UserError(
                f"Only the bundle can say how to read {source.path}, as the files have left their sink's folder. "
                "Give it as --bundle."
            )
        schema = _label_schema(scored)
        table = ReportTable(source, schema.columns, version_of(schema.columns), need_text=False, need_time=False)
        table.require_ids()
        if scored.numbered_tables > 1:
            raise UserError(f"{source.path} cannot be joined to files whose ids are row numbers. Aggregate each apart.")
        data = read_labelled(table, schema).each_id_once()
        rows = np.flatnonzero((data.weights > 0) & (data.labels >= 0).any(axis=1))
        self._db, self._codes = db, np.vstack([data.labels[rows], np.full(len(schema.variables), UNKNOWN)])
        self._places = [data.variables.index(each.variable) for each in scored.quantities]
        self._wanted = [_code(schema.variables[each.variable], each.outcome) for each in scored.quantities]
        db.register("labelled", pa.table({"id": data.reports.fields["id"].take(rows), "label": np.arange(len(rows))}))
        keys = {f"k{at}": pa.array(each, key_types[at]) for at, each in enumerate(zip(*groups, strict=True))}
        db.register("groups", pa.table({"number": np.arange(len(groups)), **keys}))
        same = " AND ".join(["true", *(f"latest.{k} IS NOT DISTINCT FROM groups.{k}" for k in keys)])
        self._joined = f"latest JOIN groups ON {same} LEFT JOIN labelled USING (id) WHERE ok AND w > 0"
        self._samples: dict[str, ScoredRows] = {}
        if not (matched := len((sample := self.sample(COUNT)).w)):
            raise UserError(f"No id in {source.path} is that of a scored report. Check --id-column.")
        self.counts = np.zeros((len(groups), len(scored.quantities)), np.int64)
        np.add.at(self.counts, sample.groups, ~np.isnan(sample.p + sample.y))
        self.notes = [
            *data.notes,
            f"{matched:,} of {len(rows):,} labelled reports match a scored one, and correct the rates.",
        ]

    def sample(self, size: str) -> ScoredRows:
        if size not in self._samples:
            self._samples[size] = self._rows(self._query(size, "label NOTNULL").to_arrow_table())
        return self._samples[size]

    def every(self, size: str) -> Iterator[ScoredRows]:
        return map(self._rows, self._query(size, "true").to_arrow_reader(CELLS_A_BATCH // len(self._places) + 1))

    def _query(self, size: str, condition: str) -> duckdb.DuckDBPyRelation:
        p = ", ".join(f"p{at}::DOUBLE" for at in range(len(self._places)))
        columns = f"number, (w * coalesce({size}, 0))::DOUBLE, coalesce(label, -1), {p}"
        return self._db.sql(f"SELECT {columns} FROM {self._joined} AND {condition}")

    def _rows(self, found: pa.Table | pa.RecordBatch) -> ScoredRows:
        groups, w, labels, *p = (np.array(column.to_numpy(zero_copy_only=False)) for column in found.columns)
        codes = self._codes[labels][:, self._places]
        return ScoredRows(groups, w, np.column_stack(p), np.where(codes >= 0, codes == self._wanted, np.nan))


def _code(variable: Variable, outcome: str | None) -> int:
    keys, key = list(map(name_key, variable.outcomes)), name_key(outcome or "yes")
    return keys.index(key) if key in keys else UNKNOWN


def _joined(one: Variable, other: Variable) -> Variable:
    """Of two bundles, so that a label may be a class of either. Lists grow, so the longer says what a code means."""
    shorter, longer = sorted((one, other), key=lambda variable: variable.width)
    if shorter.binary != longer.binary:
        return longer
    classes = {name_key(each): each for each in (*shorter.classes, *longer.classes)}
    taken = set(map(name_key, [*longer.classes, *longer.codes]))
    codes = {
        code: classes.get(name_key(means), means)
        for code, means in shorter.codes.items()
        if name_key(code) not in taken
    }
    return longer.model_copy(update={"classes": tuple(classes.values()), "codes": codes | longer.codes})


def _label_schema(scored: Scored) -> Schema:
    """The bundle's own, with its label columns and codes; failing that, what the columns' names tell."""
    if specs := [card.spec for card in scored.cards.values()]:
        variables: dict[str, Variable] = {}
        for name, variable in (each for spec in specs for each in spec.variables.items()):
            variables[name] = _joined(variables[name], variable) if name in variables else variable
        return Schema(columns=specs[0].columns, variables=variables)
    classes: dict[str, list[str]] = defaultdict(list)
    for quantity in scored.quantities:
        classes[quantity.variable] += filter(None, [quantity.outcome])
    return Schema(
        variables={n: Variable(kind="choice" if c else "binary", classes=tuple(c)) for n, c in classes.items()}
    )
