"""What travels on the topics: narratives in, and calibrated records and dead letters out."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import orjson

from calibrant_kernels.arrays import Floats
from calibrant_models.card import Card
from calibrant_models.stored import check_format
from calibrant_models.tables.cells import BadCell, parse_field, parse_id, parse_text
from calibrant_models.tables.kept import PARSERS
from calibrant_models.tables.reports import Reports, join_id, join_text
from calibrant_models.tables.times import parse_time

MOST_RECORD_BYTES = 1_000_000
MOST_KEY_BYTES = 4096
HEADER, HEADER_FORMAT = "calibrant", 1
"""Its value is a byte for the format, a byte for the length of the card's key, the key, and float32 logits."""


class Outgoing(NamedTuple):
    key: bytes | None
    value: bytes
    headers: list[tuple[str, bytes]]


class Stamp(NamedTuple):
    card: str
    logits: bytes


def parse_object(value: bytes) -> dict[str, Any]:
    if len(value) > MOST_RECORD_BYTES:
        raise BadCell(f"the record has {len(value):,} bytes, and the limit is {MOST_RECORD_BYTES:,}")
    try:
        record = orjson.loads(value.removeprefix(b"\xef\xbb\xbf"))
    except orjson.JSONDecodeError as error:
        raise BadCell(f"the record is not UTF-8 JSON nested at most 1,024 deep: {error.msg}") from None
    if not isinstance(record, dict):
        raise BadCell(f"the record is a JSON {type(record).__name__}, not an object")
    return record


class NarrativeReader:
    def __init__(self, card: Card) -> None:
        self._columns, self._kept = card.spec.columns, card.kept
        self._fields: dict[str, tuple[str, Callable[[Any], Any]]] = {
            name: (name, partial(_with_notation, PARSERS[kind], None if kind == "time" else "point"))
            for name, kind in card.kept.items()
        }
        if self._columns.time:
            self._fields["time"] = (self._columns.time, parse_time)

    def read(self, value: bytes) -> tuple[Any, ...]:
        """The text, the id and the other fields. Raises BadCell with the reason for a dead letter."""
        record, columns = parse_object(value), self._columns
        id_ = join_id([parse_field(record, name, parse_id) for name in columns.id])
        if not any(name in record for name in columns.text):
            raise BadCell(f"the field {columns.text[0]!r} is missing")
        text = join_text([parse_field(record, name, parse_text) for name in columns.text])
        return text, id_, *[parse_field(record, name, parser) for name, parser in self._fields.values()]

    def reports(self, rows: Sequence[tuple[Any, ...]]) -> Reports:
        texts, *columns = zip(*rows, strict=True)
        return Reports.of(texts, dict(zip(["id", *self._fields], columns, strict=True)), self._kept)


def _with_notation(parser: Callable[[Any, Any], Any], notation: str | None, cell: Any) -> Any:
    return parser(cell, notation)


def stamps(card: Card, logits: Floats) -> list[list[tuple[str, bytes]]]:
    """Each calibrated record's headers."""
    prefix = bytes([HEADER_FORMAT, len(card.key)]) + card.key.encode()
    return [[(HEADER, prefix + row.tobytes())] for row in logits.astype("<f4")]


def read_stamp(record: Any) -> Stamp | None:
    """None for a record that no scorer wrote."""
    for name, value in record.headers:
        if name == HEADER and value and record.value:
            if value[0] != HEADER_FORMAT:
                check_format(place(record), value[0], HEADER_FORMAT)
            return Stamp(value[2 : 2 + value[1]].decode(), value[2 + value[1] :])
    return None


def stamped_logits(found: Sequence[Stamp]) -> Floats:
    return np.frombuffer(b"".join(stamp.logits for stamp in found), "<f4").reshape(len(found), -1)


def dead_letter(record: Any, reason: str) -> Outgoing:
    """A record over the limit is cut to it, as the broker may refuse more. The headers say where the whole is."""
    facts = {"reason": reason[:1000], "topic": record.topic, "partition": record.partition, "offset": record.offset}
    headers = [(name, str(value).encode()) for name, value in facts.items()]
    return Outgoing(record.key and record.key[:MOST_KEY_BYTES], record.value[:MOST_RECORD_BYTES], headers)


def place(record: Any) -> str:
    return f"{record.topic}, partition {record.partition}, offset {record.offset}"
