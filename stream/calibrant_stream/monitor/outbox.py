"""Delivering alerts from the monitor's store, at least once. One that fails holds up only the rest of its episode."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime

import aiohttp
from prometheus_client import Counter

from calibrant_models.drift.alerts import folded
from calibrant_models.drift.store import Alert, Delivery, Store
from calibrant_models.errors import UserError
from calibrant_stream.addresses import may_use_proxy
from calibrant_stream.config import Kafka, Monitor
from calibrant_stream.kafka.clients import REFUSALS, TRANSIENT_ERRORS, new_producer, running
from calibrant_stream.monitor.webhooks import webhook_bodies

log = logging.getLogger(__name__)
Send = Callable[[Alert], Awaitable[None]]
LOOK_EVERY_S = 0.2
SETTLE_S = 1  # for the rest of a batch of labels, which may show a warning to be an error
LONGEST_RETRY_S = 60
LONGEST_RETRY_AFTER_S = 3600  # whatever a webhook asks for
SEND_WITHIN_S = 15
REFUSING_STATUSES = (400, 413, 415, 422)  # they object to the alert itself, so sending it again cannot help


class _Failed(OSError):
    """Unlike aiohttp's own errors, its message does not hold the address, which may be a secret."""

    retry_after_s = 0.0


class _Refused(_Failed):
    """For good."""


def to_topic(kafka: Kafka) -> Send:
    async def send(alert: Alert) -> None:
        content = alert.content
        try:
            async with running(new_producer(kafka)) as producer:
                await producer.send_and_wait(kafka.topic("alerts"), alert.json, content["episode"].encode())
        except REFUSALS as error:
            raise _Failed(f"{kafka.topic('alerts')} answers {type(error).__name__}") from None
        log.info("Alert %s: %s", alert.id, content["message"])

    return send


def to_webhook(url: str, settings: Monitor) -> Send:
    if settings.receiver == "pagerduty" and not settings.routing_key:
        raise UserError("PagerDuty needs its integration's key. Set CALIBRANT_MONITOR__ROUTING_KEY.")

    async def send(alert: Alert) -> None:
        headers = {"Content-Type": "application/json", "Idempotency-Key": alert.id}
        async with aiohttp.ClientSession(trust_env=may_use_proxy(url)) as session:
            for body in webhook_bodies(alert.json, settings):
                async with session.post(url, data=body, headers=headers, allow_redirects=False) as response:
                    if (status := response.status) >= 300:
                        failure = (_Refused if status in REFUSING_STATUSES else _Failed)(f"status {status}")
                        failure.retry_after_s = _seconds_until(response.headers.get("Retry-After", ""))
                        raise failure

    return send


def _seconds_until(retry_after: str) -> float:
    """It is a count of seconds or a date (RFC 9110, 10.2.3)."""
    with suppress(ValueError):
        date = None if retry_after.isdecimal() else parsedate_to_datetime(retry_after)
        return min(date.timestamp() - time.time() if date else float(retry_after), LONGEST_RETRY_AFTER_S)
    return 0


def was_tried(store: Store, delivery: Delivery, alert: Alert) -> bool:
    return store.recall(f"{delivery} {alert.id}") is not None


async def deliver(store: Store, delivery: Delivery, send: Send, failures: Counter) -> None:
    retries: dict[str, tuple[float, float]] = {}  # by episode: its last pause, and when that ends
    all_due = 0.0  # Retry-After speaks for the receiver, not for one alert
    while True:
        await asyncio.sleep(LOOK_EVERY_S)
        waiting = set()
        for alert, parts in folded(store.undelivered(delivery), lambda each: store.recall(f"{delivery} {each.id}")):
            episode = alert.content["episode"]
            pause_s, due = retries.get(episode, (LOOK_EVERY_S, 0))
            if episode in waiting or time.monotonic() < max(due, all_due) or 0 <= time.time() - alert.time < SETTLE_S:
                waiting.add(episode)
                continue
            store.note(f"{delivery} {alert.id}", len(parts) == 1)  # a retry must be what was tried
            try:
                await asyncio.wait_for(send(alert), SEND_WITHIN_S)
            except _Refused as refusal:
                failures.inc()
                log.error("The webhook refused alert %s with %s. It is not posted again", alert.id, refusal)
            except (*TRANSIENT_ERRORS, aiohttp.ClientError) as error:
                failures.inc()
                pause_s, reason = (
                    min(2 * pause_s, LONGEST_RETRY_S),
                    error if isinstance(error, _Failed) else type(error).__name__,
                )
                all_due = time.monotonic() + (asked_s := error.retry_after_s if isinstance(error, _Failed) else 0)
                wait_s = max(pause_s, asked_s)
                log.warning("Alert %s is not %s yet (%s). Trying again in %.1f s", alert.id, delivery, reason, wait_s)
                retries[episode] = (pause_s, time.monotonic() + pause_s)
                waiting.add(episode)
                continue
            with store.transaction():
                for each in parts:
                    store.mark_delivered(each, delivery)
            retries.pop(episode, None)
