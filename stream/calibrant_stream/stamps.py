"""The header in which a calibrated record carries its card's key and its logits."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from calibrant_kernels.arrays import Floats
from calibrant_models.card import Card
from calibrant_models.stored import check_format
from calibrant_stream.records import place

HEADER, HEADER_FORMAT = "calibrant", 1
"""Its value is a byte for the format, a byte for the length of the card's key, the key, and float32 logits."""


class Stamp(NamedTuple):
    card: str
    logits: bytes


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
