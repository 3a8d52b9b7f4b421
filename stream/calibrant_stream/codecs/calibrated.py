"""A calibrated record: its value, and a header with its card's key and its logits."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.json

from calibrant_kernels.arrays import Floats
from calibrant_models.card import Card
from calibrant_models.errors import require_extra
from calibrant_models.stored import check_format
from calibrant_stream.codecs.records import FRAME_BYTES, Record, is_framed, place

log = logging.getLogger(__name__)
ENVELOPE, PAYLOAD = b'{"schema":', b',"payload":'
HEADER, HEADER_FORMAT = "calibrant", 1
"""Its value is a byte for the format, a byte for the length of the card's key, the key, and float32 logits."""


class Header(NamedTuple):
    card: str
    logits: bytes


def record_headers(card: Card, logits: Floats) -> list[list[tuple[str, bytes]]]:
    """Each calibrated record's headers."""
    prefix = bytes([HEADER_FORMAT, len(card.key)]) + card.key.encode()
    return [[(HEADER, prefix + row.tobytes())] for row in logits.astype("<f4")]


def read_header(record: Record) -> Header | None:
    """None for a record that no scorer wrote."""
    for name, value in record.headers:
        if name == HEADER and value and record.value:
            if value[0] != HEADER_FORMAT:
                check_format(place(record), value[0], HEADER_FORMAT)
            return Header(value[2 : 2 + value[1]].decode(), value[2 + value[1] :])
    return None


def header_logits(found: Sequence[Header]) -> Floats:
    return np.frombuffer(b"".join(header.logits for header in found), "<f4").reshape(len(found), -1)


@dataclass(frozen=True)
class Run:
    """Consecutive records from one bundle and policy, in one format."""

    card: str
    records: list[Record]
    logits: Floats

    def table(self, card: Card, names: Sequence[str] = ()) -> pa.Table:
        """With those columns, or all."""
        values, names = [record.value or b"" for record in self.records], names or card.columns.names
        if is_framed(values[0]):
            require_extra("registry", "Reading calibrated records in Avro", "fastavro")
            from calibrant_stream.codecs.avro import read_avro

            return read_avro([value[FRAME_BYTES:] for value in values], card.columns).select(names)
        if values[0].startswith(ENVELOPE):
            values = [value[value.index(PAYLOAD) + len(PAYLOAD) : -1] for value in values]
        lines, columns = b"\n".join(values), pa.schema(map(card.columns.field, names))
        return pyarrow.json.read_json(
            pa.BufferReader(lines),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(lines) + 1),
            pyarrow.json.ParseOptions(explicit_schema=columns, unexpected_field_behavior="ignore"),
        )


def enveloped(schema: bytes, row: bytes) -> bytes:
    """As Kafka Connect's JsonConverter reads it."""
    return b"".join((ENVELOPE, schema, PAYLOAD, row, b"}"))


def runs(records: Sequence[Record]) -> Iterator[Run]:
    """Records that no scorer wrote are logged and left out."""

    def kind(pair: tuple[Header | None, Record]) -> tuple[str, bytes] | None:
        return pair[0] and (pair[0].card, (pair[1].value or b"")[:3])

    for key, group in groupby(zip(map(read_header, records), records, strict=True), kind):
        found, own = zip(*group, strict=True)
        if key:
            yield Run(key[0], list(own), header_logits(found))
        else:
            log.warning("Skipping %d records that no scorer wrote, from %s", len(own), place(own[0]))
