"""What a scorer commits for each partition, and how the next scorer finds it.

It goes with the group's offset, which an operator can see and move. Kafka forgets that offset after a week without
scorers, and when the topic is deleted. So the same transaction puts a copy on the compacted progress topic.
"""

import asyncio
import time
from collections.abc import Collection

from aiokafka import TopicPartition

from calibrant_models.errors import UserError
from calibrant_stream.codecs.records import Outgoing, place
from calibrant_stream.config import Kafka
from calibrant_stream.kafka.clients import new_consumer, read_to_end, running
from calibrant_stream.kafka.cluster import Cluster
from calibrant_stream.kafka.positions import Position
from calibrant_stream.kafka.topics import Topics, partitions_of

SETTLE_WITHIN_S = 90  # past the 60 s after which the broker ends an abandoned transaction


class Checkpoint(Position):
    clock_us: int = 0  # whoever resumes here stamps amendments later still
    writer: str = ""  # the transactional id that committed it
    written: dict[str, int] = {}  # how far that had written, by `Topic.partition_key`


Checkpoints = dict[TopicPartition, Checkpoint]


def progress_records(kafka: Kafka, checkpoints: Checkpoints) -> list[Outgoing]:
    return [
        Outgoing(_key(kafka, partition.topic) + b"%d" % partition.partition, checkpoint.model_dump_json().encode(), [])
        for partition, checkpoint in checkpoints.items()
    ]


async def group_checkpoints(cluster: Cluster, partitions: Collection[TopicPartition]) -> Checkpoints:
    """Once no transaction is still deciding them."""
    group, deadline = cluster.kafka.group("scorer"), time.monotonic() + SETTLE_WITHIN_S
    while undecided := await cluster.undecided(group, partitions):
        if time.monotonic() > deadline:
            topic, number = undecided[0]
            raise TimeoutError(
                f"a transaction is still open on the offset of group {group} in {topic}, partition {number}"
            )
        await asyncio.sleep(0.05)
    return {
        partition: Checkpoint.of_group(found)
        for partition, found in (await cluster.committed(group, partitions)).items()
    }


async def lasting_checkpoints(kafka: Kafka, topics: Topics) -> Checkpoints:
    if "progress" not in topics:
        return {}
    name, prefix = topics["narratives"].name, _key(kafka, topics["narratives"].name)
    records, _ = await read_to_end(kafka, TopicPartition(topics["progress"].name, 0))
    return {
        TopicPartition(name, int(record.key.removeprefix(prefix))): Checkpoint.read(record.value, place(record))
        for record in records
        if record.key and record.key.startswith(prefix) and record.value
    }


async def start_new_group(cluster: Cluster, topics: Topics) -> None:
    """Commit a new group's starting point at once, so that a crash cannot move it past unread records."""
    kafka, partitions = cluster.kafka, partitions_of(topics["narratives"])
    if await cluster.committed(kafka.group("scorer"), partitions) or await lasting_checkpoints(kafka, topics):
        return
    has_progress = "progress" in topics and (await read_to_end(kafka, TopicPartition(topics["progress"].name, 0)))[0]
    if not has_progress and any((await cluster.ends(partitions_of(topics["calibrated"]), stable=True)).values()):
        raise UserError(
            f"Group {kafka.group('scorer')} has no offsets, though {topics['calibrated'].name} has been written to. If "
            f"they have expired, starting afresh would repeat or skip records, and {kafka.topic('progress')} holds no "
            "copy. Set the group's offsets with kafka-consumer-groups.sh --reset-offsets."
        )
    starts = await (cluster.ends(partitions, stable=True) if kafka.start == "latest" else cluster.starts(partitions))
    async with running(new_consumer(kafka, "scorer")) as consumer:
        consumer.assign(partitions)
        await consumer.commit(starts)


def _key(kafka: Kafka, topic: str) -> bytes:
    return f"{kafka.group('scorer')} {topic} ".encode()
