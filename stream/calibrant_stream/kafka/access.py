"""Checking a role's access to the cluster without changing anything, or disturbing a role that is running."""

import asyncio

from aiokafka import TopicPartition

from calibrant_models.errors import UserError
from calibrant_stream.config import Kafka, Role
from calibrant_stream.kafka.clients import TRANSIENT_ERRORS, fence, new_consumer, running
from calibrant_stream.kafka.offsets import committed_offset
from calibrant_stream.kafka.topics import NEEDS, MissingTopics, explain_refusal, prepare_topics

SPARE_PARTITION = 2**31 - 1  # no role uses it, so its transactional id fences no scorer
CHECK_WITHIN_S = 30


async def check_access(kafka: Kafka, role: Role) -> str:
    """What was found in order. Raises if something is not."""
    found = f"{kafka.bootstrap} allows its topics and group"
    try:
        await prepare_topics(kafka, NEEDS[role], create=False)
    except MissingTopics as missing:
        if not kafka.create_topics:
            raise
        found = f"{kafka.bootstrap} allows its group; it will try to create {missing.names}"
    try:
        async with asyncio.timeout(CHECK_WITHIN_S):
            await check_group(kafka, role)
            if role == "scorer":
                await fence(kafka, kafka.transactional_id(SPARE_PARTITION))
    except TRANSIENT_ERRORS as error:
        raise explain_refusal(error, kafka, role) or UserError(f"Kafka failed with {error!r}.") from None
    return found


async def check_group(kafka: Kafka, role: Role) -> None:
    """Raises Kafka's own error if the role may not use its consumer group."""
    topic = kafka.topic(next(iter(NEEDS[role])))
    async with running(new_consumer(kafka, role)) as consumer:
        await committed_offset(consumer, TopicPartition(topic, SPARE_PARTITION))
