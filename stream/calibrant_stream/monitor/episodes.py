"""Keeping each alert one episode for its readers, when the monitor's file or its webhook is not the one that raised it.

A file that is new, or an old copy, goes through past records again and so raises past alerts again, under other ids.
The alerts topic knows what was really told. So nothing is sent until the file has caught up and agrees with it.
"""

import hashlib
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from datetime import datetime
from typing import Any, get_args

import orjson

from calibrant_models.drift.alerts import Finding, clear_alert
from calibrant_models.drift.store import Alert, Delivery, Store
from calibrant_stream.config import TOPIC_KINDS, Monitor
from calibrant_stream.kafka.clients import read_to_end
from calibrant_stream.kafka.cluster import Cluster
from calibrant_stream.kafka.topics import partitions_of, prepare_topics
from calibrant_stream.monitor.outbox import was_tried

Told = dict[str, Any]  # an episode's last record on the alerts topic
TOLD_FIELDS = {"id", "episode", "time", "bundle", "variable", "signal", "state"}


async def read_told(cluster: Cluster, bundles: Collection[str]) -> list[Told]:
    """Oldest first, without those of another service that shares the topic. Raises UserError if it may not be read."""
    kafka, found = cluster.kafka, []
    topics = set(map(kafka.topic, TOPIC_KINDS))
    for partition in partitions_of((await prepare_topics(cluster, {"alerts": "Read"}, create=False))["alerts"]):
        for record in (await read_to_end(kafka, partition))[0]:
            with suppress(AttributeError, orjson.JSONDecodeError):  # anyone may write to a topic
                told = orjson.loads(record.value or b"")
                ours = told.get("topic") in topics if "topic" in told else told.get("bundle") in (None, *bundles)
                found += [told] if ours and told.keys() >= TOLD_FIELDS else []
    return sorted(found, key=_time_of)


def is_behind(store: Store, told: list[Told]) -> bool:
    """Whether another file told the last alert, even if this one has since raised it again on its way."""
    if not told:
        return bool(store.recall("rebuilding"))
    unsent = {alert.id for alert in store.undelivered("published") if not was_tried(store, "published", alert)}
    return store.recall("agreed at") != (last := told[-1]["id"]) and (last in unsent or not store.alert(last))


def agree(store: Store, told: list[Told]) -> None:
    """Once the file has caught up. What it raised and cleared on the way is not sent. Open alerts keep their ids.

    One that it did not find again is cleared, unless Kafka has deleted records that may have shown it.
    """
    last, episodes = {each["episode"]: each for each in told}, _episodes(store.alerts())
    unsent = {alert.id for alert in store.undelivered("published")}
    strays = [each for each in told if each["state"] == "raised" and each["episode"] not in episodes]
    ended, saw_all = set(), all(gap.content.get("role") != "monitor" for gap in store.open_alerts("gap", None))
    for id_, (first, *later) in episodes.items():
        if id_ in last and last[id_]["state"] == "cleared":
            store.close_alert(first)
            _leave_unsent(store, [first, *later])
        elif id_ not in last and first.id in unsent:
            if not first.open:
                ended.add(_subject(first.content))
                _leave_unsent(store, [first, *later])
            elif twins := [each for each in strays if _subject(each) == _subject(first.content)]:
                for alert in (first, *later):
                    store.remove_alert(alert)
                _take_over(store, twins[-1], first.seq)
                strays.remove(twins[-1])
    for each in strays:
        alert = _take_over(store, each, 0)
        if _subject(each) in ended or (saw_all and each["signal"] != "gap"):
            store.mark_delivered(alert, "posted")
            message = "This had passed by the time that the monitor's file was built again."
            seen = store.count("records"), each.get("labels", 0), store.count("matched")
            clear_alert(store, alert, Finding(each["signal"], None, each["variable"], message, {}, "", *seen))
    for each in told:
        if each["signal"] == "gap":  # the other roles' positions go on naming it
            store.note(f"gap {each['episode']}", True)
        store.note("agreed at", each["id"])
    store.note("rebuilding", False)


def meet_webhook(store: Store, settings: Monitor) -> None:
    """A webhook that is new to the file gets the alerts that are open, and no others.

    All of PagerDuty's services have one address, and differ in their keys.
    """
    url, key = (each.get_secret_value() if each else "" for each in (settings.webhook, settings.routing_key))
    known, digest = store.recall("webhook"), hashlib.sha256(f"{settings.receiver} {url} {key}".encode()).hexdigest()
    unposted = {alert.id for alert in store.undelivered("posted")}
    for first, *later in _episodes(store.alerts()).values() if url and known != digest else ():
        # One that was posted still gets its clearing. Release 0.2.0 did not note its webhook, which may be this one.
        if first.id in unposted or (known and first.open):
            for alert in (first, *later):
                store.mark_delivered(alert, "posted", not first.open)
    store.note("webhook", digest)


def _episodes(alerts: list[Alert]) -> dict[str, list[Alert]]:
    found = defaultdict(list)
    for alert in alerts:
        found[alert.content["episode"]].append(alert)
    return found


def _subject(alert: Told) -> tuple[str, str | None]:
    """What only one open alert is about."""
    return alert["signal"], alert["episode"] if alert["signal"] == "gap" else alert["variable"]


def _leave_unsent(store: Store, alerts: list[Alert]) -> None:
    for alert in alerts:
        for delivery in get_args(Delivery):
            store.mark_delivered(alert, delivery)


def _take_over(store: Store, told: Told, seq: int) -> Alert:
    """It is posted again, under its id, in case that had not been done."""
    facts = told["signal"], told["variable"], told["bundle"], True, seq, _time_of(told)
    store.add_alert(alert := Alert(told["episode"], *facts, orjson.dumps(told | {"id": told["episode"]})))
    store.mark_delivered(alert, "published")
    return alert


def _time_of(told: Told) -> float:
    return datetime.fromisoformat(told["time"]).timestamp()
