"""Disjoint train, validation, calibration and test rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from calibrant_kernels.arrays import Bools, Ints
from calibrant_models.errors import UserError
from calibrant_models.identity import name_key, text_key
from calibrant_models.reports.cells import BadCell, parse_text

WANTED_CALIBRATION_ROWS = 1000
LEAST_ROWS = 20


class Part(IntEnum):
    TRAIN = 0
    VALIDATION = 1
    CALIBRATION = 2
    TEST = 3
    UNUSED = 4


SPELLINGS = {part.name.lower(): part for part in Part if part != Part.UNUSED} | {
    "training": Part.TRAIN,
    "val": Part.VALIDATION,
    "valid": Part.VALIDATION,
    "dev": Part.VALIDATION,
    "cal": Part.CALIBRATION,
}


@dataclass(frozen=True)
class Parts:
    of_row: Ints
    groups: Ints  # rows that share an id or a text share a number
    random: bool  # neither given by the user nor cut by time
    dropped: int = 0  # duplicates of rows in an earlier part of the user's own

    def rows(self, *parts: Part) -> Ints:
        return np.flatnonzero(np.isin(self.of_row, parts))

    def without_test(self) -> "Parts":
        """Its rows calibrate instead."""
        return replace(self, of_row=np.where(self.of_row == Part.TEST, Part.CALIBRATION, self.of_row))


def parse_part(cell: Any) -> Part:
    if (part := SPELLINGS.get(name_key(parse_text(cell) or ""))) is None:
        raise BadCell("is not a part. Use train, validation, calibration or test")
    return part


def duplicate_groups(ids: Sequence[str], texts: Sequence[str]) -> Ints:
    """`texts` are normalised."""
    rows = np.arange(len(ids))
    twins = []
    for keys in (ids, [text_key(text) or row for row, text in enumerate(texts)]):
        first: dict[object, int] = {}
        twins += [first.setdefault(key, row) for row, key in enumerate(keys)]
    links = sparse.coo_array((np.ones(len(twins)), (np.tile(rows, 2), twins)), shape=(len(ids), len(ids)))
    return np.asarray(connected_components(links, directed=False)[1])


def split(
    groups: Ints,
    usable: Bools,
    representative: Bools,
    seed: int,
    *,
    given: Ints | None = None,
    taught: Bools | None = None,
    times: Ints | None = None,
) -> Parts:
    """About 75/5/10/10, with more for calibration when rows are few. By `times`, the latest rows are held out.

    Rows that are not representative only ever train. Parts that `given` lacks are cut from its train rows.
    Rows that a teacher was `taught` on may validate, but neither calibrate nor test.
    """
    of_row = np.where(usable, Part.TRAIN if given is None else given, Part.UNUSED)
    of_row[usable & ~representative] = Part.TRAIN
    taught = np.zeros(len(groups), bool) if taught is None else usable & taught
    of_row[taught & (of_row != Part.VALIDATION)] = Part.TRAIN
    earliest = np.full(groups.max() + 1, Part.UNUSED)
    np.minimum.at(earliest, groups, of_row)
    leaking = usable & (of_row != earliest[groups])
    of_row[leaking] = Part.UNUSED

    pool = (of_row == Part.TRAIN) & ~np.isin(groups, groups[usable & (taught | ~representative)])
    sizes = np.bincount(groups[pool], minlength=len(earliest))
    order = np.random.default_rng(seed).permutation(len(sizes))
    if times is not None:
        began = np.full(len(sizes), np.iinfo(np.int64).max)
        np.minimum.at(began, groups[pool], times[pool])
        order = order[np.argsort(-began[order], kind="stable")]
    before = np.empty(len(sizes))
    before[order] = np.cumsum(sizes[order]) - sizes[order]

    total = int(usable.sum())
    wanted = {
        Part.TEST: 0.1 * total,
        Part.CALIBRATION: float(np.clip(WANTED_CALIBRATION_ROWS, 0.1 * total, 0.25 * total)),
        Part.VALIDATION: 0.05 * total,
    }
    wanted = {part: rows for part, rows in wanted.items() if not (of_row == part).any()}
    others = int((of_row == Part.TRAIN).sum() - pool.sum())
    scale, start = min(1.0, min(pool.sum(), 0.5 * (pool.sum() + others)) / (sum(wanted.values()) or 1)), 0.0
    for part, rows in wanted.items():
        of_row[pool & (before[groups] >= start) & (before[groups] < start + scale * rows)] = part
        start += scale * rows
    if taught.any() and not (of_row == Part.VALIDATION).any():
        spare = order[np.isin(order, groups[taught])]
        of_row[(of_row == Part.TRAIN) & np.isin(groups, spare[: len(spare) // 20 + 1])] = Part.VALIDATION
    if total < LEAST_ROWS or not all((of_row == part).any() for part in Part if part != Part.UNUSED):
        raise UserError(
            f"There are {total} usable labelled rows, of which {int(pool.sum())} may be held out. Training "
            f"needs at least {LEAST_ROWS} distinct random ones, and a few hundred to be of use."
        )
    return Parts(of_row, groups, random=given is None and times is None, dropped=int(leaking.sum()))


def group_folds(groups: Ints, folds: int, seed: int) -> Ints:
    """A fold for each row, the same for all rows of a group."""
    distinct, at = np.unique(groups, return_inverse=True)
    return np.asarray(np.random.default_rng(seed).permutation(len(distinct))[at] % folds)
