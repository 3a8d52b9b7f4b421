"""The topics that a role needs, and its permissions on them."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from aiokafka import TopicPartition, errors
from aiokafka.admin import AIOKafkaAdminClient, NewTopic

from calibrant_models.errors import UserError
from calibrant_stream.config import Kafka, Role, TopicKind
from calibrant_stream.kafka.clients import StartOver, attempt_to_close, connection, servers
from calibrant_stream.kafka.cluster import Cluster

Access = Literal["Describe", "Read", "Write", "Read and Write"]
Needs = Mapping[TopicKind, Access]
NEEDS: dict[Role, Needs] = {
    "scorer": {"narratives": "Read", "calibrated": "Write", "dead_letters": "Write", "bundles": "Write"},
    "sink": {"calibrated": "Read", "bundles": "Read"},
    "monitor": {"calibrated": "Read", "labels": "Read", "dead_letters": "Read", "bundles": "Read", "alerts": "Write"},
}
INPUTS: dict[Role, tuple[TopicKind, ...]] = {
    "scorer": ("narratives",),
    "sink": ("calibrated",),
    "monitor": ("calibrated", "labels", "dead_letters"),
}
OPERATION_BITS: dict[Access, int] = {"Describe": 0, "Read": 1 << 3, "Write": 1 << 4, "Read and Write": 3 << 3}
OPERATIONS_NOT_GIVEN = -(2**31)
COMPACTED = {"cleanup.policy": "compact"}
# Kafka compacts only closed segments, and each batch adds to the progress topic. Confluent Cloud allows no less.
SMALL_SEGMENTS = {"segment.bytes": str(50 * 2**20)}
# An alert may be open for months, and a monitor that has lost its file finds it here.
SETTINGS = {"bundles": COMPACTED, "progress": COMPACTED | SMALL_SEGMENTS, "alerts": {"retention.ms": "-1"}}


@dataclass(frozen=True)
class Topic:
    kind: TopicKind
    name: str
    id: str  # changes when a topic is deleted and made again, and its offsets start over
    partitions: int

    @property
    def written_by_scorers(self) -> bool:
        return self.kind in ("calibrated", "dead_letters", "progress")

    async def confirm(self, cluster: Cluster) -> None:
        """Call it between fetching and committing. Records are fetched by name, and so may be another topic's."""
        if await cluster.topic_id(self.name) != self.id:
            raise StartOver(f"{self.name} was made anew")

    def partition_key(self, partition: int) -> str:
        return f"{self.id[:8]}-{partition}"


Topics = dict[TopicKind, Topic]


def partitions_of(*topics: Topic) -> list[TopicPartition]:
    return [TopicPartition(topic.name, number) for topic in topics for number in range(topic.partitions)]


class MissingTopics(UserError):
    def __init__(self, names: str) -> None:
        super().__init__(f"These topics do not exist: {names}. Create them, or run with create_topics = true.")
        self.names = names


async def prepare_topics(cluster: Cluster, needs: Needs, *, create: bool = True) -> Topics:
    """Create the topics that are absent, leave the others alone, and name every missing permission."""
    kafka, found = cluster.kafka, await _describe(cluster, needs)
    if absent := [kind for kind in needs if found[kind]["error_code"] == errors.UnknownTopicOrPartitionError.errno]:
        if not (create and kafka.create_topics):
            raise MissingTopics(", ".join(map(kafka.topic, absent)))
        await _create(kafka, absent, min(len(cluster.brokers), 3))
        for _ in range(100):  # a new topic takes a moment to reach each broker
            if all(found[kind]["partitions"] for kind in absent):
                break
            await asyncio.sleep(0.1)
            found = await _describe(cluster, needs)
    denied = [
        f"{access} on topic {kafka.topic(kind)}" for kind, access in needs.items() if not _allows(found[kind], access)
    ]
    if denied:
        raise permission_error(kafka, denied)
    for topic in found.values():
        if topic["error_code"]:
            raise errors.for_code(topic["error_code"])(topic["name"])
    return {kind: Topic(kind, topic["name"], topic["id"], len(topic["partitions"])) for kind, topic in found.items()}


async def progress_topic(cluster: Cluster, *, create: bool = True) -> Topic:
    """It is apart from `NEEDS`, as a scorer can work without it."""
    return (await prepare_topics(cluster, {"progress": "Read and Write"}, create=create))["progress"]


def permission_error(kafka: Kafka, denied: list[str]) -> UserError:
    user = f"The Kafka user {kafka.username}" if kafka.username else "This Kafka client"
    return UserError(f"{user} lacks these permissions: {'; '.join(denied)}. Ask the cluster's owner to grant them.")


def explain_refusal(error: BaseException, kafka: Kafka, role: Role) -> UserError | None:
    """The message for an error that means a missing permission; None for any other."""
    denied: dict[type, str] = {
        errors.GroupAuthorizationFailedError: f"Read on group {kafka.group(role)}",
        errors.TransactionalIdAuthorizationFailed: f"Write on transactional id {kafka.transactional_id(0)[:-1]}*",
        errors.ClusterAuthorizationFailedError: "IdempotentWrite on the cluster",
    }
    return permission_error(kafka, [denied[type(error)]]) if type(error) in denied else None


async def _describe(cluster: Cluster, needs: Needs) -> dict[TopicKind, dict[str, Any]]:
    found = await cluster.describe(list(map(cluster.kafka.topic, needs)))
    return {kind: found[cluster.kafka.topic(kind)] for kind in needs}


def _allows(topic: dict[str, Any], access: Access) -> bool:
    if topic["error_code"] == errors.TopicAuthorizationFailedError.errno:
        return False
    granted, wanted = topic["authorized_operations"], OPERATION_BITS[access]
    return not topic["partitions"] or granted == OPERATIONS_NOT_GIVEN or bool(granted & wanted == wanted)


async def _create(kafka: Kafka, kinds: list[TopicKind], replicas: int) -> None:
    # One partition keeps labels and alerts in order.
    wanted = [
        NewTopic(
            kafka.topic(kind),
            kafka.partitions if kind in ("narratives", "calibrated") else 1,
            replicas,
            topic_configs=SETTINGS.get(kind, {}),
        )
        for kind in kinds
    ]
    admin = AIOKafkaAdminClient(bootstrap_servers=servers(kafka), **connection(kafka))
    try:
        await admin.start()
        results = (await admin.create_topics(wanted)).get_item("topic_errors")
    finally:
        await attempt_to_close(admin.close())
    if denied := [name for name, code, *_ in results if code == errors.TopicAuthorizationFailedError.errno]:
        raise permission_error(kafka, [f"Create on topic {name}" for name in denied])
    for name, code, *detail in results:
        if code not in (0, errors.TopicAlreadyExistsError.errno):
            error = errors.for_code(code)
            raise (
                error(name)
                if error.retriable
                else UserError(f"Kafka will not create {name}: {detail}. Create it by hand.")
            )
