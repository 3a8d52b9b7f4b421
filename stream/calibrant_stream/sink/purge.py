"""Erasing the rows of deleted reports from the sink's folder.

A deletion's own row is what keeps the others from counting. So it goes last, once a second search finds none of them.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from calibrant_kernels.arrays import Floats
from calibrant_models.progress import Progress
from calibrant_models.reports.parser import VERSION
from calibrant_stream.sink.compaction import OWN_FILE, files_by_day, merge_day, read_files, stop_other_merges
from calibrant_stream.sink.folder import is_parquet
from calibrant_stream.sink.stores import Store


class Rank(NamedTuple):
    """Of a row among its report's, as in `identity.py`."""

    version: float  # NaN from a bundle that has no versions
    scored_at: int


@dataclass
class _Deletion:
    """A report's latest, which withdraws the rows that rank below it."""

    rank: Rank
    day: str
    withdrawn: list[str] = field(default_factory=list)  # the day of each such row


def purge(store: Store, progress: Progress) -> tuple[int, list[str]]:
    """Gives the number of reports of which something was erased, and the files of others that still hold such rows."""
    days, first = _search(store)
    erasing = {id_: each for id_, each in first.items() if each.withdrawn}
    # The latest day first, so that a deletion has its version before the rows go that it took that from.
    touched = sorted({day for each in erasing.values() for day in (each.day, *each.withdrawn)}, reverse=True)
    for done, day in enumerate(touched, 1):
        merge_day(store, day, days[day], partial(_without_withdrawn, erasing))
        progress("Erasing", done, len(touched))
    days, second = _search(store) if first else (days, {})
    others = _in_other_files(store, pa.array(second, pa.string())) if second else {}
    needed = set().union(*others.values())
    # A deletion that has a version stays, so that an older version that comes late still does not count.
    spent = {
        id_: each
        for id_, each in second.items()
        if id_ in first
        and id_ not in needed
        and each.rank == first[id_].rank
        and not each.withdrawn
        and each.rank.version == -math.inf
    }
    for day in sorted({each.day for each in spent.values()}):
        merge_day(store, day, days[day], partial(_without_deletions, spent))
    return len(erasing.keys() | spent.keys()), list(others)


def _in_other_files(store: Store, ids: pa.Array) -> dict[str, set[str]]:
    """`aggregate` also reads the files that someone has added to the folder, and those are not ours to change."""
    names = [name for name in store.list("") if is_parquet(PurePosixPath(name)) and not OWN_FILE.fullmatch(name)]
    tables = ((file.name, file.table) for file in read_files(store, names, ["id"]) if file.table.column_names)
    found = {name: pc.filter(ids, pc.is_in(ids, table["id"].cast(pa.string()))) for name, table in tables}
    return {name: set(own.to_pylist()) for name, own in found.items() if len(own)}


def _search(store: Store) -> tuple[dict[str, list[str]], dict[str, _Deletion]]:
    stop_other_merges(store)
    days = files_by_day(store)
    deleted: dict[str, tuple[int, str]] = {}
    for day, names in days.items():
        for file in read_files(store, names, ["id", "scored_at", "status"]):
            for _, id_, rank in _ranked(file.table, pc.equal(file.table["status"], "deleted")):
                deleted[id_] = max(deleted.get(id_, (0, "")), (rank.scored_at, day))
    rows, ids = defaultdict(list), pa.array(deleted, pa.string())
    for day, names in days.items() if deleted else ():
        for file in read_files(store, names, ["id", "scored_at", VERSION]):
            for _, id_, rank in _ranked(file.table, pc.is_in(file.table["id"], ids)):
                rows[id_].append((rank, day))
    found = {}
    for id_, (time, day) in deleted.items():
        rank = Rank(
            np.fmax.reduce([each.version for each, _ in rows[id_] if each.scored_at <= time], initial=-np.inf), time
        )
        found[id_] = _Deletion(rank, day, [where for each, where in rows[id_] if _is_below(each, rank)])
    return days, found


def _without_withdrawn(deletions: dict[str, _Deletion], table: pa.Table) -> pa.Table:
    kept, versions = np.ones(len(table), bool), _versions(table)
    for row, id_, rank in _ranked(table, pc.is_in(table["id"], pa.array(deletions, pa.string()))):
        kept[row] = not _is_below(rank, deletion := deletions[id_].rank)
        if rank.scored_at == deletion.scored_at:
            versions[row] = deletion.version
    if VERSION in table.column_names:
        column = pa.array(versions, mask=np.isinf(versions))
        table = table.set_column(table.column_names.index(VERSION), VERSION, column)
    return table.filter(kept)


def _without_deletions(deletions: dict[str, _Deletion], table: pa.Table) -> pa.Table:
    kept = np.ones(len(table), bool)
    for row, id_, rank in _ranked(table, pc.is_in(table["id"], pa.array(deletions, pa.string()))):
        kept[row] = rank.scored_at != deletions[id_].rank.scored_at
    return table.filter(kept)


def _is_below(row: Rank, deletion: Rank) -> bool:
    if math.isnan(row.version):
        return row.scored_at < deletion.scored_at
    return row.scored_at != deletion.scored_at and row < deletion


def _ranked(table: pa.Table, chosen: pa.ChunkedArray) -> list[tuple[int, str, Rank]]:
    """Each chosen row's place, id and rank."""
    rows = np.flatnonzero(chosen.to_numpy())
    ranks = map(Rank, _versions(table)[rows].tolist(), table["scored_at"].take(rows).cast(pa.int64()).to_pylist())
    return list(zip(rows.tolist(), table["id"].take(rows).to_pylist(), ranks, strict=True))


def _versions(table: pa.Table) -> Floats:
    if VERSION not in table.column_names:
        return np.full(len(table), np.nan)
    return np.array(table[VERSION].fill_null(-np.inf).to_numpy())
