"""A role's life: wait for the cluster, work until told to stop, and start over after a passing fault.

Starting over is always safe, because each role resumes from what it has durably committed.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass

from calibrant_stream.config import Config
from calibrant_stream.kafka.clients import TRANSIENT_ERRORS
from calibrant_stream.kafka.topics import NEEDS, Topics, explain_refusal, prepare_topics
from calibrant_stream.runtime.endpoints import Endpoints
from calibrant_stream.runtime.tasks import until_first

log = logging.getLogger(__name__)
CHECK_EVERY_S = 3
LONGEST_PAUSE_S = 8
DRAIN_WITHIN_S = 25


class StartOver(ConnectionError):
    """What the role knew of the cluster, or of its place in it, no longer holds."""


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


async def keep_working(context: Context, work: Callable[[Topics], Awaitable[None]]) -> None:
    kafka, endpoints, pause_s = context.config.kafka, context.endpoints, 0.0
    while await context.pause(pause_s):
        began = time.monotonic()
        try:
            topics = await prepare_topics(kafka, NEEDS[endpoints.role])
            await until_first(work(topics), _watch_cluster(context, topics), _drain_deadline(context))
        except TRANSIENT_ERRORS as error:
            if refusal := explain_refusal(error, kafka, endpoints.role):
                raise refusal from None
            pause_s = 0.25 if time.monotonic() - began > 60 else min(2 * pause_s + 0.25, LONGEST_PAUSE_S)
            endpoints.restarts.inc()
            log.warning("Starting over in %.1f s, with nothing lost: %s", pause_s, str(error) or repr(error))
        finally:
            endpoints.working = False


async def _watch_cluster(context: Context, topics: Topics) -> None:
    endpoints = context.endpoints
    endpoints.connected = True
    while True:
        await asyncio.sleep(CHECK_EVERY_S)
        try:
            now = await prepare_topics(context.config.kafka, NEEDS[endpoints.role])
        except TRANSIENT_ERRORS as error:
            if endpoints.connected:
                log.warning("Waiting for Kafka: %s", error)
            endpoints.connected = False
            continue
        endpoints.connected = True
        if now != topics:
            raise StartOver("a topic was made anew, or has more partitions")


async def _drain_deadline(context: Context) -> None:
    await context.stop.wait()
    began = time.monotonic()
    while context.endpoints.connected and time.monotonic() - began < DRAIN_WITHIN_S:
        await asyncio.sleep(0.2)
    await asyncio.sleep(1)
    log.warning("Stopping before all work in hand was committed. It will be done again.")
