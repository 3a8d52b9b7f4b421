"""Merging a day's many files into few, beside running sinks.

The merged files appear whole before any of their sources goes, so no row is ever missing. Meanwhile rows are there
twice, as they are after a kill. The next merge of that day drops the copies, and so needs no record of the last.
"""

import re
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from calibrant_kernels.arrays import Bools
from calibrant_models.card import Footer, read_card, read_footer
from calibrant_models.errors import UserError
from calibrant_models.reports.cells import plain_id
from calibrant_stream.sink.folder import LEDGER, file_content, keep_card
from calibrant_stream.sink.stores import Store

STAGED = f"{LEDGER}/merging"
OWN_FILE = re.compile(r"(?P<day>\d{4}-\d\d-\d\d)/(?:merged-(?P<merge>[0-9a-f]+)-\d+|[0-9a-f]{12}(?:-\d+)+)\.parquet")
MOST_CELLS = 16_000_000  # in a merged file, which is built in memory
MOST_PIECES = 64  # that are held apart, as each costs as much memory as hundreds of rows
AT_A_TIME = 4  # files that are read or deleted
Edit = Callable[[pa.Table], pa.Table]


class Overtaken(UserError):
    def __init__(self) -> None:
        super().__init__("Something else is moving this folder's files. Nothing is lost. Run one compact at a time.")


class File(NamedTuple):
    name: str
    table: pa.Table
    footer: Footer


def files_by_day(store: Store) -> dict[str, list[str]]:
    """Those that sinks and merges wrote. Any other file is left alone."""
    days = defaultdict(list)
    for found in filter(None, map(OWN_FILE.fullmatch, sorted(store.list("")))):
        days[found["day"]].append(found[0])
    return days


def is_due(names: Sequence[str], *, finished: bool) -> bool:
    """Of a day's files. Unless they are all of one merge, any that is merged may repeat the rows of others."""
    merges = set(map(_merge_of, names))
    return finished if merges == {None} else len(merges) > 1


def stop_other_merges(store: Store) -> None:
    """One that was killed has left its staged files, and one that is running gives up when it misses them."""
    for name in store.list(STAGED):
        store.delete(name)


def read_files(store: Store, names: Sequence[str], columns: Sequence[str] | None = None) -> Iterator[File]:
    """With those of the columns that each has, or all."""

    def read(name: str) -> File:
        if (content := store.get(name)) is None:
            raise Overtaken
        try:
            file = pq.ParquetFile(pa.BufferReader(content), pre_buffer=False)
            table = file.read(columns, use_threads=False).replace_schema_metadata()
        except (pa.ArrowException, OSError) as error:
            raise UserError(f"{name} is not a whole Parquet file: {error}. Move it out of the folder.") from None
        if (footer := read_footer(file.metadata.metadata, name)).format == 1:  # it kept the id 12.0 apart from 12
            table = table.set_column(0, "id", pa.array(map(plain_id, table["id"].to_pylist()), pa.string()))
        return File(name, table, footer)

    with ThreadPoolExecutor(AT_A_TIME) as pool:
        for start in range(0, len(names), AT_A_TIME):
            yield from pool.map(read, names[start : start + AT_A_TIME])


def merge_day(store: Store, day: str, names: Sequence[str], edit: Edit = lambda table: table) -> None:
    """Replace these files by ones that have each of their rows once, as `edit` leaves them."""
    merge, targets = uuid.uuid4().hex[:12], {}
    for number, content in enumerate(_merged(store, names, edit)):
        targets[staged := f"{STAGED}/{merge}-{number}.staged"] = f"{day}/merged-{merge}-{number}.parquet"
        store.put(staged, content)
    if not store.list(day).keys() >= set(names):  # or rows that another run has erased would come back
        raise Overtaken
    for staged, target in targets.items():
        store.move(staged, target)
    if not store.list(day).keys() >= set(targets.values()):
        raise Overtaken
    with ThreadPoolExecutor(AT_A_TIME) as pool:
        list(pool.map(store.delete, names))


@dataclass
class _Merging:
    """What will be the next file with one set of columns."""

    pieces: list[pa.Table] = field(default_factory=list)
    joined: list[pa.Table] = field(default_factory=list)
    weights: dict[str, str | None] = field(default_factory=dict)
    rows: int = 0

    def add(self, table: pa.Table, footer: Footer) -> None:
        self.pieces.append(table)
        self.weights |= footer.weights
        self.rows += len(table)
        if len(self.pieces) == MOST_PIECES:
            self.joined.append(pa.concat_tables(self.pieces).combine_chunks())
            self.pieces = []

    def content(self, edit: Edit) -> bytes:
        return file_content(edit(pa.concat_tables(self.joined + self.pieces)), self.weights)


def _merged(store: Store, names: Sequence[str], edit: Edit) -> Iterator[bytes]:
    merging: dict[str, _Merging] = defaultdict(_Merging)
    cards: set[bytes] = set()
    earlier = _MergedRows()
    for name, table, footer in read_files(store, sorted(names, key=lambda name: not _merge_of(name))):
        for card in set(footer.cards) - cards:  # earlier releases put them in every file
            keep_card(store, read_card(card, name))
            cards.add(card)
        if not (new := earlier.lacks(table)).all():
            table = table.filter(new)
        if _merge_of(name):
            earlier.add(table)
        merging[columns := str(table.schema.types) + str(table.column_names)].add(table, footer)
        if merging[columns].rows * len(table.flatten().columns) >= MOST_CELLS:
            yield merging.pop(columns).content(edit)
    yield from (each.content(edit) for each in merging.values())


class _MergedRows:
    """Only a merge copies rows. A record is known by its id and `scored_at`, as no scorer gives a time twice."""

    def __init__(self) -> None:
        self._keys = np.empty(0, "S16")

    def add(self, table: pa.Table) -> None:
        self._keys = np.sort(np.concatenate([self._keys, self._keys_of(table)]), kind="stable")

    def lacks(self, table: pa.Table) -> Bools:
        if not len(self._keys):
            return np.ones(len(table), bool)
        keys = self._keys_of(table)
        return np.asarray(self._keys.take(np.searchsorted(self._keys, keys), mode="clip") != keys)

    @staticmethod
    def _keys_of(table: pa.Table) -> np.ndarray[tuple[int], np.dtype[np.bytes_]]:
        ids = np.fromiter(map(hash, table["id"].to_pylist()), np.int64)
        return np.column_stack([table["scored_at"].cast(pa.int64()).to_numpy(), ids]).view("S16").ravel()


def _merge_of(name: str) -> str | None:
    return found["merge"] if (found := OWN_FILE.fullmatch(name)) else None
