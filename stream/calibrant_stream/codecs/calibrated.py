"""A calibrated record: JSON, and a header with its card's key and its logits."""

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
from calibrant_models.stored import check_format
from calibrant_stream.codecs.records import Record, place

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


log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """Consecutive records from one bundle and policy."""

    card: str
    records: list[Record]
    logits: Floats

    def table(self, columns: pa.Schema) -> pa.Table:
        lines = b"\n".join(record.value or b"" for record in self.records)
        return pyarrow.json.read_json(
            pa.BufferReader(lines),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(lines) + 1),
            pyarrow.json.ParseOptions(explicit_schema=columns, unexpected_field_behavior="ignore"),
        )


def runs(records: Sequence[Record]) -> Iterator[Run]:
    """Records that no scorer wrote are logged and left out."""
    for card, group in groupby(
        zip(map(read_header, records), records, strict=True), lambda pair: pair[0] and pair[0].card
    ):
        found, own = zip(*group, strict=True)
        if card:
            yield Run(card, list(own), header_logits(found))
        else:
            log.warning("Skipping %d records that no scorer wrote, from %s", len(own), place(own[0]))
