"""Each group's sums over the latest scoring of each report, in SQL."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import duckdb

from calibrant.analysis.aggregation.amounts import define_amounts
from calibrant.analysis.aggregation.estimates import Sums
from calibrant.analysis.aggregation.sources import Scored
from calibrant_models.errors import UserError
from calibrant_models.identity import LATEST_FIRST, NEWEST_FIRST, RANKED_VERSION
from calibrant_models.reports.source import TableSource
from calibrant_models.reports.status import STATUS_NAMES

MOST_GROUPS = 20_000
COUNT, AMOUNT = "1", "a"  # sizes: SQL for what each report stands for, beside its weight
Key = tuple[Any, ...]


class Size(NamedTuple):
    """A weighted total, with its reports' signs and without."""

    net: float
    gross: float


@dataclass(frozen=True)
class Part:
    """One group's reports from one bundle."""

    bundle: str
    reports: int
    unscored: int
    blanks: int  # reports without an amount
    scored_size: Size
    unscored_size: Size
    sums: list[Sums | None]  # for each quantity, unless the bundle lacks it or scored nothing here


@dataclass(frozen=True)
class Group:
    """Methods take the place of a quantity. A report whose bundle lacks that is unscored."""

    parts: list[Part]

    @property
    def reports(self) -> int:
        return sum(part.reports + part.unscored for part in self.parts)

    @property
    def blanks(self) -> int:
        return sum(part.blanks for part in self.parts)

    @property
    def gross(self) -> float:
        return sum(part.scored_size.gross + part.unscored_size.gross for part in self.parts)

    def sums(self, at: int) -> list[tuple[str, Sums]]:
        """Under each bundle."""
        return [(part.bundle, sums) for part in self.parts if (sums := part.sums[at])]

    def bundles(self, at: int) -> list[str]:
        return [part.bundle for part in self.parts if part.sums[at] or not part.reports]

    def scored_reports(self, at: int) -> int:
        return sum(part.reports for part in self.parts if part.sums[at])

    def scored_size(self, at: int) -> float:
        return sum(sums.w for _, sums in self.sums(at))

    def unscored_size(self, at: int) -> Size:
        sizes = [part.unscored_size for part in self.parts]
        sizes += [part.scored_size for part in self.parts if not part.sums[at]]
        return Size(sum(each.net for each in sizes), sum(each.gross for each in sizes))


def keep_latest(db: duckdb.DuckDBPyConnection, source: TableSource, scored: Scored, keys: list[str]) -> list[str]:
    """Define `latest`: each report as it now stands, with its amount `a`. Only repeated ids are sorted.

    What a later row has put right, or withdrawn, is no fault.
    """
    _check(
        db,
        source,
        "scored",
        {
            "no id, bundle or scored_at": "id NOTNULL AND bundle NOTNULL AND scored_at NOTNULL",
            f"a status that is not one of {', '.join(STATUS_NAMES)}": f"status IN {STATUS_NAMES}",
        },
    )
    db.execute("CREATE TABLE repeated AS SELECT id, count(*) - 1 AS extra FROM scored GROUP BY id HAVING count(*) > 1")
    amended = as_they_stand("scored SEMI JOIN repeated USING (id)", [*keys, "number", "written"])
    single = "SELECT * FROM scored ANTI JOIN repeated USING (id) WHERE status != 'deleted'"
    [(extra,)] = db.sql("SELECT sum(extra) FROM repeated").fetchall()
    db.execute(f"CREATE VIEW standing AS {single}" + (f" UNION ALL ({amended})" if extra else ""))
    amount = define_amounts(db, source, scored.amount) if scored.amount else "number"
    db.execute(f"CREATE VIEW latest AS SELECT * EXCLUDE (number, written), {amount} AS a FROM standing")
    _check(
        db,
        source,
        "latest",
        {
            f"no weight in {scored.weight!r}": "NOT ok OR w >= 0",
            "a probability that is missing or not in (0, 1)": "NOT ok OR sound",
            "an infinite amount": "a ISNULL OR isfinite(a)",
        },
    )
    if not extra:
        return []
    if not scored.streamed:  # a scorer's times follow its records, even after its clock has jumped
        _check_clocks(db, source)
    if scored.unordered:
        _check_ties(db, source)
    [(deleted,)] = db.sql("SELECT count(*) FROM repeated ANTI JOIN latest USING (id)").fetchall()
    note = f"Only the latest scoring of each id counts, which leaves out {extra:,} of the rows."
    return [note, *([f"Reports that were deleted count nowhere: {deleted:,}."] if deleted else [])]


def as_they_stand(rows: str, fields: list[str]) -> str:
    """A query for each report of those rows, once. A later row that lacks the weight `w` does not take it away."""
    taken = [*(f"first({name}) OVER newest AS {name}" for name in fields), "first(w IGNORE NULLS) OVER newest AS w"]
    return f"""SELECT * REPLACE ({", ".join(taken)}) FROM (SELECT * REPLACE ({RANKED_VERSION} AS version) FROM {rows})
        WINDOW newest AS (PARTITION BY id ORDER BY {NEWEST_FIRST})
        QUALIFY first(status) OVER newest != 'deleted'
            AND row_number() OVER (PARTITION BY id ORDER BY {LATEST_FIRST}) = 1"""


def _check_ties(db: duckdb.DuckDBPyConnection, source: TableSource) -> None:
    query = """SELECT id FROM (SELECT * FROM scored SEMI JOIN repeated USING (id) WHERE status != 'placeholder')
        GROUP BY id, version, scored_at HAVING count(*) > 1 LIMIT 1"""
    for (id_,) in fetch_rows(db, query):
        raise UserError(
            f"{source.path}: a backfill has the report {id_!r} more than once, and its rows have no order. Keep each "
            "id's latest row before the backfill, or train with a `version` column that tells them apart."
        )


def _check_clocks(db: duckdb.DuckDBPyConnection, source: TableSource) -> None:
    query = """SELECT id, max(scored_at) FROM scored SEMI JOIN repeated USING (id) GROUP BY id, version
        HAVING max(scored_at) > now() + INTERVAL 2 DAY AND min(scored_at) <= now() LIMIT 1"""
    for id_, time in fetch_rows(db, query):
        raise UserError(
            f"{source.path}: the report {id_!r} was scored twice, once by a clock that said {time:%Y-%m-%d}, so "
            "which came later is not known. Score that file again, and any amendments after it."
        )


def _check(db: duckdb.DuckDBPyConnection, source: TableSource, view: str, needs: dict[str, str]) -> None:
    """`needs` has a condition for each fault that it rules out."""
    met = f"[{', '.join(f'coalesce({need}, false)' for need in needs.values())}]"
    for id_, each in fetch_rows(db, f"SELECT id, {met} AS met FROM {view} WHERE false IN met LIMIT 1"):
        problem = list(needs)[each.index(False)]
        raise UserError(f"{source.path}: the report {id_!r} has {problem}. Score it again from a complete table.")


def sum_groups(db: duckdb.DuckDBPyConnection, keys: list[str], quantities: int, size: str) -> dict[Key, Group]:
    wv = "w * {p} * (1 - {p})"
    terms = ("w * {p}", f"w * {wv}", wv, wv + " * ln({p} / (1 - {p}))", wv + " * {p}")
    sums = [f"sum({term.format(p=f'p{at}')})" for at in range(quantities) for term in terms]
    grouping = ", ".join([*keys, "bundle"])
    query = (
        f"SELECT {grouping}, count(*) FILTER (ok), count(*) FILTER (NOT ok), count(*) FILTER (blank), "
        f"sum(w), sum(abs(w)), sum(least(w, 0)), sum(missed), sum(abs(missed)), {', '.join(sums)} "
        # A FILTER on each sum costs far more. Only an unscored report can lack its weight.
        f"FROM (SELECT * REPLACE (CASE WHEN ok THEN w::DOUBLE * coalesce({size}, 0) END AS w), "
        f"CASE WHEN NOT ok THEN coalesce(w, 1)::DOUBLE * {size} END AS missed, {size} ISNULL AS blank FROM latest) "
        f"GROUP BY {grouping} ORDER BY {', '.join([*keys, 'min(scored_at)'])}"
    )
    if keys and len(db.sql(f"SELECT DISTINCT {', '.join(keys)} FROM latest LIMIT {MOST_GROUPS + 1}")) > MOST_GROUPS:
        raise UserError(f"--by makes more than {MOST_GROUPS:,} groups. Group by fewer or coarser columns.")
    groups: dict[Key, Group] = {}
    for row in fetch_rows(db, query):
        bundle, reports, unscored, blanks, w, gross, negative, missed, missed_gross, *rest = row[len(keys) :]
        each = [rest[at : at + len(terms)] for at in range(0, len(rest), len(terms))]
        found = [None if own[0] is None else Sums(w, negative, *own) for own in each]
        sizes = Size(w or 0.0, gross or 0.0), Size(missed or 0.0, missed_gross or 0.0)
        part = Part(bundle, reports, unscored, blanks, *sizes, found)
        groups.setdefault(row[: len(keys)], Group([])).parts.append(part)
    return groups


def unevenness(db: duckdb.DuckDBPyConnection) -> float:
    """From 0 if all amounts are alike to 1 if a few make up the whole: 1 − the effective share of the reports."""
    query = "SELECT 1 - sum(w * abs(a)) ^ 2 / nullif(sum(w) * sum(w * a * a), 0) FROM latest WHERE ok AND a NOTNULL"
    [(share,)] = fetch_rows(db, query)
    return float(max(share or 0, 0))


def fetch_rows(db: duckdb.DuckDBPyConnection, query: str) -> list[Key]:
    """Through Arrow, which gives times their zone without a further library."""
    return list(zip(*(column.to_pylist() for column in db.sql(query).to_arrow_table().columns), strict=True))
