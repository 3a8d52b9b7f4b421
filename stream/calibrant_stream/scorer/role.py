"""The scorer: narratives in, calibrated records out, exactly once.

Three batches are in flight, so that fetching, tokenizing, encoding and committing overlap. While all three
are busy, records gather in the consumer, and so batches grow with the load.
"""

import asyncio
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from aiokafka import TopicPartition

from calibrant_models.scoring import CLOCK, Model
from calibrant_stream.kafka.cards import announce
from calibrant_stream.kafka.clients import fence, new_consumer, new_producer, running
from calibrant_stream.kafka.membership import Membership
from calibrant_stream.kafka.offsets import commit_as_member, committed, committed_offset
from calibrant_stream.kafka.topics import Topics
from calibrant_stream.runtime.lifecycle import Context, keep_working
from calibrant_stream.runtime.tasks import until_all, until_first
from calibrant_stream.scorer.batches import Result, score_batch
from calibrant_stream.scorer.gathering import fetch_settings, gather
from calibrant_stream.scorer.transaction import commit

log = logging.getLogger(__name__)
IN_FLIGHT = 3
CLOCK_SKEW_S = 60


class ModelSource(Protocol):
    model: Model

    async def follow(self) -> None:
        """Keep `model` up to date, for ever."""


@dataclass(frozen=True)
class _Job:
    epoch: int
    began: float
    result: asyncio.Future[Result]


class Scorer:
    def __init__(self, context: Context, source: ModelSource) -> None:
        self._context, self._source, self._kafka = context, source, context.config.kafka
        self._settings = context.config.scorer
        self._producer: Any = None
        self._pool = ThreadPoolExecutor(IN_FLIGHT, "batch")
        self._records = context.endpoints.counter("records", "Input records committed, by outcome", "outcome")
        self._seconds = context.endpoints.histogram("batch_seconds", "From a batch's start to its commit")

    async def run(self) -> None:
        await keep_working(self._context, self._work)

    async def _work(self, topics: Topics) -> None:
        await announce(self._kafka, self._source.model.card)
        if self._kafka.start == "latest":
            await self._skip_history(topics)
        consumer = new_consumer(self._kafka, "scorer", **fetch_settings(self._settings))
        async with AsyncExitStack() as started, running(consumer):
            resume = partial(self._take_over, consumer, started)
            member = Membership(self._context, consumer, topics["narratives"].name, resume, started.aclose)
            jobs: asyncio.Queue[_Job] = asyncio.Queue()
            slots = asyncio.Semaphore(IN_FLIGHT)
            await until_first(
                self._fetch(member, jobs, slots), self._commit(member, topics, jobs, slots), self._source.follow()
            )

    async def _take_over(
        self, consumer: Any, started: AsyncExitStack, partitions: set[TopicPartition]
    ) -> dict[TopicPartition, int]:
        """Where each partition resumes.

        A scorer commits under the transactional id of its first partition. Starting a producer under each of the
        others ends whatever a dead scorer left open there, which would hold up readers until it timed out.
        """
        if not partitions:
            return {}
        own, *others = (self._kafka.transactional_id(each.partition) for each in sorted(partitions))
        self._producer = new_producer(self._kafka, own)
        await until_all(
            started.enter_async_context(running(self._producer)), *(fence(self._kafka, id_) for id_ in others)
        )
        commit_as_member(self._producer, consumer)
        found = {partition: await committed(consumer, partition) for partition in partitions}
        clocks = [int(each.metadata) for each in found.values() if each and each.metadata.isdecimal()]
        CLOCK.move_past(latest_us := max(clocks, default=0))
        if (ahead_s := latest_us / 1e6 - time.time()) > CLOCK_SKEW_S:
            log.warning("An earlier scorer's clock was %.0f s ahead. scored_at stays ahead, to keep its order", ahead_s)
        return {partition: each.offset if each else 0 for partition, each in found.items()}

    async def _fetch(self, member: Membership, jobs: asyncio.Queue[_Job], slots: asyncio.Semaphore) -> None:
        while await slots.acquire() and not self._context.stop.is_set():
            if not (batch := await gather(member, self._settings)):
                slots.release()
                continue
            scored_at_us = CLOCK.reserve(sum(map(len, batch.values())))
            result = self._pool.submit(score_batch, self._source.model, self._settings, batch, scored_at_us)
            jobs.put_nowait(_Job(member.epoch, time.monotonic(), asyncio.wrap_future(result)))
        await jobs.join()

    async def _commit(
        self, member: Membership, topics: Topics, jobs: asyncio.Queue[_Job], slots: asyncio.Semaphore
    ) -> None:
        while True:
            job = await jobs.get()
            result = await job.result
            async with member.lock:
                if job.epoch == member.epoch:
                    await commit(self._producer, topics, self._kafka.group("scorer"), result)
                    self._seconds.observe(time.monotonic() - job.began)
                    for outcome, count in result.outcomes.items():
                        self._records.labels(outcome).inc(count)
            slots.release()
            jobs.task_done()

    async def _skip_history(self, topics: Topics) -> None:
        """Commit a new group's starting point at once, so that a crash cannot move it past unread records."""
        partitions = [TopicPartition(topics["narratives"].name, n) for n in range(topics["narratives"].partitions)]
        async with running(new_consumer(self._kafka, "scorer")) as consumer:
            consumer.assign(partitions)
            if {await committed_offset(consumer, partition, stable=False) for partition in partitions} == {None}:
                await consumer.commit(await consumer.end_offsets(partitions))
