"""Reading as a member of a group, for roles that decide for themselves where each partition resumes."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence

from aiokafka import AIOKafkaConsumer, ConsumerRebalanceListener, TopicPartition
from aiokafka.errors import NoOffsetForPartitionError, OffsetOutOfRangeError

from calibrant_stream.codecs.records import Record
from calibrant_stream.kafka.clients import StartOver
from calibrant_stream.kafka.cluster import Offsets
from calibrant_stream.kafka.patches import connect_to_leader, fetch_connection
from calibrant_stream.kafka.positions import Fetched

Resume = Callable[[set[TopicPartition]], Awaitable[Offsets]]
Release = Callable[[], Awaitable[None]]


class Interrupted(StartOver):
    """The log may have changed under the reader, so its positions must be located again."""


class Cursor:
    """A consumer's unbroken run through its partitions.

    A log goes back only when its broker restarts or another takes over, and either changes the connection.
    """

    def __init__(self, consumer: AIOKafkaConsumer) -> None:
        self._consumer = consumer
        self._connections: dict[TopicPartition, object] = {}
        self.next: Offsets = {}

    async def connect(self, partitions: Collection[TopicPartition]) -> None:
        """Call it before locating the positions."""
        self.next = {}
        for partition in partitions:
            await connect_to_leader(self._consumer, partition)
        self._connections = {partition: fetch_connection(self._consumer, partition) for partition in partitions}

    def seek(self, offsets: Offsets) -> None:
        for partition, offset in offsets.items():
            self._consumer.seek(partition, offset)
        self.next = dict(offsets)

    async def follow(self, polling: Awaitable[Mapping[TopicPartition, Sequence[Record]]]) -> list[Fetched]:
        """Records that come before `seek` are dropped, to be fetched again after it."""
        try:
            records = await polling
        except NoOffsetForPartitionError:
            return []
        except OffsetOutOfRangeError as error:
            if not self.next:
                return []
            raise Interrupted(f"an offset is no longer in its log: {error.args[0]}") from None
        found = []
        for partition, after in list(self.next.items()):
            connection, until = fetch_connection(self._consumer, partition), await self._consumer.position(partition)
            if (connection or until > after) and (not connection or connection is not self._connections[partition]):
                raise Interrupted(
                    f"the connection to the leader of {partition.topic}, partition {partition.partition}, is new"
                )
            if until > after:
                found.append(Fetched(partition, after, list(records.get(partition, ())), until))
                self.next[partition] = until
        return found


class Membership(ConsumerRebalanceListener):
    """Work is committed under `lock`, and only if `epoch` is still what it was when its records were polled."""

    def __init__(self, consumer: AIOKafkaConsumer, topic: str, resume: Resume, release: Release) -> None:
        self.lock, self.epoch = asyncio.Lock(), 0
        self._consumer, self._cursor, self._resume, self._release = consumer, Cursor(consumer), resume, release
        self._assigned: set[TopicPartition] | None = None
        self._resumed = False
        self._failure: Exception | None = None  # aiokafka only logs what a listener raises
        consumer.subscribe([topic], listener=self)

    async def poll(self, timeout_s: float, most: int) -> list[Fetched]:
        if self._failure:
            raise self._failure
        if not self._resumed:
            async with self.lock:
                await self._take_over()
        try:
            return await self._cursor.follow(self._consumer.getmany(timeout_ms=int(timeout_s * 1000), max_records=most))
        except Interrupted:
            self.resume_again()
            return []

    def resume_again(self) -> None:
        """Drop the work in hand, and have the next poll resume from what is committed, without leaving the group."""
        self._resumed, self._cursor.next = False, {}
        self.epoch += 1

    def caught_up(self) -> bool:
        """Whether every committed record of its partitions has been polled."""
        ends = {each: self._consumer.last_stable_offset(each) for each in self._cursor.next}
        settled = self._resumed or self._assigned is None
        return settled and all(end is not None and self._cursor.next[each] >= end for each, end in ends.items())

    async def on_partitions_revoked(self, revoked: Collection[TopicPartition]) -> None:
        async with self.lock:
            self._assigned = None
            self.resume_again()
            try:
                await self._release()
            except Exception as error:
                self._failure = error

    async def on_partitions_assigned(self, assigned: Collection[TopicPartition]) -> None:
        self._assigned = set(assigned)

    async def _take_over(self) -> None:
        if self._assigned is not None and not self._failure:
            await self._release()
            await self._cursor.connect(self._assigned)
            self._cursor.seek(await self._resume(self._assigned))
            self._resumed = True
