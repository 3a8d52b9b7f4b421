"""Calibrated records back into Arrow, for the sink and the monitor."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import pyarrow as pa
import pyarrow.json

from calibrant_kernels.arrays import Floats
from calibrant_stream.records import place
from calibrant_stream.stamps import read_stamp, stamped_logits

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """Consecutive records from one bundle and policy."""

    card: str
    records: list[Any]
    logits: Floats

    def table(self, columns: pa.Schema) -> pa.Table:
        lines = b"\n".join(record.value for record in self.records)
        return pyarrow.json.read_json(
            pa.BufferReader(lines),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(lines) + 1),
            pyarrow.json.ParseOptions(explicit_schema=columns, unexpected_field_behavior="ignore"),
        )


def runs(records: Sequence[Any]) -> Iterator[Run]:
    """Records that no scorer wrote are logged and left out."""
    for card, group in groupby(
        zip(map(read_stamp, records), records, strict=True), lambda pair: pair[0] and pair[0].card
    ):
        found, own = zip(*group, strict=True)
        if card:
            yield Run(card, list(own), stamped_logits(found))
        else:
            log.warning("Skipping %d records that no scorer wrote, from %s", len(own), place(own[0]))
