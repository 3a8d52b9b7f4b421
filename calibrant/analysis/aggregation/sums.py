"""Each group's sums over the latest scoring of each report, in SQL."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import duckdb

from calibrant.analysis.aggregation.estimates import Sums
from calibrant.analysis.aggregation.sources import Scored
from calibrant_models.errors import UserError
from calibrant_models.reports.source import TableSource
from calibrant_models.reports.status import STATUS_NAMES

MOST_GROUPS = 20_000
Key = tuple[Any, ...]


@dataclass(frozen=True)
class Part:
    """One group's reports from one bundle."""

    bundle: str
    reports: int
    unscored: int
    sums: list[Sums]  # one for each quantity


def keep_latest(db: duckdb.DuckDBPyConnection, source: TableSource, scored: Scored) -> list[str]:
    """Define `latest`: each id's current scoring, in the order of `amendments`. Only repeated ids are sorted."""
    _check(db, source, scored)
    db.execute("CREATE TABLE repeated AS SELECT id, count(*) - 1 AS extra FROM scored GROUP BY id HAVING count(*) > 1")
    db.execute(
        """CREATE VIEW latest AS
        SELECT * FROM scored ANTI JOIN repeated USING (id)
        UNION ALL
        SELECT * FROM scored SEMI JOIN repeated USING (id)
        QUALIFY row_number() OVER (
            PARTITION BY id ORDER BY status = 'placeholder', version DESC NULLS LAST, scored_at DESC
        ) = 1"""
    )
    if not (source.path / ".ledger").is_dir():  # a scorer's times follow its records, even after its clock has jumped
        _check_clocks(db, source)
    if scored.unordered:
        _check_ties(db, source)
    [(extra,)] = db.sql("SELECT sum(extra) FROM repeated").fetchall()
    return [f"Only the latest scoring of each id counts, which leaves out {extra:,} of the rows."] if extra else []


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


def _check(db: duckdb.DuckDBPyConnection, source: TableSource, scored: Scored) -> None:
    needs = {
        "no id, bundle or scored_at": "id NOTNULL AND bundle NOTNULL AND scored_at NOTNULL",
        f"a status that is not one of {', '.join(STATUS_NAMES)}": f"status IN {STATUS_NAMES}",
        f"no weight in {scored.weight!r}": "NOT ok OR w >= 0",
        "a probability that is missing or not in (0, 1)": "NOT ok OR sound",
    }
    met = f"[{', '.join(f'coalesce({need}, false)' for need in needs.values())}]"
    for id_, each in fetch_rows(db, f"SELECT id, {met} AS met FROM scored WHERE false IN met LIMIT 1"):
        problem = list(needs)[each.index(False)]
        raise UserError(f"{source.path}: the report {id_!r} has {problem}. Score it again from a complete table.")


def sum_groups(db: duckdb.DuckDBPyConnection, keys: list[str], quantities: int) -> dict[Key, list[Part]]:
    terms = ("w * {p}", "w * w * {p} * (1 - {p})", "w * {p} * (1 - {p})", "w * {p} * (1 - {p}) * ln({p} / (1 - {p}))")
    sums = [f"sum({term.format(p=f'p{at}')})" for at in range(quantities) for term in terms]
    grouping = ", ".join([*keys, "bundle"])
    query = (
        f"SELECT {grouping}, count(*) FILTER (ok), count(*) FILTER (NOT ok), sum(w), {', '.join(sums)} "
        "FROM (SELECT * REPLACE (CASE WHEN ok THEN w END AS w) FROM latest) "  # a FILTER on each sum costs far more
        f"GROUP BY {grouping} ORDER BY {', '.join([*keys, 'min(scored_at)'])}"
    )
    if keys and len(db.sql(f"SELECT DISTINCT {', '.join(keys)} FROM latest LIMIT {MOST_GROUPS + 1}")) > MOST_GROUPS:
        raise UserError(f"--by makes more than {MOST_GROUPS:,} groups. Group by fewer or coarser columns.")
    groups = defaultdict(list)
    for row in fetch_rows(db, query):
        bundle, reports, unscored, w, *rest = row[len(keys) :]
        each = [Sums(w, *rest[at : at + len(terms)]) for at in range(0, len(rest), len(terms))]
        groups[row[: len(keys)]].append(Part(bundle, reports, unscored, each))
    return groups


def fetch_rows(db: duckdb.DuckDBPyConnection, query: str) -> list[Key]:
    """Through Arrow, which gives times their zone without a further library."""
    return list(zip(*(column.to_pylist() for column in db.sql(query).to_arrow_table().columns), strict=True))
