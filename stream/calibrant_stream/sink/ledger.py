"""The Parquet folder, and the ledger that lets sinks write each record to it exactly once.

A file is committed by creating a marker in the ledger under the next number. That fails if the name is taken, so of
two sinks that hold the same records only one wins. The file is then moved into view; if its writer dies first,
whoever resumes the partition does that. Resuming reads only the ledger, so users may delete old files.
"""

import logging
import uuid
from datetime import UTC, datetime
from itertools import count
from pathlib import PurePosixPath
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from calibrant_models.stored import Stored, check_format
from calibrant_stream.codecs.arrow import write_parquet
from calibrant_stream.kafka.clients import StartOver
from calibrant_stream.kafka.positions import Position
from calibrant_stream.sink.stores import Store

log = logging.getLogger(__name__)
FORMAT = 2
LEDGER = ".ledger"  # no name in it ends in .parquet, so that no glob finds it
MARKERS_KEPT = 100


class Marker(Stored):
    """Those of format 1 were numbered by their first offset, and have no position."""

    format: int = FORMAT
    next_offset: int
    staged: str | None  # None where only the position has moved
    file: str | None
    position: Position | None = None


class Folder(NamedTuple):
    """Where the files with one set of columns go."""

    prefix: str  # "" for the first set, then "v2/" and so on
    columns: pa.Schema


def folder_for(store: Store, columns: pa.Schema) -> Folder:
    """The one that has these columns in some order, or else a new one."""
    for number in count(1):
        name, prefix = (f"{LEDGER}/columns-{number}", f"v{number}/") if number > 1 else (f"{LEDGER}/columns", "")
        if store.get(name) is None and store.create(name, _parquet(columns.empty_table())) and prefix:
            log.warning("The columns have changed, so records with the new ones go to the folder %s", prefix)
        if (content := store.get(name)) is None:
            raise StartOver(f"{name} has gone from the sink's folder")
        stored = pq.read_schema(pa.BufferReader(content))
        if {(each.name, each.type) for each in stored} == {(each.name, each.type) for each in columns}:
            break
    return Folder(prefix, stored)


class Ledger:
    """Of one partition of one topic."""

    def __init__(self, store: Store, topic_id: str, partition: int) -> None:
        self._store, self._name, self._partition = store, f"{topic_id[:12]}-{partition}", partition
        self._path, self._number = f"{LEDGER}/{topic_id}-{partition}", 0

    def resume(self) -> Position | None:
        """After the last committed file, which is in view when this returns."""
        if not (markers := self._names(".marker")):
            return None
        if (content := self._store.get(str(markers[-1]))) is None:
            raise StartOver(f"another sink is writing to {self._name} in this folder")
        marker = Marker.model_validate_json(content)
        check_format(markers[-1], marker.format, FORMAT)
        self._reveal(marker)
        self._number = int(markers[-1].stem) + 1 if marker.position else marker.next_offset
        return marker.position or Position(offset=marker.next_offset)

    def predecessor(self) -> Position | None:
        """Where this partition stood in the topic that the folder was last written from."""
        written = self._store.list(LEDGER)
        markers = (name for name in written if PurePosixPath(name).match(f"*-{self._partition}/*.marker"))
        if not (last := max(markers, key=written.__getitem__, default=None)):
            return None
        topic_id = PurePosixPath(last).parent.name.split("-")[0]
        position = Ledger(self._store, topic_id, self._partition).resume()
        return position and position.model_copy(update={"topic_id": topic_id})

    def commit(self, table: pa.Table | None, position: Position, prefix: str = "") -> None:
        """The rows since `resume` or the last commit, if there are any, and the position after them."""
        store, path, staged, file = self._store, f"{self._path}/{self._number:020d}.marker", None, None
        if table is not None:
            staged = f"{self._number:020d}.{uuid.uuid4().hex}.staged"
            file = f"{prefix}{datetime.now(UTC):%Y-%m-%d}/{self._name}-{self._number:012d}.parquet"
            store.put(f"{self._path}/{staged}", _parquet(table))
        marker = Marker(next_offset=position.offset, staged=staged, file=file, position=position)
        won = store.create(path, marker.model_dump_json().encode())
        markers = self._names(".marker")
        # A later marker means that this name had been pruned, or that a successor has revealed the file.
        if not won or (markers and str(markers[-1]) > path):
            if staged:
                store.delete(f"{self._path}/{staged}")
            raise StartOver(f"another sink has written to {self._name} in this folder")
        self._reveal(marker)
        # A file staged under this number or an earlier one has lost its race, or its writer.
        abandoned = [file for file in self._names(".staged") if int(file.name[:20]) <= self._number]
        for old in [*markers[:-MARKERS_KEPT], *abandoned]:
            store.delete(str(old))
        self._number += 1

    def _names(self, suffix: str) -> list[PurePosixPath]:
        return sorted(PurePosixPath(name) for name in self._store.list(self._path) if name.endswith(suffix))

    def _reveal(self, marker: Marker) -> None:
        if marker.staged and marker.file:
            self._store.move(f"{self._path}/{marker.staged}", marker.file)


def _parquet(table: pa.Table) -> bytes:
    write_parquet(content := pa.BufferOutputStream(), table.schema, [table])
    return bytes(content.getvalue())
