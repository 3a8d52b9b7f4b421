"""A role's life: wait for the cluster, work until told to stop, and start over after a passing fault.

Starting over is always safe, because each role resumes from what it has durably committed.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import TypeVar

from aiokafka import TopicPartition

from calibrant_stream.codecs.records import RegistryUnavailable
from calibrant_stream.config import Config
from calibrant_stream.kafka.backlog import Backlog, Lag
from calibrant_stream.kafka.clients import TRANSIENT_ERRORS, StartOver
from calibrant_stream.kafka.cluster import Cluster
from calibrant_stream.kafka.positions import Gap, Position
from calibrant_stream.kafka.topics import NEEDS, Topics, explain_refusal, prepare_topics
from calibrant_stream.runtime.endpoints import Endpoints

log = logging.getLogger(__name__)
T = TypeVar("T")
CHECK_EVERY_S = 2
LONGEST_PAUSE_S = 8
DRAIN_WITHIN_S = 25
Positions = Callable[[Topics], Mapping[TopicPartition, Position]]


@dataclass(frozen=True)
class Context:
    config: Config
    endpoints: Endpoints
    stop: asyncio.Event

    async def pause(self, seconds: float) -> bool:
        """Sleep, unless told to stop. Says whether to go on."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self.stop.wait(), seconds)
        return not self.stop.is_set()

    async def ask_registry(self, ask: Callable[[T], None], about: T) -> None:
        """A registry that is down is waited for, and the role is not ready meanwhile."""
        try:
            while True:
                try:
                    return await asyncio.to_thread(ask, about)
                except RegistryUnavailable as outage:
                    if not self.endpoints.waiting:
                        log.warning("Waiting, as %s", outage)
                    self.endpoints.waiting = str(outage)
                    if not await self.pause(CHECK_EVERY_S / 2):
                        raise
        finally:
            self.endpoints.waiting = ""

    def report(self, gaps: list[Gap]) -> None:
        for gap in gaps:
            log.error("%s", gap.describe(self.endpoints.role))
            self.endpoints.gaps.labels(gap.cause).inc()


class Lifecycle:
    """`positions` gives the role's own, if they are not those of its group."""

    def __init__(self, context: Context, positions: Positions | None = None) -> None:
        self._context, self._endpoints, self._kafka = context, context.endpoints, context.config.kafka
        self._positions, self._needs = positions, NEEDS[context.endpoints.role]
        self._topics: Topics = {}
        self.also_watched: Topics = {}
        self.lag: Lag | None = None

    async def run(self, work: Callable[[Cluster, Topics], Awaitable[None]]) -> None:
        await until_first(self._keep_working(work), self._watch(), self._drain_deadline())

    async def _keep_working(self, work: Callable[[Cluster, Topics], Awaitable[None]]) -> None:
        pause_s = 0.0
        while await self._context.pause(pause_s):
            began = time.monotonic()
            try:
                with closing(Cluster(self._kafka)) as cluster:
                    self._topics = topics = await prepare_topics(cluster, self._needs)
                    self._endpoints.connected = True
                    await until_first(work(cluster, topics), self._until_changed(topics))
            except TRANSIENT_ERRORS as error:
                if refusal := explain_refusal(error, self._kafka, self._endpoints.role):
                    raise refusal from None
                pause_s = 0.25 if time.monotonic() - began > 10 else min(2 * pause_s + 0.25, LONGEST_PAUSE_S)
                self._endpoints.restarts.inc()
                log.warning("Starting over in %.1f s, from what is committed: %s", pause_s, str(error) or repr(error))
            finally:
                self._endpoints.working = False

    async def _until_changed(self, topics: Topics) -> None:
        while self._topics == topics:
            await asyncio.sleep(0.2)
        raise StartOver("a topic was made anew, or has more partitions")

    async def _watch(self) -> None:
        """Beside the work and not in it, so that what it reports stays true while the work is stuck."""
        endpoints, backlog = self._endpoints, Backlog(self._endpoints.role)
        with closing(Cluster(self._kafka, patience_s=CHECK_EVERY_S)) as cluster:
            while True:
                await asyncio.sleep(CHECK_EVERY_S if self.lag or not endpoints.connected else 0.2)
                try:
                    self._topics = topics = await prepare_topics(cluster, self._needs)
                    positions = self._positions(topics) if self._positions else None
                    lag = await backlog.measure(cluster, topics | self.also_watched, positions)
                except TRANSIENT_ERRORS as error:
                    if endpoints.connected:
                        log.warning("Waiting for Kafka: %s", str(error) or repr(error))
                    endpoints.connected, endpoints.outage = (
                        False,
                        str(error) if isinstance(error, ConnectionError) else repr(error),
                    )
                    continue
                for transaction in set(lag.hanging) - set(self.lag.hanging if self.lag else ()):
                    log.error("%s", transaction.describe())
                self.lag = lag
                endpoints.show_lag(lag)

    async def _drain_deadline(self) -> None:
        await self._context.stop.wait()
        began = time.monotonic()
        while self._endpoints.connected and not self._endpoints.hanging and time.monotonic() - began < DRAIN_WITHIN_S:
            await asyncio.sleep(0.2)
        await asyncio.sleep(1)
        log.warning("Stopping before all work in hand was committed. It will be done again.")


async def until_first(*jobs: Awaitable[None]) -> None:
    """Run the jobs until one ends, cancel the rest, and raise what that one raised."""
    await _until(asyncio.FIRST_COMPLETED, jobs)


async def until_all(*jobs: Awaitable[None]) -> None:
    """Run the jobs to their ends. If one fails, cancel the rest and raise what it raised."""
    await _until(asyncio.FIRST_EXCEPTION, jobs)


async def _until(condition: str, jobs: tuple[Awaitable[None], ...]) -> None:
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=condition)
        for task in done:
            task.result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
