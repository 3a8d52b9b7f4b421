"""The ledger that lets sinks write each record to their folder exactly once.

A file is committed by creating a marker in the ledger under the next number. That fails if the name is taken, so of
two sinks that hold the same records only one wins. The file is then moved into view; if its writer dies first,
whoever resumes the partition does that. Resuming reads only the ledger, so users may delete old files.
"""

import uuid
from datetime import UTC, datetime
from pathlib import PurePosixPath

from calibrant_models.stored import Stored, check_format
from calibrant_stream.kafka.clients import StartOver
from calibrant_stream.kafka.positions import Position
from calibrant_stream.sink.folder import LEDGER
from calibrant_stream.sink.stores import Store

FORMAT = 2
MARKERS_KEPT = 100


class Marker(Stored):
    """Those of format 1 were numbered by their first offset, and have no position."""

    format: int = FORMAT
    next_offset: int
    staged: str | None  # None where only the position has moved
    file: str | None
    position: Position | None = None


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

    def commit(self, content: bytes | None, position: Position) -> None:
        """A file of the rows since `resume` or the last commit, if there are any, and the position after them."""
        store, path, staged, file = self._store, f"{self._path}/{self._number:020d}.marker", None, None
        if content is not None:
            staged = f"{self._number:020d}.{uuid.uuid4().hex}.staged"
            file = f"{datetime.now(UTC):%Y-%m-%d}/{self._name}-{self._number:012d}.parquet"
            store.put(f"{self._path}/{staged}", content)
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
