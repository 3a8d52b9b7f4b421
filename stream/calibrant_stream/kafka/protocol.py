"""Versions of Kafka's requests that aiokafka lacks.

Metadata 10 is the first to give both a topic's id and what the caller is allowed to do with the topic.
OffsetFetch 7 is the first that can wait for a transaction's offsets to settle, and TxnOffsetCommit 3 the first
that the broker refuses from a past generation of the group (both from KIP-447).
"""

from io import BytesIO
from typing import Any

from aiokafka.protocol.abstract import AbstractType
from aiokafka.protocol.api import Request, RequestStruct, Response
from aiokafka.protocol.transaction import TxnOffsetCommitRequest, TxnOffsetCommitRequest_v0
from aiokafka.protocol.types import Boolean, CompactArray, CompactString, Int16, Int32, Int64, Schema, TaggedFields

TEXT, TAGS = CompactString("utf-8"), ("tags", TaggedFields)


class Uuid(AbstractType[str]):
    @classmethod
    def encode(cls, value: str) -> bytes:
        return bytes.fromhex(value)

    @classmethod
    def decode(cls, data: BytesIO) -> str:
        return data.read(16).hex()


class _MetadataResponse(Response):
    API_KEY, API_VERSION = 3, 10
    SCHEMA = Schema(
        ("throttle_time_ms", Int32),
        ("brokers", CompactArray(("id", Int32), ("host", TEXT), ("port", Int32), ("rack", TEXT), TAGS)),
        ("cluster_id", TEXT),
        ("controller_id", Int32),
        (
            "topics",
            CompactArray(
                ("error_code", Int16),
                ("name", TEXT),
                ("id", Uuid),
                ("is_internal", Boolean),
                (
                    "partitions",
                    CompactArray(
                        ("error_code", Int16),
                        *((name, Int32) for name in ("index", "leader", "leader_epoch")),
                        *((name, CompactArray(Int32)) for name in ("replicas", "in_sync", "offline")),
                        TAGS,
                    ),
                ),
                ("authorized_operations", Int32),
                TAGS,
            ),
        ),
        ("cluster_authorized_operations", Int32),
        TAGS,
    )


class _MetadataRequest(RequestStruct):
    API_KEY, API_VERSION, FLEXIBLE_VERSION, RESPONSE_TYPE = 3, 10, True, _MetadataResponse
    SCHEMA = Schema(
        ("topics", CompactArray(("id", Uuid), ("name", TEXT), TAGS)),
        ("allow_auto_topic_creation", Boolean),
        ("include_cluster_authorized_operations", Boolean),
        ("include_topic_authorized_operations", Boolean),
        TAGS,
    )


class DescribeTopics(Request[_MetadataRequest]):
    API_KEY = 3

    def __init__(self, names: list[str]) -> None:
        self._names = names

    def build(self, request_struct_class: Any) -> Any:
        return request_struct_class([("00" * 16, name, {}) for name in self._names], False, False, True, {})


class _OffsetsResponse(Response):
    API_KEY, API_VERSION = 9, 7
    _PARTITION = (("index", Int32), ("offset", Int64), ("epoch", Int32), ("note", TEXT), ("error_code", Int16), TAGS)
    SCHEMA = Schema(
        ("throttle_time_ms", Int32),
        ("topics", CompactArray(("name", TEXT), ("partitions", CompactArray(*_PARTITION)), TAGS)),
        ("error_code", Int16),
        TAGS,
    )


class _OffsetsRequest(RequestStruct):
    API_KEY, API_VERSION, FLEXIBLE_VERSION, RESPONSE_TYPE = 9, 7, True, _OffsetsResponse
    SCHEMA = Schema(
        ("group", TEXT),
        ("topics", CompactArray(("name", TEXT), ("partitions", CompactArray(Int32)), TAGS)),
        ("require_stable", Boolean),
        TAGS,
    )


class FetchOffsets(Request[_OffsetsRequest]):
    API_KEY = 9

    def __init__(self, group: str, partitions: dict[str, list[int]], *, stable: bool) -> None:
        self._fields: tuple[Any, ...] = (group, [(*each, {}) for each in partitions.items()], stable, {})

    def build(self, request_struct_class: Any) -> Any:
        return request_struct_class(*self._fields)


class _CommitResponse(Response):
    topics: list[Any]
    API_KEY, API_VERSION = 28, 3
    _PARTITION = (("index", Int32), ("error_code", Int16), TAGS)
    SCHEMA = Schema(
        ("throttle_time_ms", Int32),
        ("topics", CompactArray(("name", TEXT), ("partitions", CompactArray(*_PARTITION)), TAGS)),
        TAGS,
    )

    @property
    def errors(self) -> list[tuple[str, list[tuple[int, int]]]]:
        """As in version 0, for aiokafka's handler."""
        return [(name, [(index, code) for index, code, _ in partitions]) for name, partitions, _ in self.topics]


class _CommitRequest(RequestStruct):
    API_KEY, API_VERSION, FLEXIBLE_VERSION, RESPONSE_TYPE = 28, 3, True, _CommitResponse
    _PARTITION = (("index", Int32), ("offset", Int64), ("epoch", Int32), ("note", TEXT), TAGS)
    SCHEMA = Schema(
        ("transactional_id", TEXT),
        ("group", TEXT),
        ("producer_id", Int64),
        ("producer_epoch", Int16),
        ("generation", Int32),
        ("member_id", TEXT),
        ("instance_id", TEXT),
        ("topics", CompactArray(("name", TEXT), ("partitions", CompactArray(*_PARTITION)), TAGS)),
        TAGS,
    )


class CommitAsMember(Request[_CommitRequest]):
    API_KEY = 28

    def __init__(self, anonymous: TxnOffsetCommitRequest, generation: int, member_id: str) -> None:
        self._old, self._member = anonymous.build(TxnOffsetCommitRequest_v0), (generation, member_id, None)

    def build(self, request_struct_class: Any) -> Any:
        old: Any = self._old
        topics: list[Any] = [
            (name, [(index, offset, -1, note, {}) for index, offset, note in partitions], {})
            for name, partitions in old.topics
        ]
        return request_struct_class(
            old.transactional_id, old.group_id, old.producer_id, old.producer_epoch, *self._member, topics, {}
        )
