"""Finding the scored Parquet files and their cards, even in a folder that is being compacted."""

import tempfile
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from calibrant.tables.parquet import parquet_files
from calibrant.tables.remote import mirror
from calibrant_models.card import BACKFILL_CARD
from calibrant_models.errors import UserError
from calibrant_models.reports.source import TableSource
from calibrant_stream.sink.folder import CARDS, LEDGER, whole_listing
from calibrant_stream.sink.stores import DiskStore

T = TypeVar("T")
NOT_SCORED = "Give a file that `calibrant score` wrote, or the sink's folder."


def read_steadily(source: TableSource, read: Callable[[TableSource, list[Path]], T]) -> T:
    """`read` gets the source's Parquet files, if it has any. If one goes meanwhile, it reads a copy instead."""
    if not (path := source.path).is_dir():
        return read(source, [path] if path.suffix.lower() == ".parquet" and path.is_file() else [])
    if not (files := list(map(Path, whole_listing(lambda: list(map(str, parquet_files(path))))))):
        raise UserError(f"{path} holds no Parquet files. {NOT_SCORED}")
    try:
        result = read(source, files)
        if all(map(Path.exists, files)):
            return result
    except Exception:  # each library has its own way to miss a file
        if all(map(Path.exists, files)):
            raise
    with tempfile.TemporaryDirectory(prefix="calibrant-") as scratch:
        mirror(DiskStore(path), copy := Path(scratch) / "scored")
        for sink in sinks_above([path]):
            mirror(DiskStore(sink / CARDS), copy / CARDS)
        return read(replace(source, path=copy), parquet_files(copy))


def sinks_above(folders: Iterable[Path]) -> list[Path]:
    """The sinks' folders that these are, or are days of. Release 0.2.0 put some days a level further down."""
    near = {folder.resolve() for folder in set(folders)}
    for _ in range(2):
        near |= {folder.parent for folder in near}
    return sorted(folder for folder in near if (folder / LEDGER).is_dir())


def cards_in(sink: Path, bundles: Iterable[str]) -> list[Path]:
    return [path for bundle in sorted(bundles) if (path := sink / CARDS / f"{bundle}.json").is_file()]


def backfill_cards(path: Path) -> list[Path]:
    return [each for each in sorted(path.rglob(f"{BACKFILL_CARD}/part-*")) if each.stat().st_size]
