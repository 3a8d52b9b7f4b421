"""Gathering input records into a micro-batch, and turning that into what must be committed for it."""

import logging
import time
from collections import Counter
from dataclasses import dataclass, field
from itertools import starmap

from calibrant_models.reports.parser import Reports
from calibrant_models.reports.status import STATUS_NAMES
from calibrant_models.scoring.model import Model
from calibrant_stream.codecs.calibrated import record_headers
from calibrant_stream.codecs.formats import Decoder, Encoder
from calibrant_stream.codecs.narratives import NarrativeReader
from calibrant_stream.codecs.records import Outgoing, Record, dead_letter, first_offset, place
from calibrant_stream.config import Scorer
from calibrant_stream.kafka.membership import Membership
from calibrant_stream.kafka.positions import Fetched

log = logging.getLogger(__name__)
ATTEMPTS = 2
IDLE_POLL_S = 0.25
MOST_BATCH_BYTES = 16 * 2**20
USUAL_RECORD_BYTES = 256  # compressed
LEAST_HOLD_MS, MOST_HOLD_MS = 10, 50  # an idle scorer fetches once a hold


@dataclass(frozen=True)
class Result:
    calibrated: list[Outgoing] = field(default_factory=list)
    dead_letters: list[Outgoing] = field(default_factory=list)
    outcomes: Counter[str] = field(default_factory=Counter)

    def reject(self, record: Record, reason: str) -> None:
        self.dead_letters.append(dead_letter(record, reason))
        self.outcomes["dead_letter"] += 1


def fetch_settings(settings: Scorer) -> dict[str, int]:
    """The broker does the first part of a batch's waiting. Answering for each record would cost a tenth of a core."""
    if not (hold_ms := _hold_ms(settings)):
        return {}
    return {"fetch_max_wait_ms": hold_ms, "fetch_min_bytes": (settings.batch_size - 1) * USUAL_RECORD_BYTES + 1}


async def gather(member: Membership, settings: Scorer) -> list[Fetched]:
    """Until the batch is full or its first record has waited for the deadline. Empty if nothing came for a while."""
    batch = latest = await member.poll(IDLE_POLL_S, settings.batch_size)
    epoch, size = member.epoch, 0
    deadline = time.monotonic() + (settings.deadline_ms - _hold_ms(settings)) / 1000
    while 0 < (count := sum(len(fetched.records) for fetched in batch)) < settings.batch_size:
        size += sum(record.serialized_value_size for fetched in latest for record in fetched.records)
        if size > MOST_BATCH_BYTES or (left := deadline - time.monotonic()) <= 0:
            break
        latest = await member.poll(left, settings.batch_size - count)
        if member.epoch != epoch:  # what came before the rebalance will be fetched again
            return latest
        batch = batch + latest
    return batch


def _hold_ms(settings: Scorer) -> int:
    return min(int(settings.deadline_ms), MOST_HOLD_MS) if settings.deadline_ms >= LEAST_HOLD_MS else 0


@dataclass(frozen=True)
class Codecs:
    decoder: Decoder
    encoder: Encoder


def score_batch(
    model: Model, settings: Scorer, codecs: Codecs, records: list[Record], follows: dict[int, bytes], scored_at_us: int
) -> Result:
    """It runs off the event loop."""
    values, keys = [record.value for record in records], [record.key for record in records]
    reports, rows, reasons = NarrativeReader(model.card, settings).read(
        values, codecs.decoder, keys, follows, lambda row: first_offset(records[row]) != records[row].offset
    )
    result = Result(outcomes=Counter(tombstone=len(records) - len(set(rows)) - len(reasons)))
    for row in sorted(reasons):
        result.reject(records[row], reasons[row])
    readable = [records[row] for row in rows]
    # A failure is retried, then halved down to the record that causes it. If the probes fail too, it is fatal.
    # A recursive closure here would be a reference cycle, and keep each batch until the collector runs.
    pending = [(0, len(readable), ATTEMPTS)] if readable else []
    while pending:
        start, end, attempts = pending.pop()
        try:
            part = reports if end - start == len(readable) else reports.take(range(start, end))
            outputs, statuses = _outputs(model, codecs.encoder, part, scored_at_us + start)
        except Exception as error:
            kind = type(error).__name__  # and no more is logged: a library's message may quote the text
            log.warning("Scoring %d records from %s failed with %s", end - start, place(readable[start]), kind)
            if attempts > 1:
                pending.append((start, end, attempts - 1))
                continue
            _check_encoder(model)
            if end - start == 1:
                result.reject(readable[start], f"the encoder fails on this record with {kind}")
            else:
                middle = (start + end) // 2
                pending += [(middle, end, ATTEMPTS), (start, middle, ATTEMPTS)]
        else:
            result.calibrated.extend(outputs)
            result.outcomes.update(statuses)
    return result


def _outputs(model: Model, encoder: Encoder, reports: Reports, scored_at_us: int) -> tuple[list[Outgoing], list[str]]:
    table, encoded = model.score_reports(reports, scored_at_us)
    parts = map(str.encode, reports.ids), encoder.encode(table), record_headers(model.card, encoded.logits)
    return list(starmap(Outgoing, zip(*parts, strict=True))), [STATUS_NAMES[code] for code in encoded.status.tolist()]


def _check_encoder(model: Model) -> None:
    try:
        model.network.check()
    except Exception as cause:
        raise RuntimeError("the encoder fails on the bundle's own probes") from cause
