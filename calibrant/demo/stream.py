"""Streaming the demo's reports and their late labels through a running service, and watching the results."""

import asyncio
import time
from collections import Counter
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import orjson
import pyarrow.parquet as pq

from calibrant.reports import terminal
from calibrant_models.drift.alerts import folded
from calibrant_models.drift.store import Store
from calibrant_models.errors import UserError
from calibrant_stream.config import Config
from calibrant_stream.kafka.clients import new_consumer, running
from calibrant_stream.kafka.cluster import Cluster
from calibrant_stream.kafka.topics import NEEDS, prepare_topics
from calibrant_stream.publish import Keyed, publish
from calibrant_stream.runtime.lifecycle import until_first
from calibrant_stream.runtime.processes import Roles

SAMPLES = 3
STALLED_AFTER_S = 120


class Stalled(RuntimeError):
    """A role has died, or nothing has moved for a long time."""


class MonitorCounts(NamedTuple):
    records: int = 0
    labels: int = 0
    alerts: int = 0  # at the least, as two may be sent as one
    unsent: int = 0


@dataclass
class Seen:
    """On the calibrated and alerts topics, and in the monitor's file."""

    ids: Counter[str] = field(default_factory=Counter)
    records: int = 0
    samples: list[dict[str, Any]] = field(default_factory=list)
    alerts: set[str] = field(default_factory=set)
    monitor: MonitorCounts = field(default_factory=MonitorCounts)


async def stream(config: Config, roles: Roles, narratives: list[Keyed], labels: list[Keyed]) -> Seen:
    """Returns when every report is in Parquet, the monitor has had every label, and its alerts are out."""
    kafka, seen = config.kafka, Seen()
    with closing(Cluster(kafka)) as cluster:
        await prepare_topics(cluster, {**NEEDS["scorer"], **NEEDS["monitor"]})

    async def play() -> None:
        await publish(kafka, "narratives", narratives)
        # A label that overtook its score would be tested later than the others, and each run would alert differently.
        while seen.monitor.records < len(narratives):
            await asyncio.sleep(0.1)
        await publish(kafka, "labels", labels)
        while not _has_finished(config, seen, len(narratives), len(labels)):
            await asyncio.sleep(0.2)

    await until_first(play(), _watch(config, roles, seen, len(narratives)))
    return seen


async def _watch(config: Config, roles: Roles, seen: Seen, total: int) -> None:
    kafka, moved, shown = config.kafka, time.monotonic(), (0.0, 0)
    async with running(new_consumer(kafka)) as consumer:
        consumer.subscribe([kafka.topic("calibrated"), kafka.topic("alerts")])
        while not (dead := roles.dead()) and time.monotonic() - moved < STALLED_AFTER_S:
            for partition, records in (await consumer.getmany(timeout_ms=200)).items():
                moved = time.monotonic()
                for value in (orjson.loads(record.value or b"") for record in records):
                    if partition.topic == kafka.topic("calibrated"):
                        seen.ids[value["id"]] += 1
                        seen.records += 1
                        if len(seen.samples) < SAMPLES and value["status"] == "ok":
                            seen.samples.append(value)
                    elif value["id"] not in seen.alerts:
                        seen.alerts.add(value["id"])
                        terminal.say(f"  ALERT {value['state']}, after {value['labels']:,} labels: {value['message']}")
            if seen.records and not shown[1]:
                shown = (moved, seen.records)
            elif seen.records > shown[1] and (moved - shown[0] >= 2 or seen.records == total):
                rate = (seen.records - shown[1]) / (moved - shown[0])
                terminal.say(f"  {seen.records:,} of {total:,} scored, {rate:,.0f} a second")
                shown = (moved, seen.records)
            if (counts := _monitor_counts(config)) != seen.monitor:
                seen.monitor, moved = counts, time.monotonic()
    raise Stalled(f"The {', '.join(dead)} stopped." if dead else f"Nothing has moved for {STALLED_AFTER_S} s.")


def _monitor_counts(config: Config) -> MonitorCounts:
    try:
        state = Store(config.monitor.state, read_only=True)
    except UserError:  # the monitor has not made it yet
        return MonitorCounts()
    with closing(state), state.transaction():
        alerts = len(folded(state.alerts())), len(state.undelivered("published"))
        return MonitorCounts(state.count("records"), state.count("label_records"), *alerts)


def _has_finished(config: Config, seen: Seen, reports: int, labels: int) -> bool:
    stored = sum(pq.read_metadata(file).num_rows for file in Path(config.sink.path).glob("*/*.parquet"))
    monitored = seen.monitor.labels >= labels and len(seen.alerts) >= seen.monitor.alerts and not seen.monitor.unsent
    return monitored and min(seen.records, stored) >= reports
