"""A reader's place in a partition, and how it finds out that the log is no longer the one that it read.

An offset alone is not enough. Retention can delete past it; and as Kafka does not sync its files, a power cut can
take a log's end, after which other records get the same offsets. So a position keeps a few records' checksums.
"""

import hashlib
import time
import zlib
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self, TypeVar

import orjson
from aiokafka import OffsetAndMetadata, TopicPartition

from calibrant_models.stored import Stored, check_format
from calibrant_stream.codecs.records import Record
from calibrant_stream.kafka.cluster import Cluster, LogEntry
from calibrant_stream.kafka.topics import Topic

Cause = Literal["deleted", "rewound", "replaced"]
FORMAT = 1
ANCHORS_KEPT, GAPS_KEPT = 16, 4  # a position must fit in the 4,096 bytes that go with a group's offset


@dataclass(frozen=True)
class Fetched:
    """Every committed record from offset `after` up to `until`. Markers and aborted records fill the rest."""

    partition: TopicPartition
    after: int
    records: list[Record]
    until: int


class Gap(Stored):
    """Offsets whose records Kafka no longer has."""

    cause: Cause
    topic: str
    partition: int
    first_offset: int
    last_offset: int | None  # unknown, if the topic was replaced
    origin: str  # tells apart two losses of the same offsets

    def id(self, role: str) -> str:
        return hashlib.sha256(f"{role} {self.model_dump_json()}".encode()).hexdigest()[:16]

    def describe(self, role: str) -> str:
        where, offsets = (
            f"Gap in {self.topic}, partition {self.partition}",
            f"{self.first_offset} to {self.last_offset}",
        )
        return {
            "deleted": f"{where}: offsets {offsets} were deleted before the {role} read them. It goes on after them.",
            "rewound": f"{where}: the log went back, and Kafka has lost what it held within offsets {offsets}. "
            f"The {role} goes on with what the log holds now, and may repeat records.",
            "replaced": f"{where}: this is not the topic that the {role} read before. Whatever the old one held from "
            f"offset {self.first_offset} on was never read. The new one is read from its start.",
        }[self.cause]


class Anchor(NamedTuple):
    offset: int
    checksum: int


class Position(Stored):
    format: int = FORMAT
    offset: int = 0  # the next to read
    topic_id: str | None = None  # None if only an offset is known
    anchors: tuple[Anchor, ...] = ()  # oldest first, and closer together towards the end
    latest_ms: int = 0  # the highest timestamp read
    gaps: tuple[Gap, ...] = ()  # the latest. The monitor finds other roles' here

    @classmethod
    def read(cls, content: str | bytes, place: object) -> Self:
        check_format(place, orjson.loads(content).get("format"), FORMAT)
        return cls.model_validate_json(content)

    @classmethod
    def of_group(cls, committed: OffsetAndMetadata) -> Self:
        """An offset that an operator has set has no position with it, or a stale one."""
        if committed.metadata.startswith('{"format"'):
            position = cls.read(committed.metadata, "A group's offset")
            if position.offset == committed.offset:
                return position
        return cls(offset=committed.offset)

    def for_group(self) -> OffsetAndMetadata:
        return OffsetAndMetadata(self.offset, self.model_dump_json())

    def past(self, fetched: Fetched) -> Self:
        if not (records := fetched.records):
            return self.model_copy(update={"offset": fetched.until})
        anchors = _thinned([*self.anchors, Anchor(records[-1].offset, _checksum(records[-1]))])
        latest_ms = max(self.latest_ms, max(record.timestamp or 0 for record in records))
        return self.model_copy(update={"offset": fetched.until, "anchors": anchors, "latest_ms": latest_ms})

    def noting(self, gaps: list[Gap]) -> Self:
        return self.model_copy(update={"gaps": (*self.gaps, *gaps)[-GAPS_KEPT:]})


P = TypeVar("P", bound=Position)


async def locate(cluster: Cluster, topic: Topic, partition: int, position: P) -> tuple[P, list[Gap]]:
    """Where to go on so that no record now in the log is missed, and what has been lost since `position` was taken."""
    at, gaps = TopicPartition(topic.name, partition), []
    start, end = (await cluster.starts([at]))[at], (await cluster.ends([at]))[at]
    offset, anchors, latest_ms = position.offset, position.anchors, position.latest_ms

    def lost(cause: Cause, first: int, last: int | None) -> None:
        origin = f"{topic.id[:8]}-{position.latest_ms}"
        gaps.append(
            Gap(cause=cause, topic=topic.name, partition=partition, first_offset=first, last_offset=last, origin=origin)
        )

    if position.topic_id not in (None, topic.id):
        lost("replaced", offset, None)
        offset, anchors, latest_ms = 0, (), 0
    anchors, first_lost = await _check_anchors(cluster, at, anchors, end)
    if first_lost is not None or offset > end:
        offset, bound = (
            anchors[-1].offset + 1 if anchors else start,
            min(end, end if first_lost is None else first_lost),
        )
        # Only a scorer's timestamps are known to be the time of writing, so that newer records have later ones.
        if topic.written_by_scorers and 0 < latest_ms <= time.time() * 1000:
            newer = await cluster.first_after(at, latest_ms)
            offset = max(offset, bound if newer is None else min(newer, bound))
        lost("rewound", offset, position.offset - 1)
        last = await cluster.stored_at(at, offset - 1) if offset > start else None
        anchors = _thinned([*anchors, Anchor(offset - 1, _checksum(last))]) if last else ()
    elif anchors:  # past the last record lay only markers and aborted ones, which no checksum vouches for
        offset = max(anchors[-1].offset + 1, min(offset, start))
    # An offset alone, as 0.1.0 kept it, is that of the marker after the last record.
    if offset + int(position.topic_id is None and topic.written_by_scorers) < start:
        lost("deleted", offset, start - 1)
    offset = max(offset, start)
    found = {"offset": offset, "topic_id": topic.id, "anchors": anchors, "latest_ms": latest_ms}
    return position.model_copy(update=found).noting(gaps), gaps


async def record_before(cluster: Cluster, at: TopicPartition, position: Position) -> tuple[bytes | None, bytes | None]:
    """The key and value of the last one that was read, if Kafka still has it."""
    entry = await cluster.stored_at(at, position.anchors[-1].offset) if position.anchors else None
    return (entry.key, entry.value) if entry else (None, None)


async def _check_anchors(
    cluster: Cluster, at: TopicPartition, anchors: tuple[Anchor, ...], end: int
) -> tuple[tuple[Anchor, ...], int | None]:
    """The anchors that still hold, and the offset of the earliest that does not."""
    first_lost, holding = None, 0
    for count, anchor in reversed(list(enumerate(anchors, 1))):
        entry = await cluster.stored_at(at, anchor.offset) if anchor.offset < end else None
        if entry and _checksum(entry) == anchor.checksum:
            holding = count
            break
        if entry or anchor.offset >= end:  # one that was compacted away or deleted shows nothing
            first_lost = anchor.offset
    return (anchors, None) if first_lost is None else (anchors[:holding], first_lost)


def _checksum(record: Record | LogEntry) -> int:
    return zlib.crc32(record.value or b"", zlib.crc32(b"%d %b" % (record.timestamp or 0, record.key or b"")))


def _thinned(anchors: list[Anchor]) -> tuple[Anchor, ...]:
    """Drops the one whose neighbours are closest together, for their distance from the end."""
    if len(anchors) > ANCHORS_KEPT:
        distances = [anchors[-1].offset - anchor.offset + 1 for anchor in anchors]
        del anchors[min(range(1, len(anchors) - 1), key=lambda at: distances[at - 1] / distances[at + 1])]
    return tuple(anchors)
