"""A consumer group's offsets, where transactions commit them."""

import asyncio
from typing import Any

from aiokafka import TopicPartition, errors

from calibrant_stream.requests import FetchStableOffset

SETTLE_WITHIN_S = 90  # past the 60 s after which the broker ends an abandoned transaction
UNSTABLE_OFFSET = 88  # the error code


async def committed_offset(consumer: Any, partition: TopicPartition) -> int | None:
    """The group's offset, once no transaction is still deciding it. None if it has none.

    aiokafka's own `committed` does not wait for that, and reads a coordinator's error as "none".
    """
    coordinator = consumer._coordinator  # its connection, unlike the client's, does not queue behind fetches
    async with asyncio.timeout(SETTLE_WITHIN_S):
        while True:
            await coordinator.ensure_coordinator_known()
            response = (await coordinator._send_req(FetchStableOffset(coordinator.group_id, *partition))).to_object()
            if not (code := response["error_code"]):
                found = response["topics"][0]["partitions"][0]
                if not (code := found["error_code"]):
                    return int(found["offset"]) if found["offset"] >= 0 else None
            if code not in (UNSTABLE_OFFSET, errors.CoordinatorLoadInProgressError.errno):
                raise errors.for_code(code)(coordinator.group_id)
            await asyncio.sleep(0.05)
