"""Faust, fitted to the monitor: it reads committed records only, a fetch at a time, from the store's positions.

Faust spends far longer on an event than the monitor does on a record, so each event here is a whole batch.
Faust's own offset tracking is off. It can skip records, and cannot commit together with SQLite.
Every use of Faust's private attributes is here. tests/stream/test_contracts.py checks that a release still has them.
"""

import asyncio
import hashlib
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Protocol

import faust
from aiokafka import AIOKafkaConsumer, ConsumerRecord, TopicPartition
from aiokafka.errors import KafkaError
from faust.transport.drivers import aiokafka as driver

from calibrant_stream.kafka.clients import StartOver, attempt_to_close, new_consumer
from calibrant_stream.kafka.cluster import Offsets
from calibrant_stream.kafka.membership import Cursor, Interrupted
from calibrant_stream.kafka.patches import raise_group_errors
from calibrant_stream.kafka.positions import Fetched, Position
from calibrant_stream.kafka.topics import Topic
from calibrant_stream.runtime.lifecycle import Context, until_first

FETCH_RECORDS = 4096
MOST_QUEUED_BATCHES = 4


class Reader(Protocol):
    def positions(self) -> Mapping[TopicPartition, Position]: ...

    async def resume(self) -> Offsets: ...

    async def take(self, fetched: Fetched) -> bool:
        """False, with nothing applied, if records before this batch have been missed."""


async def run_agent(context: Context, sources: list[Topic], reader: Reader) -> None:
    """Until told to stop. Any failure is raised, where Faust would restart the agent and go on without that batch."""

    async def agent(stream: Any) -> None:
        app.queue = stream.channel.queue
        try:
            async for fetched in stream:
                if not await reader.take(fetched):
                    await app.consumer.perform_seek()
        except Exception as error:
            app.failure = error
            await asyncio.Future()

    async def until_stopped() -> None:
        await app.start()
        while await context.pause(0.1):
            if crash := app.crash_reason:
                raise crash if isinstance(crash, KafkaError) else StartOver(f"Faust has stopped with {crash!r}")
            await app.consumer._thread.call_thread(app.consumer._thread.check_errors)
            context.endpoints.working = bool(app.consumer.assignment())

    async def until_failed() -> None:
        while not app.failure:
            await asyncio.sleep(0.05)
        raise app.failure

    with tempfile.TemporaryDirectory(prefix="calibrant-") as scratch:
        app = _App(context, sources, reader, scratch)
        channel = app.topic(*(source.name for source in sources), schema=_Undecoded(), acks=False)
        app.agent(channel, name="monitor")(agent)
        app.finalize()
        try:
            await until_first(until_stopped(), until_failed())
        finally:
            app.closed = True
            await attempt_to_close(app.stop())


class _App(faust.App):  # type: ignore[misc]
    class BootStrategy(faust.App.BootStrategy):  # type: ignore[misc]
        enable_kafka_producer = False
        enable_web = False

    def __init__(self, context: Context, sources: list[Topic], reader: Reader, datadir: str) -> None:
        self.kafka, self.sources, self.reader, self.closed = context.config.kafka, sources, reader, False
        self.queue: asyncio.Queue[object] = asyncio.Queue()  # of the batches that await the agent
        self.failure: Exception | None = None
        super().__init__(
            self.kafka.group("monitor"),
            datadir=datadir,
            web_enabled=False,
            topic_disable_leader=True,
            topic_allow_declare=False,
            stream_wait_empty=False,
            stream_recovery_delay=0,
            broker_session_timeout=self.kafka.session_timeout_s,
            loop=asyncio.get_running_loop(),
        )

    def _new_transport(self) -> Any:
        return _Transport(self.conf.broker_consumer, self)


class _Undecoded(faust.Schema):  # type: ignore[misc]
    def loads_value(self, app: Any, message: Any, **options: Any) -> Any:
        return message.value


class _Thread(driver.AIOKafkaConsumerThread):  # type: ignore[misc]
    def _create_worker_consumer(self, transport: Any) -> AIOKafkaConsumer:
        # A fixed instance id lets a restarted monitor take over at once, and keeps two from splitting the
        # partitions. It also keeps the old assignment, so the id changes when the topics do.
        sources = ", ".join(f"Topic(name={t.name!r}, id={t.id!r}, partitions={t.partitions})" for t in self.app.sources)
        instance = f"monitor-{hashlib.sha256(f'[{sources}]'.encode()).hexdigest()[:12]}"
        consumer = new_consumer(self.app.kafka, "monitor", group_instance_id=instance, max_poll_records=FETCH_RECORDS)
        self._cursor = Cursor(consumer)
        return consumer

    async def seek_to_committed(self) -> Offsets:
        try:
            assigned = await self.call_thread(self._connect)
            offsets = {
                partition: offset
                for partition, offset in (await self.app.reader.resume()).items()
                if partition in assigned
            }
            await self.call_thread(self._seek, offsets)
        except Exception as error:
            self.app.failure = error
            return {}
        return offsets

    async def _connect(self) -> set[TopicPartition]:
        await self._cursor.connect(assigned := set(self._ensure_consumer().assignment()))
        return assigned

    async def _seek(self, offsets: Offsets) -> None:
        self._cursor.seek(
            {partition: offsets[partition] for partition in self._ensure_consumer().assignment() & offsets.keys()}
        )

    async def _fetch_records(self, consumer: AIOKafkaConsumer, active_partitions: Any, **limits: Any) -> Any:
        try:
            batch = await self._cursor.follow(super()._fetch_records(consumer, active_partitions, **limits))
        except Interrupted as interruption:
            self.app.failure, self._cursor.next, batch = interruption, {}, []
        return {
            each.partition: [ConsumerRecord(*each.partition, each.until - 1, 0, 0, None, each, None, 0, 0, ())]
            for each in batch
        }

    async def on_partitions_revoked(self, revoked: Any) -> None:
        self._cursor.next = {}
        await super().on_partitions_revoked(revoked)

    async def check_errors(self) -> None:
        """Faust fetches past the client, and so would never see the group's errors by itself."""
        raise_group_errors(self._ensure_consumer())

    async def show_progress(self, positions: Mapping[TopicPartition, Position]) -> None:
        consumer = self._ensure_consumer()
        if owned := {partition: positions[partition].offset for partition in consumer.assignment() & positions.keys()}:
            with suppress(KafkaError, TimeoutError):
                await asyncio.wait_for(consumer.commit(owned), 1)

    def verify_event_path(self, now: float, tp: Any) -> None:
        """Faust's check for stalled streams reads the offset tracking that is off."""


class _Consumer(driver.Consumer):  # type: ignore[misc]
    def _new_consumer_thread(self) -> _Thread:
        return _Thread(self, loop=self.loop, beacon=self.beacon)

    async def _getmany(self, active_partitions: Any, timeout: float) -> Any:
        while self.app.queue.qsize() >= MOST_QUEUED_BATCHES:
            await asyncio.sleep(0.001)
        return await super()._getmany(active_partitions, timeout)

    async def commit(self, topics: Any = None, start_new_transaction: bool = True) -> bool:
        """Copy the store's offsets to the group, where lag dashboards look. Reading never resumes from them."""
        if self.flow_active and self._thread._consumer is not None and not self.app.closed:
            await self._thread.call_thread(self._thread.show_progress, self.app.reader.positions())
        return True


class _Transport(driver.Transport):  # type: ignore[misc]
    Consumer = _Consumer
