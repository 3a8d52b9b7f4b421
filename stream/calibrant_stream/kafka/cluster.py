"""Questions to the cluster that need no consumer. They go over bare connections, as aiokafka's clients hide errors."""

import asyncio
import ssl
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection
from typing import Any, NamedTuple, TypeVar

from aiokafka import OffsetAndMetadata, TopicPartition, errors
from aiokafka.conn import AIOKafkaConnection, collect_hosts, create_conn
from aiokafka.protocol.admin import DescribeGroupsRequest
from aiokafka.protocol.api import Request
from aiokafka.protocol.coordination import FindCoordinatorRequest
from aiokafka.protocol.fetch import FetchRequest
from aiokafka.protocol.offset import OffsetRequest
from aiokafka.record.memory_records import MemoryRecords

from calibrant_models.errors import UserError
from calibrant_stream.config import Kafka
from calibrant_stream.kafka.clients import TRANSIENT_ERRORS, connection, servers
from calibrant_stream.kafka.patches import UnstableOffsetCommit
from calibrant_stream.kafka.protocol import DescribeTopics, FetchOffsets

T = TypeVar("T")
Address = tuple[str, int]
Offsets = dict[TopicPartition, int]
LATEST, EARLIEST = -1, -2
REQUEST_WITHIN_MS = 10_000
LOGIN_ERRORS = (errors.SaslAuthenticationFailed, errors.UnsupportedSaslMechanismError, errors.IllegalSaslStateError)
PASSING_REFUSALS = ("Too many connects", "Session too short")  # of Amazon MSK, in a failed login


class LogEntry(NamedTuple):
    """Whatever a log holds at an offset: a record, committed or not, or a transaction's marker."""

    timestamp: int
    key: bytes | None
    value: bytes | None


class Cluster:
    """A question that meets a change of leader, or an outage, is asked again for up to `patience_s`."""

    def __init__(self, kafka: Kafka, patience_s: float = 30) -> None:
        self.kafka, self._patience_s = kafka, patience_s
        self.brokers: dict[int, Address] = {}
        self._connections: dict[Address, AIOKafkaConnection] = {}
        self._leaders: dict[TopicPartition, Address] = {}
        self._coordinators: dict[str, Address] = {}
        self._connecting = asyncio.Lock()

    def close(self) -> None:
        while self._connections:
            self._connections.popitem()[1].close()

    async def describe(self, names: Collection[str]) -> dict[str, dict[str, Any]]:
        """Each topic's metadata, by name. It creates none, and is asked once."""
        response = (await self._ask_any(DescribeTopics(list(names)))).to_object()
        self.brokers = {broker["id"]: (broker["host"], broker["port"]) for broker in response["brokers"]}
        for topic in response["topics"]:
            for each in (each for each in topic["partitions"] if each["leader"] in self.brokers):
                self._leaders[TopicPartition(topic["name"], each["index"])] = self.brokers[each["leader"]]
        return {topic["name"]: topic for topic in response["topics"]}

    async def topic_id(self, name: str) -> str:
        return str((await self._retrying(lambda: self.describe([name])))[name]["id"])

    async def starts(self, partitions: Collection[TopicPartition]) -> Offsets:
        return await self._list_offsets(partitions, EARLIEST)

    async def ends(self, partitions: Collection[TopicPartition], *, stable: bool = False) -> Offsets:
        """If `stable`, the ends for a read_committed reader: where the oldest open transaction begins."""
        return await self._list_offsets(partitions, LATEST, stable)

    async def first_after(self, partition: TopicPartition, time_ms: int) -> int | None:
        offset = (await self._list_offsets([partition], time_ms + 1))[partition]
        return offset if offset >= 0 else None

    async def stored_at(self, partition: TopicPartition, offset: int) -> LogEntry | None:
        """None if retention or compaction has removed it."""

        async def ask() -> LogEntry | None:
            [leader] = await self._by_leader([partition])
            request = FetchRequest(0, 1, 1, 0, [(partition.topic, [(partition.partition, offset, 1)])])  # one batch
            [(_, [(_, code, *_, content)])] = (await self._send(leader, request)).topics
            if code == errors.OffsetOutOfRangeError.errno:
                return None
            _check(code, partition)
            found = (record for record in MemoryRecords(content).next_batch() or () if record.offset == offset)
            return next((LogEntry(record.timestamp or 0, record.key, record.value) for record in found), None)

        return await self._retrying(ask)

    async def committed(
        self, group: str, partitions: Collection[TopicPartition]
    ) -> dict[TopicPartition, OffsetAndMetadata]:
        """Those that have an offset. An open transaction may yet change them: see `undecided`."""
        return {
            partition: OffsetAndMetadata(found["offset"], found["note"] or "")
            for partition, found in (await self._group_offsets(group, partitions, stable=False)).items()
            if found["offset"] >= 0
        }

    async def undecided(self, group: str, partitions: Collection[TopicPartition]) -> list[TopicPartition]:
        """Those whose offset is part of an open transaction."""
        found = await self._group_offsets(group, partitions, stable=True)
        return [partition for partition, each in found.items() if each["error_code"]]

    async def has_members(self, group: str) -> bool:
        async def ask() -> bool:
            [(code, _, _, _, _, members, *_)] = (
                await self._ask_coordinator(group, DescribeGroupsRequest([group]))
            ).groups
            _check(code, group)
            return bool(members)

        return await self._retrying(ask)

    async def _list_offsets(
        self, partitions: Collection[TopicPartition], time_ms: int, stable: bool = False
    ) -> Offsets:
        async def ask() -> Offsets:
            offsets = {}
            for leader, own in (await self._by_leader(partitions)).items():
                topics = [(name, [(index, time_ms) for index in indexes]) for name, indexes in _by_topic(own).items()]
                for name, answers in (await self._send(leader, OffsetRequest(-1, int(stable), topics))).topics:
                    for index, code, _, offset, *_ in answers:
                        _check(code, partition := TopicPartition(name, index))
                        offsets[partition] = offset
            return offsets

        return await self._retrying(ask)

    async def _group_offsets(
        self, group: str, partitions: Collection[TopicPartition], *, stable: bool
    ) -> dict[TopicPartition, dict[str, Any]]:
        async def ask() -> dict[TopicPartition, dict[str, Any]]:
            request = FetchOffsets(group, _by_topic(partitions), stable=stable)
            response = (await self._ask_coordinator(group, request)).to_object()
            _check(response["error_code"], group)
            found = {
                TopicPartition(t["name"], each["index"]): each for t in response["topics"] for each in t["partitions"]
            }
            for partition, each in found.items():
                if each["error_code"] != UnstableOffsetCommit.errno:
                    _check(each["error_code"], partition)
            return found

        return await self._retrying(ask)

    async def _by_leader(self, partitions: Collection[TopicPartition]) -> dict[Address, list[TopicPartition]]:
        if unknown := {partition.topic for partition in partitions if partition not in self._leaders}:
            await self.describe(unknown)
        found = defaultdict(list)
        for partition in partitions:
            if partition not in self._leaders:
                raise errors.LeaderNotAvailableError(f"{partition.topic}, partition {partition.partition}")
            found[self._leaders[partition]].append(partition)
        return found

    async def _ask_coordinator(self, group: str, request: Request[Any]) -> Any:
        if group not in self._coordinators:
            found = await self._ask_any(FindCoordinatorRequest(group, 0))
            _check(found.error_code, group)
            self._coordinators[group] = (found.host, found.port)
        return await self._send(self._coordinators[group], request)

    async def _ask_any(self, request: Request[Any]) -> Any:
        kafka, reason = self.kafka, None
        for address in dict.fromkeys(
            [*self._connections, *((host, port) for host, port, _ in collect_hosts(servers(kafka)))]
        ):
            try:
                return await self._send(address, request)
            except TRANSIENT_ERRORS as error:
                reason = error
        # aiokafka takes a broker's refusal of a token for consent, and only finds the connection closed.
        doubt = ", or it refuses the token" if kafka.sasl_mechanism == "OAUTHBEARER" else ""
        raise ConnectionError(
            f"cannot reach Kafka at {kafka.bootstrap} by {kafka.security_protocol}{doubt} ({reason!r})"
        )

    async def _send(self, address: Address, request: Request[Any]) -> Any:
        kafka, where = self.kafka, f"{address[0]}:{address[1]}"
        try:
            async with self._connecting:
                if not (link := self._connections.get(address)) or not link.connected():
                    link = await create_conn(*address, request_timeout_ms=REQUEST_WITHIN_MS, **connection(kafka))
                    self._connections[address] = link
            return await link.send(request)
        except LOGIN_ERRORS as error:
            if any(words in str(error) for words in PASSING_REFUSALS):
                await asyncio.sleep(1)  # as MSK asks of a client that it has turned away
                raise ConnectionError(f"Kafka at {where} turns logins away for now ({error})") from None
            login, remedy = kafka.username, "Check username, sasl_mechanism and CALIBRANT_KAFKA__PASSWORD"
            if kafka.aws_region:
                login, remedy = "your AWS identity", "Check aws_region, and that identity's IAM policy"
            raise UserError(
                f"Kafka at {where} refused the login of {login} by {kafka.sasl_mechanism} ({error}). {remedy}."
            ) from None
        except ssl.SSLCertVerificationError as error:
            raise UserError(
                f"The certificate of {where} is not trusted: {error.verify_message}. Set ca_file."
            ) from None
        except NotImplementedError:
            raise UserError(
                f"Kafka at {where} lacks requests of version 2.8, which Calibrant needs. So does Azure Event Hubs."
            ) from None
        except TRANSIENT_ERRORS:
            if broken := self._connections.pop(address, None):
                broken.close()
            raise

    async def _retrying(self, ask: Callable[[], Awaitable[T]]) -> T:
        deadline = time.monotonic() + self._patience_s
        while True:
            try:
                return await ask()
            except TRANSIENT_ERRORS as error:
                self._leaders, self._coordinators = {}, {}
                if time.monotonic() > deadline or not getattr(error, "retriable", True):
                    raise
            await asyncio.sleep(0.1)


def _by_topic(partitions: Collection[TopicPartition]) -> dict[str, list[int]]:
    found = defaultdict(list)
    for partition in partitions:
        found[partition.topic].append(partition.partition)
    return found


def _check(code: int, subject: object) -> None:
    if code:
        raise errors.for_code(code)(subject)
