"""The Parquet folder, and the ledger that lets sinks write each record to it exactly once.

A file is committed by linking a marker into the ledger under the next number. A link fails if its name is
taken, so of two sinks that hold the same records only one wins. The file is then renamed into view; if its
writer dies first, whoever resumes the partition does that. Resuming reads only the ledger, so users may delete
old files.
"""

import os
import uuid
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from calibrant_models.files import sync
from calibrant_models.stored import Stored, check_format
from calibrant_stream.codecs.arrow import write_parquet
from calibrant_stream.kafka.clients import StartOver
from calibrant_stream.kafka.positions import Position

FORMAT = 2
LEDGER, COLUMNS = ".ledger", "columns"  # no name in the ledger ends in .parquet, so that no glob finds it
MARKERS_KEPT = 100


class Marker(Stored):
    """Those of format 1 were numbered by their first offset, and have no position."""

    format: int = FORMAT
    next_offset: int
    staged: str | None  # None where only the position has moved
    file: str | None
    position: Position | None = None


def folder_columns(folder: Path) -> pa.Schema | None:
    path = folder / LEDGER / COLUMNS
    return pq.read_schema(path) if path.exists() else None


def claim_columns(folder: Path, columns: pa.Schema) -> pa.Schema:
    """The folder's columns: these, if it has none yet."""
    (folder / LEDGER).mkdir(parents=True, exist_ok=True)
    content = pa.BufferOutputStream()
    pq.write_table(columns.empty_table(), content)
    _create_exclusively(folder / LEDGER / COLUMNS, content.getvalue().to_pybytes())
    return folder_columns(folder)


class Ledger:
    """Of one partition of one topic."""

    def __init__(self, folder: Path, topic_id: str, partition: int) -> None:
        self._folder, self._name, self._partition = folder, f"{topic_id[:12]}-{partition}", partition
        self._path, self._number = folder / LEDGER / f"{topic_id}-{partition}", 0

    def resume(self) -> Position | None:
        """After the last committed file, which is in view when this returns."""
        self._path.mkdir(parents=True, exist_ok=True)
        if not (markers := self._markers()):
            return None
        marker = Marker.model_validate_json(markers[-1].read_bytes())
        check_format(markers[-1], marker.format, FORMAT)
        self._reveal(marker)
        self._number = int(markers[-1].stem) + 1 if marker.position else marker.next_offset
        return marker.position or Position(offset=marker.next_offset)

    def predecessor(self) -> Position | None:
        """Where this partition stood in the topic that the folder was last written from."""
        markers = self._path.parent.glob(f"*-{self._partition}/*.marker")
        if not (last := max(markers, key=lambda path: path.stat().st_mtime, default=None)):
            return None
        topic_id = last.parent.name.split("-")[0]
        position = Ledger(self._folder, topic_id, self._partition).resume()
        return position and position.model_copy(update={"topic_id": topic_id})

    def commit(self, table: pa.Table | None, position: Position) -> None:
        """The rows since `resume` or the last commit, if there are any, and the position after them."""
        path, staged, file = self._path / f"{self._number:020d}.marker", None, None
        if table is not None:
            staged = self._path / f"{path.stem}.{uuid.uuid4().hex}.staged"
            file = f"{datetime.now(UTC):%Y-%m-%d}/{self._name}-{self._number:012d}.parquet"
            try:
                write_parquet(staged, table.schema, [table])
                sync(staged)
            except BaseException:
                staged.unlink(missing_ok=True)
                raise
        marker = Marker(
            next_offset=position.offset, staged=staged.name if staged else None, file=file, position=position
        )
        won = _create_exclusively(path, marker.model_dump_json().encode())
        # A later marker means that this name had been pruned, or that a successor has revealed the file.
        if not won or (markers := self._markers())[-1] != path:
            if staged:
                staged.unlink(missing_ok=True)
            raise StartOver(f"another sink has written to {self._name} in this folder")
        self._reveal(marker)
        # A file staged under this number or an earlier one has lost its race, or its writer.
        abandoned = [file for file in self._path.glob("*.staged") if int(file.name[:20]) <= self._number]
        for old in [*markers[:-MARKERS_KEPT], *abandoned]:
            old.unlink(missing_ok=True)
        self._number += 1

    def _markers(self) -> list[Path]:
        return sorted(path for path in self._path.iterdir() if path.suffix == ".marker")

    def _reveal(self, marker: Marker) -> None:
        if marker.staged and marker.file and (staged := self._path / marker.staged).exists():
            target = self._folder / marker.file
            target.parent.mkdir(exist_ok=True)
            try:
                staged.rename(target)
            except FileNotFoundError:
                if staged.exists():  # otherwise another sink was quicker
                    raise
            for folder in (target.parent, self._folder):
                sync(folder)


def _create_exclusively(path: Path, content: bytes) -> bool:
    """Whether `path` now holds this content. It appears whole, and only if it did not exist."""
    scratch = path.with_name(f"{uuid.uuid4().hex}.tmp")
    try:
        scratch.write_bytes(content)
        sync(scratch)
        with suppress(FileExistsError):
            os.link(scratch, path)
    finally:
        scratch.unlink(missing_ok=True)
    sync(path.parent)
    return path.read_bytes() == content  # not link's own word: over NFS it can fail after it has succeeded
