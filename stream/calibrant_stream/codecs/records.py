"""What the records of every topic share: their limits, their JSON, and their place in messages."""

from typing import Any, NamedTuple

import orjson
from aiokafka import ConsumerRecord

from calibrant_models.reports.cells import BadCell

Record = ConsumerRecord[bytes, bytes]
Fields = dict[str, Any]
FIRST_OFFSET = "calibrant.first_offset"  # a header of a record that was sent back, and of its dead letter
FRAME_BYTES = 5  # a zero byte, and a schema's id
MOST_RECORD_BYTES = 1_000_000
MOST_KEY_BYTES = 4096


class Outgoing(NamedTuple):
    key: bytes
    value: bytes
    headers: list[tuple[str, bytes]]


class Origin(NamedTuple):
    """Of a dead letter."""

    topic: str
    partition: int
    offset: int  # at which it first came, however often it has been sent back since
    key: bytes | None
    cut: bool


class RegistryUnavailable(ConnectionError):
    """For now. No record is to blame."""


def is_framed(value: bytes) -> bool:
    return len(value) >= FRAME_BYTES and value[0] == 0


def check_size(value: bytes) -> bytes:
    if len(value) > MOST_RECORD_BYTES:
        raise BadCell(f"the record has {len(value):,} bytes, and the limit is {MOST_RECORD_BYTES:,}")
    return value


def parse_object(value: bytes) -> Fields:
    try:
        record = orjson.loads(check_size(value).removeprefix(b"\xef\xbb\xbf"))
    except orjson.JSONDecodeError as error:
        raise BadCell(f"the record is not UTF-8 JSON nested at most 1,024 deep: {error.msg}") from None
    if not isinstance(record, dict):
        raise BadCell(f"the record is a JSON {type(record).__name__}, not an object")
    return record


def dead_letter(record: Record, reason: str) -> Outgoing:
    """A record over the limit is cut to it, as the broker may refuse more. The headers say where the whole is."""
    facts = {"reason": reason[:1000], "topic": record.topic, "partition": record.partition, "offset": record.offset}
    value = record.value or b""
    headers = [(name, str(fact).encode()) for name, fact in (facts | {"bytes": len(value)}).items()]
    if (first := first_offset(record)) != record.offset:
        headers.append((FIRST_OFFSET, b"%d" % first))
    key = record.key or _stand_in_key(record.topic, record.partition, record.offset)
    return Outgoing(key[:MOST_KEY_BYTES], value[:MOST_RECORD_BYTES], headers)


def first_offset(record: Record, own: int | None = None) -> int:
    given = dict(record.headers).get(FIRST_OFFSET) or b""
    return int(given) if given.isdigit() and len(given) < 20 else record.offset if own is None else own


def origin_of(letter: Record) -> Origin | None:
    """None for a record that no scorer wrote."""
    facts, size = dict(letter.headers), len(letter.value or b"")
    try:
        where = facts["topic"].decode(), int(facts["partition"]), int(facts["offset"])
        whole = int(facts["bytes"]) == size if "bytes" in facts else size < MOST_RECORD_BYTES  # as 0.1.0 wrote them
    except (AttributeError, KeyError, TypeError, ValueError):
        return None
    return Origin(
        *where[:2],
        first_offset(letter, where[2]),
        None if letter.key == _stand_in_key(*where) else letter.key,
        not whole,
    )


def _stand_in_key(topic: str, partition: int, offset: int) -> bytes:
    """A compacted topic refuses a record without a key."""
    return f"{topic}/{partition}/{offset}".encode()


def cut_to(letter: Outgoing, size: int) -> Outgoing:
    """For a topic that takes less than the limit. Half of the room is the value's."""
    if len(letter.key) + len(letter.value) + sum(len(value) for _, value in letter.headers) <= size:
        return letter
    headers = [(name, value[: size // 4] if name == "reason" else value) for name, value in letter.headers]
    return Outgoing(letter.key[: size // 4], letter.value[: size // 2], headers)


def place(record: Record) -> str:
    return f"{record.topic}, partition {record.partition}, offset {record.offset}"
