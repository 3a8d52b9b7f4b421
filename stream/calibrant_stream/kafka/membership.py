"""A place in a consumer group, for roles that decide for themselves where each partition resumes."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from aiokafka import ConsumerRebalanceListener, TopicPartition

from calibrant_stream.runtime.lifecycle import Context

Resume = Callable[[set[TopicPartition]], Awaitable[dict[TopicPartition, int]]]
Release = Callable[[], Awaitable[None]]


class Membership(ConsumerRebalanceListener):  # type: ignore[misc]
    """Work is committed under `lock`, and only if `epoch` is still what it was when its records were polled."""

    def __init__(self, context: Context, consumer: Any, topic: str, resume: Resume, release: Release) -> None:
        self.lock, self.epoch = asyncio.Lock(), 0
        self._operations, self._consumer, self._resume, self._release = context.endpoints, consumer, resume, release
        self._next: dict[TopicPartition, int] = {}
        self._failure: Exception | None = None  # aiokafka only logs what a listener raises
        consumer.subscribe([topic], listener=self)

    async def poll(self, timeout_s: float, most: int) -> dict[TopicPartition, list[Any]]:
        fetched = await self._consumer.getmany(timeout_ms=timeout_s * 1000, max_records=most)
        if self._failure:
            raise self._failure
        # Records can arrive before `resume` has said where to start. They are fetched again after the seek.
        fetched = {partition: records for partition, records in fetched.items() if partition in self._next}
        self._next |= {partition: records[-1].offset + 1 for partition, records in fetched.items()}
        owned = self._next.keys() & self._consumer.assignment()
        self._operations.lag.set(sum(max((self._consumer.highwater(p) or 0) - self._next[p] - 1, 0) for p in owned))
        return fetched

    async def caught_up(self) -> bool:
        """Whether every committed record of its partitions, paused ones aside, has been polled."""
        for partition in (self._next.keys() & self._consumer.assignment()) - self._consumer.paused():
            end = self._consumer.last_stable_offset(partition)
            if end is None or await self._consumer.position(partition) < end:
                return False
        return True

    async def on_partitions_revoked(self, revoked: set[TopicPartition]) -> None:
        self._next = {}
        async with self.lock:
            self.epoch += 1
            try:
                await self._release()
            except Exception as error:
                self._failure = error

    async def on_partitions_assigned(self, assigned: set[TopicPartition]) -> None:
        async with self.lock:
            try:
                starts = await self._resume(assigned)
                for partition, offset in starts.items():
                    self._consumer.seek(partition, offset)
            except Exception as error:
                self._failure = error
            else:
                self._next, self._operations.working = starts, True
