"""Faust, fitted to the monitor: it reads committed records only, a fetch at a time, from the state's offsets.

Faust spends far longer on an event than the monitor does on a record, so each event here is a whole batch.
Faust's own offset tracking is off. It can skip records, and cannot commit together with SQLite.
"""

import asyncio
import hashlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import faust
from aiokafka import TopicPartition
from aiokafka.errors import KafkaError
from faust.transport.drivers import aiokafka as driver

from calibrant_stream.config import Kafka
from calibrant_stream.kafka.clients import new_consumer
from calibrant_stream.kafka.topics import Topic

FETCH_RECORDS = 4096
MOST_QUEUED_BATCHES = 4


@dataclass(frozen=True)
class Fetched:
    partition: TopicPartition
    after: int  # the offset from which this fetch went on: none is missing between it and the records
    records: list[Any]
    end: int  # of the partition


class BatchApp(faust.App):  # type: ignore[misc]
    """`resume` gives the offset from which to read each partition; `backlog`, how many batches await the agent."""

    class BootStrategy(faust.App.BootStrategy):  # type: ignore[misc]
        enable_kafka_producer = False
        enable_web = False

    def __init__(
        self, kafka: Kafka, sources: list[Topic], resume: Callable[[], Mapping[TopicPartition, int]], datadir: str
    ) -> None:
        self.kafka, self.sources, self.resume = kafka, sources, resume
        self.backlog: Callable[[], int] = int
        super().__init__(
            kafka.group("monitor"),
            datadir=datadir,
            web_enabled=False,
            topic_disable_leader=True,
            topic_allow_declare=False,
            stream_wait_empty=False,
            stream_recovery_delay=0,
            broker_session_timeout=kafka.session_timeout_s,
            loop=asyncio.get_running_loop(),
        )

    def batches(self) -> Any:
        """A channel of Fetched."""
        return self.topic(*(source.name for source in self.sources), schema=_Undecoded(), acks=False)

    async def raise_if_broken(self) -> None:
        """Faust fetches past the client, and so would never see the group's errors by itself."""
        if self._crash_reason:
            raise self._crash_reason
        await self.consumer._thread.call_thread(self.consumer._thread.check_errors)

    def _new_transport(self) -> Any:
        return _Transport(self.conf.broker_consumer, self)


class _Undecoded(faust.Schema):  # type: ignore[misc]
    def loads_value(self, app: Any, message: Any, **options: Any) -> Any:
        return message.value


class _Thread(driver.AIOKafkaConsumerThread):  # type: ignore[misc]
    def __post_init__(self) -> None:
        super().__post_init__()
        self._next: dict[TopicPartition, int] = {}

    def _create_worker_consumer(self, transport: Any) -> Any:
        # A fixed instance id lets a restarted monitor take over at once, and keeps two from splitting the
        # partitions. It also keeps the old assignment, so the id changes when the topics do.
        instance = f"monitor-{hashlib.sha256(repr(self.app.sources).encode()).hexdigest()[:12]}"
        return new_consumer(self.app.kafka, "monitor", group_instance_id=instance, max_poll_records=FETCH_RECORDS)

    async def seek_to_committed(self) -> Any:
        return await self.call_thread(self._seek_all, self.app.resume())

    async def _seek_all(self, offsets: Mapping[TopicPartition, int]) -> dict[TopicPartition, int]:
        consumer = self._ensure_consumer()
        self._next = {partition: offsets.get(partition, 0) for partition in consumer.assignment()}
        for partition, offset in self._next.items():
            consumer.seek(partition, offset)
        return dict(self._next)

    async def _fetch_records(self, consumer: Any, active_partitions: Any, **limits: Any) -> Any:
        batches = {}
        for partition, records in (await super()._fetch_records(consumer, active_partitions, **limits)).items():
            fetched = Fetched(
                partition, self._next.get(partition, records[0].offset), records, consumer.highwater(partition)
            )
            batches[partition] = [replace(records[-1], key=None, value=fetched, headers=())]
            self._next[partition] = records[-1].offset + 1
        return batches

    async def on_partitions_revoked(self, revoked: Any) -> None:
        self._next = {}
        await super().on_partitions_revoked(revoked)

    async def check_errors(self) -> None:
        self._ensure_consumer()._coordinator.check_errors()

    async def show_progress(self, offsets: Mapping[TopicPartition, int]) -> None:
        consumer = self._ensure_consumer()
        if owned := {partition: offsets[partition] for partition in consumer.assignment() & offsets.keys()}:
            with suppress(KafkaError, TimeoutError):
                await asyncio.wait_for(consumer.commit(owned), 1)

    def verify_event_path(self, now: float, tp: Any) -> None:
        """Faust's check for stalled streams reads the offset tracking that is off."""


class _Consumer(driver.Consumer):  # type: ignore[misc]
    def _new_consumer_thread(self) -> _Thread:
        return _Thread(self, loop=self.loop, beacon=self.beacon)

    async def _getmany(self, active_partitions: Any, timeout: float) -> Any:
        while self.app.backlog() >= MOST_QUEUED_BATCHES:
            await asyncio.sleep(0.001)
        return await super()._getmany(active_partitions, timeout)

    async def commit(self, topics: Any = None, start_new_transaction: bool = True) -> bool:
        """Copy the state's offsets to the group, where lag dashboards look. They are never read back."""
        if self.flow_active and self._thread._consumer is not None:
            await self._thread.call_thread(self._thread.show_progress, self.app.resume())
        return True


class _Transport(driver.Transport):  # type: ignore[misc]
    Consumer = _Consumer
