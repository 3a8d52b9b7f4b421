"""From a micro-batch of input records to what each input partition must commit. It runs off the event loop."""

import logging
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from aiokafka import TopicPartition

from calibrant_models.scoring import Model
from calibrant_models.status import STATUS_NAMES
from calibrant_models.tables.cells import BadCell
from calibrant_models.tables.json_rows import json_rows
from calibrant_stream.narratives import NarrativeReader
from calibrant_stream.records import Outgoing, dead_letter, place
from calibrant_stream.stamps import stamps

log = logging.getLogger(__name__)
Batch = dict[TopicPartition, list[Any]]


@dataclass(frozen=True)
class Result:
    next_offset: int
    calibrated: list[Outgoing] = field(default_factory=list)
    dead_letters: list[Outgoing] = field(default_factory=list)
    outcomes: Counter[str] = field(default_factory=Counter)


def score_batch(model: Model, batch: Batch, scored_at_us: int) -> dict[TopicPartition, Result]:
    reader, rows, origins = NarrativeReader(model.card), [], []
    results = {partition: Result(records[-1].offset + 1) for partition, records in batch.items()}
    for partition, records in batch.items():
        result = results[partition]
        for record in records:
            if record.value is None:
                result.outcomes["tombstone"] += 1
                continue
            try:
                rows.append(reader.read(record.value))
                origins.append((result, record))
            except BadCell as problem:
                _reject(result, record, str(problem))
    if rows:
        _score(model, reader, rows, origins, scored_at_us, attempts=2)
    return results


def _score(
    model: Model,
    reader: NarrativeReader,
    rows: list[tuple[Any, ...]],
    origins: list[tuple[Result, Any]],
    scored_at_us: int,
    attempts: int,
) -> None:
    """A failure is retried, then halved down to the record that causes it. If the probes fail too, it is fatal."""
    try:
        reports = reader.reports(rows)
        table, encoded = model.score_reports(reports, scored_at_us)
        values = json_rows(table)
    except Exception as error:
        # Only the type is logged: a library's message may quote the text.
        log.warning("Scoring %d records from %s failed with %s", len(rows), place(origins[0][1]), type(error).__name__)
        if attempts > 1:
            return _score(model, reader, rows, origins, scored_at_us, attempts - 1)
        try:
            model.network.check()
        except Exception as cause:
            raise RuntimeError("the encoder fails on the bundle's own probes") from cause
        if len(rows) == 1:
            return _reject(*origins[0], f"the encoder fails on this record with {type(error).__name__}")
        half = len(rows) // 2
        _score(model, reader, rows[:half], origins[:half], scored_at_us, 2)
        return _score(model, reader, rows[half:], origins[half:], scored_at_us + half, 2)
    outputs = zip(
        origins, reports.ids, values, stamps(model.card, encoded.logits), encoded.status.tolist(), strict=True
    )
    for (result, _), id_, value, headers, status in outputs:
        result.calibrated.append(Outgoing(id_.encode(), value, headers))
        result.outcomes[STATUS_NAMES[status]] += 1
    return None


def _reject(result: Result, record: Any, reason: str) -> None:
    result.dead_letters.append(dead_letter(record, reason))
    result.outcomes["dead_letter"] += 1
