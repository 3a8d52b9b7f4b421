"""Feeding the narratives and labels topics."""

import asyncio
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import closing

from calibrant_models.bundle import load_bundle
from calibrant_models.errors import UserError
from calibrant_models.reports.reports import ReportTable
from calibrant_models.reports.source import TableSource
from calibrant_stream.codecs.tables import Keyed, label_records, narrative_records
from calibrant_stream.config import Config, Kafka, TopicKind
from calibrant_stream.kafka.clients import TRANSIENT_ERRORS, new_producer, running
from calibrant_stream.kafka.cluster import Cluster
from calibrant_stream.kafka.topics import prepare_topics

CONFIRM_EVERY = 2048  # records
CONFIRM_WITHIN_S = 60


def publish_table(
    config: Config, source: TableSource, *, labels: bool, rate: float | None
) -> tuple[int, str, list[str]]:
    """The records sent, their topic, and notes. The whole table is checked before any of it is sent."""
    bundle = load_bundle(config.bundle)
    kind: TopicKind = "labels" if labels else "narratives"
    notes = [] if labels else ReportTable(source, bundle.schema.columns, bundle.kept).notes

    def records() -> Iterator[Keyed]:
        return label_records(source, bundle.schema) if labels else narrative_records(source, bundle.schema, bundle.kept)

    deque(records(), maxlen=0)
    return asyncio.run(publish(config.kafka, kind, records(), rate)), config.kafka.topic(kind), notes


async def publish(kafka: Kafka, kind: TopicKind, records: Iterable[Keyed], rate: float | None = None) -> int:
    """Returns once the broker has confirmed every record. `rate` is in records a second."""
    sent = confirmed = 0
    try:
        with closing(Cluster(kafka)) as cluster:
            topic = (await prepare_topics(cluster, {kind: "Write"}))[kind]
        async with running(new_producer(kafka, linger_ms=5)) as producer:
            began, deliveries = time.monotonic(), []
            for key, value in records:
                if rate and (early := began + sent / rate - time.monotonic()) > 0:
                    await asyncio.sleep(early)
                deliveries.append(await producer.send(topic.name, value, key))
                if (sent := sent + 1) % CONFIRM_EVERY == 0:
                    await asyncio.wait_for(asyncio.gather(*deliveries), CONFIRM_WITHIN_S)
                    deliveries, confirmed = [], sent
            await asyncio.wait_for(asyncio.gather(*deliveries), CONFIRM_WITHIN_S)
    except TRANSIENT_ERRORS as error:
        raise UserError(
            f"Publishing stopped after {confirmed:,} confirmed records: {str(error) or repr(error)}. Check that Kafka "
            "is running (`calibrant broker` starts one) and publish again; a report that comes twice counts once."
        ) from None
    return sent
