"""From a micro-batch of input records to what must be committed for it. It runs off the event loop."""

import logging
from collections import Counter
from dataclasses import dataclass, field
from itertools import chain, starmap
from typing import Any

from aiokafka import TopicPartition

from calibrant_models.scoring import Model
from calibrant_models.status import STATUS_NAMES
from calibrant_models.tables.cells import BadCell
from calibrant_models.tables.json_rows import json_rows
from calibrant_models.tables.reports import Reports
from calibrant_stream.codecs.calibrated import record_headers
from calibrant_stream.codecs.narratives import NarrativeReader
from calibrant_stream.codecs.records import Outgoing, dead_letter, place
from calibrant_stream.config import Scorer

log = logging.getLogger(__name__)
Batch = dict[TopicPartition, list[Any]]


@dataclass(frozen=True)
class Result:
    next_offsets: dict[TopicPartition, int]
    calibrated: list[Outgoing] = field(default_factory=list)
    dead_letters: list[Outgoing] = field(default_factory=list)
    outcomes: Counter[str] = field(default_factory=Counter)
    scored_until_us: int = 0  # later than any of its `scored_at`

    def reject(self, record: Any, reason: str) -> None:
        self.dead_letters.append(dead_letter(record, reason))
        self.outcomes["dead_letter"] += 1


def score_batch(model: Model, settings: Scorer, batch: Batch, scored_at_us: int) -> Result:
    offsets = {partition: records[-1].offset + 1 for partition, records in batch.items()}
    result = Result(offsets, scored_until_us=scored_at_us + sum(map(len, batch.values())))
    reader, rows, readable = NarrativeReader(model.card, settings), [], []
    for record in chain.from_iterable(batch.values()):
        if record.value is None:
            result.outcomes["tombstone"] += 1
            continue
        try:
            rows.append(reader.read(record.value))
            readable.append(record)
        except BadCell as problem:
            result.reject(record, str(problem))

    def score(start: int, end: int, attempts: int = 2) -> None:
        """A failure is retried, then halved down to the record that causes it. If the probes fail too, it is fatal."""
        try:
            outputs, statuses = _outputs(model, reader.reports(rows[start:end]), scored_at_us + start)
        except Exception as error:
            kind = type(error).__name__  # and no more is logged: a library's message may quote the text
            log.warning("Scoring %d records from %s failed with %s", end - start, place(readable[start]), kind)
            if attempts > 1:
                return score(start, end, attempts - 1)
            _check_encoder(model)
            if end - start == 1:
                return result.reject(readable[start], f"the encoder fails on this record with {kind}")
            score(start, (start + end) // 2)
            return score((start + end) // 2, end)
        result.calibrated.extend(outputs)
        return result.outcomes.update(statuses)

    if rows:
        score(0, len(rows))
    return result


def _outputs(model: Model, reports: Reports, scored_at_us: int) -> tuple[list[Outgoing], list[str]]:
    table, encoded = model.score_reports(reports, scored_at_us)
    parts = map(str.encode, reports.ids), json_rows(table), record_headers(model.card, encoded.logits)
    return list(starmap(Outgoing, zip(*parts, strict=True))), [STATUS_NAMES[code] for code in encoded.status.tolist()]


def _check_encoder(model: Model) -> None:
    try:
        model.network.check()
    except Exception as cause:
        raise RuntimeError("the encoder fails on the bundle's own probes") from cause
