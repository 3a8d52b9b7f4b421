"""Scoring a file of any size: in flat memory, in input order, and resuming after an interruption.

Each scored piece is kept in a hidden folder beside the output until all can be joined.
"""

import shutil
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
from pyarrow import feather

from calibrant_models.card import parquet_metadata
from calibrant_models.files import atomic_file, lock_or_refuse
from calibrant_models.progress import Progress, silent
from calibrant_models.scoring import CLOCK, Model
from calibrant_models.status import STATUS_NAMES
from calibrant_models.tables.reader import CHUNK_ROWS
from calibrant_models.tables.reports import Reports, ReportTable
from calibrant_models.tables.source import TableSource
from calibrant_models.tables.writer import check_writable, write_table

PIECES_IN_FLIGHT = 2  # one is tokenized or written while the other is encoded


@dataclass(frozen=True)
class ScoreSummary:
    rows: int
    statuses: Counter[str]
    truncated: int
    resumed: int
    notes: list[str]


def score_file(
    model: Model, source: TableSource, out: Path, *, raw: bool = False, progress: Progress = silent
) -> ScoreSummary:
    check_writable(out)
    table = ReportTable(source, model.bundle.schema.columns, model.bundle.kept)
    sizes = [len(reports.texts) for reports in table]  # a bad cell stops the run now, not hours into it
    check_writable(out, sum(sizes))
    folder, stat = out.with_name(f".{out.name}.partial"), source.path.stat()
    with lock_or_refuse(folder / "lock", f"Another run is writing {out}. Wait for it, or choose another --out."):
        _forget_other_jobs(folder, repr((model.card.key, raw, source, stat.st_size, stat.st_mtime_ns, CHUNK_ROWS)))
        paths = [folder / f"{number}.arrow" for number in range(len(sizes))]
        resumed = done = sum(size for size, path in zip(sizes, paths, strict=True) if path.exists())
        progress("Scoring", done, sum(sizes))
        for rows in _score_missing(model, table, paths, raw):
            done += rows
            progress("Scoring", done, sum(sizes))
        statuses = Counter(dict.fromkeys(STATUS_NAMES, 0))
        truncated: Counter[bool] = Counter()

        def pieces() -> Iterator[pa.Table]:
            for path in paths:
                piece = feather.read_table(path, memory_map=False)
                statuses.update(piece["status"].to_pylist())
                truncated.update(piece["truncated"].to_pylist())
                yield piece

        columns = model.card.raw_columns if raw else model.card.columns
        write_table(out, columns.with_metadata(parquet_metadata([model.card])), pieces())
        model.card.remember()
        shutil.rmtree(folder)
    return ScoreSummary(sum(sizes), statuses, truncated[True], resumed, table.notes)


def _forget_other_jobs(folder: Path, job: str) -> None:
    marker = folder / "job"
    if not marker.exists() or marker.read_text("utf-8") != job:
        for piece in folder.glob("*.arrow"):
            piece.unlink()
        marker.write_text(job, "utf-8")


def _score_missing(model: Model, table: ReportTable, paths: list[Path], raw: bool) -> Iterator[int]:
    """Yields each piece's rows as it is kept. Pieces are kept in order, so that `scored_at` follows the rows."""

    def score(reports: Reports, scored_at_us: int) -> pa.Table:
        return model.score_reports(reports, scored_at_us, raw=raw)[0]

    def keep(path: Path, scored: Future[pa.Table]) -> int:
        with atomic_file(path) as scratch:
            feather.write_feather(scored.result(), scratch, compression="uncompressed")
        return len(scored.result())

    running: deque[tuple[Path, Future[pa.Table]]] = deque()
    with ThreadPoolExecutor(PIECES_IN_FLIGHT, "scoring") as pool:
        for path, reports in zip(paths, table, strict=True):
            if not path.exists():
                running.append((path, pool.submit(score, reports, CLOCK.reserve(len(reports.texts)))))
            if len(running) == PIECES_IN_FLIGHT:
                yield keep(*running.popleft())
        while running:
            yield keep(*running.popleft())
