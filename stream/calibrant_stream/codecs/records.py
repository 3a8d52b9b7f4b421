"""What the records of every topic share: their limits, their JSON, and their place in messages."""

from typing import Any, NamedTuple

import orjson

from calibrant_models.tables.cells import BadCell

MOST_RECORD_BYTES = 1_000_000
MOST_KEY_BYTES = 4096


class Outgoing(NamedTuple):
    key: bytes | None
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


def dead_letter(record: Any, reason: str) -> Outgoing:
    """A record over the limit is cut to it, as the broker may refuse more. The headers say where the whole is."""
    facts = {"reason": reason[:1000], "topic": record.topic, "partition": record.partition, "offset": record.offset}
    headers = [(name, str(value).encode()) for name, value in facts.items()]
    return Outgoing(record.key and record.key[:MOST_KEY_BYTES], record.value[:MOST_RECORD_BYTES], headers)


def place(record: Any) -> str:
    return f"{record.topic}, partition {record.partition}, offset {record.offset}"
