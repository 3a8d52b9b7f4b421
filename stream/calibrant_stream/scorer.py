"""The scorer: narratives in, calibrated records out, exactly once.

Three batches are in flight, so that fetching, tokenizing, encoding and committing overlap. While all three
are busy, records gather in the consumer, and so batches grow with the load.
"""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any, Protocol

from aiokafka import TopicPartition

from calibrant_models.scoring import CLOCK, Model
from calibrant_stream.batches import Batch, Result, score_batch
from calibrant_stream.cards import announce
from calibrant_stream.clients import new_consumer, new_producer, running
from calibrant_stream.lifecycle import Context, keep_working
from calibrant_stream.membership import Membership
from calibrant_stream.offsets import committed_offset
from calibrant_stream.tasks import until_all, until_first
from calibrant_stream.topics import Topics
from calibrant_stream.transaction import commit

IN_FLIGHT = 3
IDLE_POLL_S = 0.25
MOST_BATCH_BYTES = 16 * 2**20


class ModelSource(Protocol):
    model: Model

    async def follow(self) -> None:
        """Keep `model` up to date, for ever."""


@dataclass(frozen=True)
class _Job:
    epoch: int
    began: float
    results: asyncio.Future[dict[TopicPartition, Result]]


class Scorer:
    def __init__(self, context: Context, source: ModelSource) -> None:
        self._context, self._source, self._kafka = context, source, context.config.kafka
        self._pool = ThreadPoolExecutor(IN_FLIGHT, "batch")
        self._records = context.operations.counter("records", "Input records committed, by outcome", "outcome")
        self._seconds = context.operations.histogram("batch_seconds", "From a batch's start to its commit")

    async def run(self) -> None:
        await keep_working(self._context, self._work)

    async def _work(self, topics: Topics) -> None:
        await announce(self._kafka, self._source.model.card)
        if self._kafka.start == "latest":
            await self._skip_history(topics)
        producers: dict[TopicPartition, Any] = {}
        async with AsyncExitStack() as started, running(new_consumer(self._kafka, "scorer")) as consumer:

            async def start_producer(partition: TopicPartition) -> None:
                producer = new_producer(self._kafka, self._kafka.transactional_id(partition.partition))
                producers[partition] = await started.enter_async_context(running(producer))

            async def resume(partitions: set[TopicPartition]) -> dict[TopicPartition, int]:
                # In this order: starting a producer fences the partition's last owner and settles its
                # transaction, and only then is the committed offset final.
                await until_all(*map(start_producer, partitions))
                return {partition: await committed_offset(consumer, partition) or 0 for partition in partitions}

            member = Membership(self._context, consumer, topics["narratives"].name, resume, started.aclose)
            jobs: asyncio.Queue[_Job] = asyncio.Queue()
            slots = asyncio.Semaphore(IN_FLIGHT)
            await until_first(
                self._fetch(member, jobs, slots),
                self._commit(member, producers, topics, jobs, slots),
                self._source.follow(),
            )

    async def _fetch(self, member: Membership, jobs: asyncio.Queue[_Job], slots: asyncio.Semaphore) -> None:
        while await slots.acquire() and not self._context.stop.is_set():
            if not (batch := await self._gather(member)):
                slots.release()
                continue
            scored_at_us = CLOCK.reserve(sum(map(len, batch.values())))
            results = self._pool.submit(score_batch, self._source.model, batch, scored_at_us)
            jobs.put_nowait(_Job(member.epoch, time.monotonic(), asyncio.wrap_future(results)))
        await jobs.join()

    async def _gather(self, member: Membership) -> Batch:
        """Until the batch is full, or its first record has waited for the deadline."""
        settings, size = self._context.config.scorer, 0
        batch = fetched = await member.poll(IDLE_POLL_S, settings.batch_size)
        epoch, deadline = member.epoch, time.monotonic() + settings.deadline_ms / 1000
        while batch and (room := settings.batch_size - sum(map(len, batch.values()))):
            size += sum(record.serialized_value_size for records in fetched.values() for record in records)
            if size > MOST_BATCH_BYTES or (left := deadline - time.monotonic()) <= 0:
                break
            fetched = await member.poll(left, room)
            if member.epoch != epoch:  # what came before the rebalance will be fetched again
                return fetched
            for partition, records in fetched.items():
                batch.setdefault(partition, []).extend(records)
        return batch

    async def _commit(
        self,
        member: Membership,
        producers: dict[TopicPartition, Any],
        topics: Topics,
        jobs: asyncio.Queue[_Job],
        slots: asyncio.Semaphore,
    ) -> None:
        group = self._kafka.group("scorer")
        while True:
            job = await jobs.get()
            results = await job.results
            async with member.lock:
                if job.epoch == member.epoch:
                    await until_all(*(commit(producers[p], topics, group, p, r) for p, r in results.items()))
                    self._seconds.observe(time.monotonic() - job.began)
                    for result in results.values():
                        for outcome, count in result.outcomes.items():
                            self._records.labels(outcome).inc(count)
            slots.release()
            jobs.task_done()

    async def _skip_history(self, topics: Topics) -> None:
        """Commit a new group's starting point at once, so that a crash cannot move it past unread records."""
        partitions = [TopicPartition(topics["narratives"].name, n) for n in range(topics["narratives"].partitions)]
        async with running(new_consumer(self._kafka, "scorer")) as consumer:
            consumer.assign(partitions)
            if {await committed_offset(consumer, partition) for partition in partitions} == {None}:
                await consumer.commit(await consumer.end_offsets(partitions))
