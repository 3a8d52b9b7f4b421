"""Delivering alerts from the monitor's state, in order and at least once."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Literal

import aiohttp
import orjson

from calibrant_models.drift.store import State
from calibrant_stream.config import Kafka
from calibrant_stream.kafka.clients import TRANSIENT_ERRORS, new_producer, running

log = logging.getLogger(__name__)
LOOK_EVERY_S = 0.2
LONGEST_RETRY_S = 60
SEND_WITHIN_S = 15


async def publish_alerts(state: State, kafka: Kafka) -> None:
    async def send(id_: str, content: bytes) -> None:
        async with running(new_producer(kafka)) as producer:
            await producer.send_and_wait(kafka.topic("alerts"), content, orjson.loads(content)["episode"].encode())
        log.info("Alert %s: %s", id_, orjson.loads(content)["message"])

    await _deliver(state, "published", send)


async def post_alerts(state: State, url: str) -> None:
    async def send(id_: str, content: bytes) -> None:
        headers = {"Content-Type": "application/json", "Idempotency-Key": id_}
        async with aiohttp.request("POST", url, data=content, headers=headers, allow_redirects=False) as response:
            if response.status >= 300:
                raise _Refused(f"status {response.status}")

    await _deliver(state, "posted", send)


class _Refused(OSError):
    """Unlike aiohttp's own errors, its message does not hold the address, which may be a secret."""


async def _deliver(
    state: State, done: Literal["published", "posted"], send: Callable[[str, bytes], Awaitable[None]]
) -> None:
    pause_s = LOOK_EVERY_S
    while True:
        await asyncio.sleep(pause_s)
        for number, id_, content in state.all(f"SELECT n, id, json FROM alerts WHERE NOT {done} ORDER BY n"):
            try:
                await asyncio.wait_for(send(id_, content), SEND_WITHIN_S)
            except (*TRANSIENT_ERRORS, aiohttp.ClientError) as error:
                pause_s = min(2 * pause_s, LONGEST_RETRY_S)
                reason = error if isinstance(error, _Refused) else type(error).__name__
                log.warning("Alert %s is not %s yet (%s). Trying again in %.1f s", id_, done, reason, pause_s)
                break
            state.db.execute(f"UPDATE alerts SET {done} = 1 WHERE n = ?", (number,))
            pause_s = LOOK_EVERY_S
