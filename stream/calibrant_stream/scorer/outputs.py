"""Making sure that Kafka really holds what scorers have committed, before any more is written.

A transaction whose marker Kafka has dropped stays open on that partition, and shares the fate of its producer's next
one. If that were aborted, committed records would vanish.
"""

import asyncio
import logging
import time
from collections.abc import Iterable

from aiokafka import TopicPartition

from calibrant_stream.kafka.clients import new_producer, running
from calibrant_stream.kafka.cluster import Cluster, Offsets
from calibrant_stream.kafka.patches import add_to_transaction
from calibrant_stream.kafka.positions import Gap
from calibrant_stream.kafka.topics import Topics, partitions_of
from calibrant_stream.scorer.checkpoints import SETTLE_WITHIN_S, Checkpoint

log = logging.getLogger(__name__)
MARKERS_WITHIN_S = 5


async def still_open(cluster: Cluster, ends: Offsets, within_s: float = MARKERS_WITHIN_S) -> Offsets:
    """Waits for every transaction before these offsets to end. Gives the starts of those that do not."""
    deadline, pause_s = time.monotonic() + within_s, 0.004
    while True:
        await asyncio.sleep(pause_s)
        stable = await cluster.ends(ends, stable=True)
        found = {partition: offset for partition, offset in stable.items() if offset < ends[partition]}
        if not found or time.monotonic() > deadline:
            return found
        pause_s = min(1.5 * pause_s, 0.5)


async def settle_outputs(cluster: Cluster, topics: Topics, checkpoints: Iterable[Checkpoint]) -> list[Gap]:
    """Returns once no earlier transaction is open on an output, with what Kafka has lost of the committed ones."""
    outputs = {
        topic.partition_key(each.partition): each
        for topic in topics.values()
        if topic.written_by_scorers
        for each in partitions_of(topic)
    }
    written = {(each.writer, key, end) for each in checkpoints for key, end in each.written.items() if key in outputs}
    ends = await cluster.ends(list(outputs.values()))
    if stuck := await still_open(cluster, ends):
        for writer, partition in {
            (writer, outputs[key]) for writer, key, end in written if end > stuck.get(outputs[key], end)
        }:
            await _repeat_marker(cluster, writer, partition)
        if stuck := await still_open(cluster, ends, SETTLE_WITHIN_S):
            (topic, number), offset = stuck.popitem()
            raise TimeoutError(f"a transaction is still open on {topic}, partition {number}, from offset {offset}")
    reached = {key: end for _, key, end in sorted(written, key=lambda entry: entry[2])}
    return [
        Gap(
            cause="rewound",
            topic=at.topic,
            partition=at.partition,
            first_offset=ends[at],
            last_offset=end - 1,
            origin=key,
        )
        for key, end in reached.items()
        if end > ends[at := outputs[key]]
    ]


async def _repeat_marker(cluster: Cluster, writer: str, partition: TopicPartition) -> None:
    """The writer's offsets were committed, so its records were too. An empty commit gives them their marker."""
    log.warning("A committed transaction is still open on %s, partition %d. Sending its marker again", *partition)
    async with running(new_producer(cluster.kafka, writer)) as producer, producer.transaction():
        await producer.partitions_for(partition.topic)
        add_to_transaction(producer, partition)
