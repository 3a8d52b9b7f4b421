"""What the records of every topic share: their limits, their JSON, and their place in messages."""

from typing import Any, NamedTuple

import orjson
from aiokafka import ConsumerRecord

from calibrant_models.reports.cells import BadCell

Record = ConsumerRecord[bytes, bytes]
MOST_RECORD_BYTES = 1_000_000
MOST_KEY_BYTES = 4096


class Outgoing(NamedTuple):
    key: bytes
    value: bytes
    headers: list[tuple[str, bytes]]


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


def dead_letter(record: Record, reason: str) -> Outgoing:
    """A record over the limit is cut to it, as the broker may refuse more. The headers say where the whole is."""
    facts = {"reason": reason[:1000], "topic": record.topic, "partition": record.partition, "offset": record.offset}
    headers = [(name, str(value).encode()) for name, value in facts.items()]
    key = record.key or f"{record.topic}/{record.partition}/{record.offset}".encode()  # a compacted topic needs one
    return Outgoing(key[:MOST_KEY_BYTES], (record.value or b"")[:MOST_RECORD_BYTES], headers)


def cut_to(letter: Outgoing, size: int) -> Outgoing:
    """For a topic that takes less than the limit. Half of the room is the value's."""
    if len(letter.key) + len(letter.value) + sum(len(value) for _, value in letter.headers) <= size:
        return letter
    headers = [(name, value[: size // 4] if name == "reason" else value) for name, value in letter.headers]
    return Outgoing(letter.key[: size // 4], letter.value[: size // 2], headers)


def place(record: Record) -> str:
    return f"{record.topic}, partition {record.partition}, offset {record.offset}"
