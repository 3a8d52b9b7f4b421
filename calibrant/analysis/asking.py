"""Having a teacher read a table.

Each answer is noted in a hidden folder beside the output as soon as it comes, so that none is asked for twice.
"""

import hashlib
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
import orjson
import pyarrow as pa

from calibrant.analysis.review.choice import choose, criteria_from_descriptions
from calibrant.analysis.review.pool import Pool, Pretrained, encode_rows, read_pool
from calibrant.tables.writer import check_writable, write_table
from calibrant_kernels.arrays import Ints
from calibrant_models.card import RAW
from calibrant_models.encoders.hub import encoder_file
from calibrant_models.encoders.text.familiarity import other_language_share
from calibrant_models.encoders.text.reader import MOST_FOREIGN_SHARE, TextReader
from calibrant_models.errors import UserError, require_extra
from calibrant_models.files import lock_or_refuse
from calibrant_models.identity import each_text_once
from calibrant_models.progress import Progress, silent
from calibrant_models.reports.parser import version_of
from calibrant_models.reports.reports import ReportTable
from calibrant_models.reports.source import TableSource
from calibrant_models.schema import MULTILINGUAL_ENCODER, Schema
from calibrant_models.scoring.model import probability_column
from calibrant_models.teachers.answers import LABELLED_BY
from calibrant_models.teachers.teacher import Answer, Question, Teacher, questions_of

DEFAULT_TEACHER = "MoritzLaurer/deberta-v3-xsmall-zeroshot-v1.1-all-33"
MULTILINGUAL_TEACHER = "MoritzLaurer/mDeBERTa-v3-base-mnli-xnli"
JOURNALS, JOURNAL_FORMAT = ".calibrant-answers", 2
TRIAL_REPORTS = 10  # a teacher that has never answered is given up after these
RANDOM_SHARE = 0.5  # of a limit; the rest goes where rare variables are likely to be
CANDIDATES_A_REPORT = 20  # so that choosing among millions of rows takes no longer than reading the chosen


@dataclass(frozen=True)
class TeacherChoice:
    name: str | None = None  # or a URL
    model: str | None = None  # this and the rest are for an endpoint
    concurrency: int = 4
    timeout_s: float = 120

    def open(self, texts: Sequence[str]) -> Teacher:
        if self.name and self.name.lower().startswith(("http://", "https://")):
            require_extra("endpoint", "A teacher behind a URL")
            from calibrant_models.teachers.endpoint import EndpointTeacher

            return EndpointTeacher(self.name, self.model, self.concurrency, self.timeout_s)
        if self.model:
            raise UserError("--model is for an endpoint. Give --teacher its URL, or a local model's name.")
        require_extra("train", "A local teacher")
        from calibrant_models.teachers.entailment import EntailmentTeacher

        foreign = not self.name and other_language_share(texts) > MOST_FOREIGN_SHARE
        return EntailmentTeacher(self.name or (MULTILINGUAL_TEACHER if foreign else DEFAULT_TEACHER))


@dataclass(frozen=True)
class Asked:
    teacher: str
    rows: int
    notes: list[str]


class Journal:
    """One teacher's answers, under a digest of the question and the report. It holds no text."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._lock = file, threading.Lock()
        self._answers: dict[str, list[float]] = {}
        file.seek(0)
        for line in file:
            with suppress(ValueError):  # the line that an interruption cut short
                key, answer, *version = orjson.loads(line)
                if version or not (8 < len(answer) <= 20 and answer[8] > 0.5):  # format 1 took a refusal for the ninth
                    self._answers[key] = answer

    def __len__(self) -> int:
        return len(self._answers)

    def get(self, text: str, question: Question) -> Answer:
        return self._answers.get(_digest(text, question))

    def add(self, text: str, question: Question, answer: list[float]) -> None:
        with self._lock:
            self._answers[key := _digest(text, question)] = answer
            self._file.write(b"\n" + orjson.dumps([key, answer, JOURNAL_FORMAT]))
            self._file.flush()


def ask(
    schema: Schema,
    source: TableSource,
    out: Path,
    choice: TeacherChoice,
    limit: int | None = None,
    seed: int = 0,
    backend: str = "auto",
    progress: Progress = silent,
) -> Asked:
    check_writable(out)
    questions, table = (
        questions_of(schema),
        ReportTable(source, schema.columns, version_of(schema.columns), need_time=False),
    )
    reader = TextReader(encoder_file(schema.text.encoder, "tokenizer.json").read_text("utf-8"), schema.text)
    pool = read_pool(schema, table, reader, seed)
    if not len(pool.shuffled):
        raise UserError(
            f"{source.path} has no report that is readable to {schema.text.encoder}. Check --text-column. For other "
            f'scripts, say encoder = "{MULTILINGUAL_ENCODER}" under [text] in the schema.'
        )
    distinct = each_text_once(pool.shuffled, pool.fingerprints)
    candidates = distinct[: limit and CANDIDATES_A_REPORT * limit]
    reports = _read_rows(table, candidates)
    plain = {row: reader.normalise(text) for row, (_, text) in reports.items()}
    teacher = choice.open(list(plain.values()))
    with _journal(out.parent / JOURNALS, teacher) as journal:
        rows = candidates.tolist()
        if limit and limit < len(rows):
            paid = [row for row in rows if any(journal.get(plain[row], each) for each in questions.values())]
            plan = _plan(schema, table, pool, candidates, limit, backend, progress) if len(paid) < limit else []
            rows = list(dict.fromkeys([*paid, *plan]))[:limit]
        check_writable(out, len(rows))
        texts = [plain[row] for row in sorted(rows)]
        remembered = _put_questions(teacher, journal, texts, list(dict.fromkeys(questions.values())), progress)
        answers = {name: [journal.get(text, question) for text in texts] for name, question in questions.items()}
    unknown = {name: own.count(None) for name, own in answers.items() if None in own}
    if sum(unknown.values()) == len(texts) * len(questions):
        raise UserError(f"Every request to {choice.name} failed, or gave no allowed answer. Check the server's log.")
    written = _table(schema, teacher, [reports[row] for row in sorted(rows)], answers)
    write_table(out, written.schema, [written])
    notes = [*table.notes, *teacher.notes]
    if skipped := len(pool.open) - len(distinct):
        notes.append(f"{skipped:,} rows repeat another's text or id, or cannot be read, and are left out.")
    if remembered:
        notes.append(f"{remembered:,} answers were known from earlier runs, and were not asked for again.")
    if unknown:
        counts = ", ".join(f"{name} {count:,}" for name, count in unknown.items())
        notes.append(
            f"{sum(unknown.values()):,} answers failed and are unknown: {counts}. The same command tries them again."
        )
    return Asked(teacher.name, len(texts), notes)


def _read_rows(table: ReportTable, rows: Ints) -> dict[int, tuple[str, str]]:
    """Their ids and texts."""
    wanted, every = set(rows.tolist()), (row for piece in table for row in zip(piece.ids, piece.texts, strict=True))
    return {row: (id_, text or "") for row, (id_, text) in enumerate(every) if row in wanted}


def _plan(
    schema: Schema, table: ReportTable, pool: Pool, candidates: Ints, limit: int, backend: str, progress: Progress
) -> list[int]:
    """`candidates` are in random order."""
    encoder, drawn = Pretrained(schema, backend), int(np.ceil(RANDOM_SHARE * limit))
    embeddings, _, _ = encode_rows(
        table, np.isin(np.arange(len(pool.open)), candidates[drawn:]), encoder.encode, progress
    )
    criteria = [
        each
        for name in schema.variables
        for each in criteria_from_descriptions(schema, name, pool, embeddings, encoder)
    ]
    return [*candidates[:drawn].tolist(), *choose(criteria, embeddings, candidates[drawn:], limit - drawn)]


@contextmanager
def _journal(folder: Path, teacher: Teacher) -> Iterator[Journal]:
    path = folder / f"{_digest(teacher.identity)}.jsonl"
    refusal = f"Another run is asking {teacher.name} in {folder.parent}. Wait for it, so that nothing is asked twice."
    with lock_or_refuse(path.with_suffix(".lock"), refusal), path.open("a+b") as file:
        yield Journal(file)


def _put_questions(
    teacher: Teacher, journal: Journal, texts: Sequence[str], questions: list[Question], progress: Progress
) -> int:
    """Gives the number of answers that the journal had already."""
    wanted = {text: [each for each in questions if journal.get(text, each) is None] for text in texts}
    waiting, stop = [text for text in texts if wanted[text]], threading.Event()

    def read(text: str) -> None:
        for question, answer in zip(wanted[text], teacher.answer(text, wanted[text]), strict=True):
            if answer is not None:
                journal.add(text, question, answer)
            if stop.is_set():
                break

    progress("Asking", len(texts) - len(waiting), len(texts))
    with ThreadPoolExecutor(teacher.concurrency, "teacher") as threads:
        try:
            for done, future in enumerate(as_completed([threads.submit(read, text) for text in waiting]), 1):
                future.result()
                if done >= TRIAL_REPORTS and not len(journal):
                    break
                progress("Asking", len(texts) - len(waiting) + done, len(texts))
        finally:
            stop.set()
            threads.shutdown(cancel_futures=True)
    return len(texts) * len(questions) - sum(map(len, wanted.values()))


def _table(
    schema: Schema, teacher: Teacher, reports: Sequence[tuple[str, str]], answers: Mapping[str, list[Answer]]
) -> pa.Table:
    ids, texts = zip(*reports, strict=True)
    columns = {"id": pa.array(ids), "text": pa.array(texts), LABELLED_BY: pa.repeat(teacher.name, len(ids))}
    for name, variable in schema.variables.items():
        p = np.array([answer or [np.nan] * variable.width for answer in answers[name]])
        columns[name + RAW] = probability_column(variable, p, np.isnan(p[:, 0]))
    return pa.table(columns)


def _digest(*parts: object) -> str:
    return hashlib.sha256(orjson.dumps(parts)).hexdigest()[:32]
