"""Checking a role's access to the cluster without changing anything, or disturbing a role that is running."""

import asyncio
from contextlib import closing

from calibrant_models.errors import UserError
from calibrant_stream.config import Kafka, Role
from calibrant_stream.kafka.backlog import Backlog
from calibrant_stream.kafka.clients import TRANSIENT_ERRORS, fence
from calibrant_stream.kafka.cluster import Cluster
from calibrant_stream.kafka.topics import NEEDS, MissingTopics, Topics, explain_refusal, prepare_topics, progress_topic

SPARE_PARTITION = 2**31 - 1  # no role uses it, so its transactional id fences no scorer
CHECK_WITHIN_S = 30


async def check_access(kafka: Kafka, role: Role) -> str:
    """What was found in order. Raises if something is not."""
    with closing(Cluster(kafka)) as cluster:
        found, topics = f"{kafka.bootstrap} allows its topics and group", {}
        try:
            topics = await prepare_topics(cluster, NEEDS[role], create=False)
        except MissingTopics as missing:
            if not kafka.create_topics:
                raise
            found = f"{kafka.bootstrap} allows its group; it will try to create {missing.names}"
        try:
            async with asyncio.timeout(CHECK_WITHIN_S):
                await cluster.has_members(kafka.group(role))
                if role == "scorer":
                    await fence(kafka, kafka.transactional_id(SPARE_PARTITION))
        except TRANSIENT_ERRORS as error:
            raise explain_refusal(error, kafka, role) or UserError(f"Kafka failed with {error!r}.") from None
        if topics and role == "scorer":
            try:
                topics["progress"] = await progress_topic(cluster, create=False)
            except UserError as lack:
                if not (isinstance(lack, MissingTopics) and kafka.create_topics):
                    found += f". Its progress will not outlive the group's offsets: {lack}"
        if topics:
            await _check_transactions(cluster, role, topics)
    return found


async def _check_transactions(cluster: Cluster, role: Role, topics: Topics) -> None:
    """Waits until each transaction that is open now has ended, or has outlived its time-out."""
    backlog = Backlog(role)
    suspects = set((await backlog.measure(cluster, topics)).open)
    while suspects:
        await asyncio.sleep(1)
        lag = await backlog.measure(cluster, topics)
        if lag.hanging:
            raise UserError(" ".join(each.describe() for each in lag.hanging))
        suspects &= set(lag.open)
