"""The Parquet folder, and the ledger that lets sinks write each record to it exactly once.

A file is committed by linking a marker into the ledger under the offset at which the file starts. A link
fails if its name is taken, so of two sinks that hold the same records only one wins. The file is then
renamed into view; if its writer dies first, whoever resumes the partition does that. Resuming reads only
the ledger, so users may delete old files.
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
from calibrant_models.tables.writer import write_parquet
from calibrant_stream.runtime.lifecycle import StartOver

FORMAT = 1
LEDGER, COLUMNS = ".ledger", "columns"  # no name in the ledger ends in .parquet, so that no glob finds it
MARKERS_KEPT = 100


class Marker(Stored):
    format: int = FORMAT
    next_offset: int
    staged: str
    file: str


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
        self._folder, self._name = folder, f"{topic_id[:12]}-{partition}"
        self._path = folder / LEDGER / f"{topic_id}-{partition}"

    def resume(self) -> int | None:
        """The offset after the last committed file, which is in view when this returns."""
        self._path.mkdir(parents=True, exist_ok=True)
        marker = None
        if markers := self._markers():
            marker = Marker.model_validate_json(markers[-1].read_bytes())
            check_format(markers[-1], marker.format, FORMAT)
            self._reveal(marker)
        return marker.next_offset if marker else None

    def commit(self, table: pa.Table, first_offset: int, next_offset: int) -> None:
        """`first_offset` is what `resume` gave, or the last commit's `next_offset`."""
        name = f"{datetime.now(UTC):%Y-%m-%d}/{self._name}-{first_offset:012d}-{next_offset - 1:012d}.parquet"
        marker = Marker(next_offset=next_offset, staged=f"{first_offset:020d}.{uuid.uuid4().hex}.staged", file=name)
        staged, path = self._path / marker.staged, self._path / f"{first_offset:020d}.marker"
        try:
            write_parquet(staged, table.schema, [table])
            sync(staged)
        except BaseException:
            staged.unlink(missing_ok=True)
            raise
        won = _create_exclusively(path, marker.model_dump_json().encode())
        # A later marker means that this name had been pruned, or that a successor has revealed the file.
        if not won or (markers := self._markers())[-1] != path:
            staged.unlink(missing_ok=True)
            raise StartOver(f"another sink has written offset {first_offset} of {self._name}")
        self._reveal(marker)
        # A file staged for this offset or an earlier one has lost its race, or its writer.
        abandoned = [file for file in self._path.glob("*.staged") if int(file.name[:20]) <= first_offset]
        for old in [*markers[:-MARKERS_KEPT], *abandoned]:
            old.unlink(missing_ok=True)

    def _markers(self) -> list[Path]:
        return sorted(path for path in self._path.iterdir() if path.suffix == ".marker")

    def _reveal(self, marker: Marker) -> None:
        staged, target = self._path / marker.staged, self._folder / marker.file
        if staged.exists():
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
