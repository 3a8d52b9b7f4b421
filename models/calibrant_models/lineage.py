"""Where a bundle came from. It is no part of the id, so the same labels under another name give the same bundle."""

from collections.abc import Sequence
from datetime import UTC, datetime
from importlib import metadata
from typing import Literal

from pydantic import Field

from calibrant_models.reports.source import TableSource
from calibrant_models.stored import Stored

Use = Literal["labels", "answers", "unlabelled", "recalibration", "feedback"]


class TableRecord(Stored):
    name: str  # without its folder, which may name a person
    use: Use
    rows: int
    sha256: str | None  # None for the monitor's state, which changes while it is read

    @classmethod
    def of(cls, source: TableSource, use: Use, rows: int) -> "TableRecord":
        return cls(name=source.path.name, use=use, rows=rows, sha256=source.digest())


def _version() -> str:
    try:
        return metadata.version("calibrant")
    except metadata.PackageNotFoundError:  # a checkout that is only on the path
        return "unknown"


class Lineage(Stored):
    made: str = Field(default_factory=lambda: f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}")
    calibrant_version: str = Field(default_factory=_version)
    tables: tuple[TableRecord, ...] = ()  # its parents' too
    encoder_revision: str | None = None  # a hub model's commit, or the hash of a folder's weights
    teacher: str | None = None  # the model that answered, or the id of the bundle that it was distilled from
    parent: str | None = None  # the bundle that was recalibrated, or that learned, to make it

    def successor(self, parent: str, tables: Sequence[TableRecord]) -> "Lineage":
        inherited = {"encoder_revision": self.encoder_revision, "teacher": self.teacher}
        return Lineage(tables=(*self.tables, *tables), parent=parent, **inherited)
