"""Scoring a file of any size: in flat memory, in input order, and resuming after an interruption.

Each scored piece is kept in a hidden folder beside the output until all can be joined.
"""

import hashlib
import shutil
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

import numpy as np
import orjson
import pyarrow as pa
from pyarrow import feather

from calibrant.tables.writer import check_writable, write_table
from calibrant_models.card import ROWS_OF_KEY, WEIGHT_COLUMN, card_beside, may_be_weight, parquet_metadata
from calibrant_models.encoders.text.reader import MOST_FOREIGN_SHARE
from calibrant_models.files import atomic_file, lock_or_refuse, write_atomically
from calibrant_models.progress import Progress, silent
from calibrant_models.reports.reports import ReportTable
from calibrant_models.reports.source import TableSource
from calibrant_models.reports.status import STATUS_NAMES, Status
from calibrant_models.scoring.model import Model
from calibrant_stream.codecs.arrow import json_rows


@dataclass(frozen=True)
class ScoreSummary:
    rows: int
    statuses: Counter[str]
    truncated: int
    resumed: int
    notes: list[str]


@dataclass(frozen=True)
class _Survey:
    sizes: list[int]  # of each piece
    texts_digest: str  # of what was read: a file can change and keep its size and time
    fields_digest: str
    notes: list[str]


def score_file(
    model: Model,
    source: TableSource,
    out: Path,
    *,
    raw: bool = False,
    explain: bool = False,
    progress: Progress = silent,
) -> ScoreSummary:
    check_writable(out)
    table = ReportTable(source, model.bundle.schema.columns, model.bundle.kept)
    survey = _survey(table)
    sizes, notes = survey.sizes, survey.notes
    check_writable(out, sum(sizes))
    folder = out.with_name(f".{out.name}.partial")
    with lock_or_refuse(folder / "lock", f"Another run is writing {out}. Wait for it, or choose another --out."):
        _forget_other_jobs(
            folder, repr((model.card.key, raw, explain, survey.texts_digest, survey.fields_digest, sizes))
        )
        paths = [folder / f"{number}.arrow" for number in range(len(sizes))]
        resumed = done = sum(size for size, path in zip(sizes, paths, strict=True) if path.exists())
        progress("Scoring", done, sum(sizes))
        for rows in _score_missing(model, table, paths, raw, explain):
            done += rows
            progress("Scoring", done, sum(sizes))
        statuses = Counter(dict.fromkeys(STATUS_NAMES[: Status.DELETED], 0))
        truncated: Counter[bool] = Counter()

        def pieces() -> Iterator[pa.Table]:
            for path in paths:
                piece = feather.read_table(path, memory_map=False)
                statuses.update(piece["status"].to_pylist())
                truncated.update(piece["truncated"].to_pylist())
                yield piece.append_column(WEIGHT_COLUMN, pa.repeat(weight or "", len(piece))) if marked else piece

        columns, weight = model.card.columns_with(raw=raw, explain=explain), model.card.spec.columns.weight
        # Only Parquet has room for the card. Other files may travel without theirs, and must keep their totals.
        doubtful = any(may_be_weight(name) or kind in ("weight", "number") for name, kind in model.card.kept.items())
        if marked := doubtful and out.suffix.lower() != ".parquet":
            columns = columns.append(pa.field(WEIGHT_COLUMN, pa.string()))
        rows_of = {} if table.id_columns else {ROWS_OF_KEY: survey.texts_digest.encode()}
        write_table(out, columns.with_metadata(parquet_metadata([model.card]) | rows_of), pieces())
        if out.suffix.lower() != ".parquet":
            write_atomically(card_beside(out), model.card.model_dump_json().encode())
        shutil.rmtree(folder)
    if statuses["unreadable"] > MOST_FOREIGN_SHARE * sum(sizes):
        notes.append(
            f"Unreadable texts have no words that {model.bundle.schema.text.encoder} knows, or too few. "
            "Check --text-column; another language needs a bundle that was trained on it."
        )
    if statuses["unfamiliar"] > MOST_FOREIGN_SHARE * sum(sizes):
        notes.append(
            "Unfamiliar texts are unlike the training reports in language or subject, so they get no scores. "
            "Check --text-column; reports of another kind need a bundle that was trained on them."
        )
    return ScoreSummary(sum(sizes), statuses, truncated[True], resumed, notes)


def _survey(table: ReportTable) -> _Survey:
    """A bad cell stops the run now, not hours into it."""
    pieces, texts, fields = [], hashlib.sha256(), hashlib.sha256()
    codes: set[str] = set()
    for chunk in table.table.chunks(table.columns):
        reports = table.reports(chunk)
        codes.update(table.merged_codes(chunk))
        pieces.append(np.fromiter(map(hash, reports.ids), np.int64))
        texts.update(orjson.dumps(reports.texts))
        fields.update(b"".join(json_rows(reports.fields)))
    hashes, notes = np.concatenate([np.zeros(0, np.int64), *pieces]), list(table.notes)
    notes += [
        f"{name!r} held numbers in training, so 1.1 and 1.10 are one value. If it holds codes, train with "
        f'keep_types = {{ "{name}" = "text" }} under [columns].'
        for name in sorted(codes)
    ]
    hashes.sort()
    if len(repeats := hashes[1:][hashes[1:] == hashes[:-1]]):
        example = next(id_ for reports in table for id_ in reports.ids if hash(id_) == repeats[0])
        notes.append(
            f"Ids such as {example!r} come again, in {len(repeats):,} of the rows. Those are amended reports, and "
            "aggregate counts only the latest. If they are different reports, give --id-column for each column "
            "that tells them apart."
        )
    return _Survey(list(map(len, pieces)), texts.hexdigest(), fields.hexdigest(), notes)


def _forget_other_jobs(folder: Path, job: str) -> None:
    marker = folder / "job"
    if not marker.exists() or marker.read_text("utf-8") != job:
        for piece in folder.glob("*.arrow"):
            piece.unlink()
        marker.write_text(job, "utf-8")


def _score_missing(model: Model, table: ReportTable, paths: list[Path], raw: bool, explain: bool) -> Iterator[int]:
    """Yields each piece's rows as it is kept."""
    missing = [not path.exists() for path in paths]
    pieces = (reports for reports, wanted in zip(table, missing, strict=True) if wanted)
    for path, piece in zip(compress(paths, missing), model.score_pieces(pieces, raw=raw, explain=explain), strict=True):
        with atomic_file(path) as scratch:
            feather.write_feather(piece, scratch, compression="uncompressed")
        yield len(piece)
