"""Gathering records into a batch, until it is full or its first record has waited for the deadline.

The broker does the first part of the waiting. Otherwise it answers a fetch for each record that trickles in, which
at moderate loads costs both sides more than a tenth of a core.
"""

import time

from calibrant_stream.config import Scorer
from calibrant_stream.kafka.membership import Membership
from calibrant_stream.scorer.batches import Batch

IDLE_POLL_S = 0.25
MOST_BATCH_BYTES = 16 * 2**20
USUAL_RECORD_BYTES = 256  # compressed
LEAST_HOLD_MS, MOST_HOLD_MS = 10, 50  # an idle scorer fetches once a hold


def fetch_settings(settings: Scorer) -> dict[str, int]:
    if not (hold_ms := _hold_ms(settings)):
        return {}
    return {"fetch_max_wait_ms": hold_ms, "fetch_min_bytes": (settings.batch_size - 1) * USUAL_RECORD_BYTES + 1}


async def gather(member: Membership, settings: Scorer) -> Batch:
    """Empty if nothing came for a while. The member's consumer must have `fetch_settings`."""
    batch = fetched = await member.poll(IDLE_POLL_S, settings.batch_size)
    epoch, size = member.epoch, 0
    deadline = time.monotonic() + (settings.deadline_ms - _hold_ms(settings)) / 1000
    while batch and (room := settings.batch_size - sum(map(len, batch.values()))):
        size += sum(record.serialized_value_size for records in fetched.values() for record in records)
        if size > MOST_BATCH_BYTES or (left := deadline - time.monotonic()) <= 0:
            break
        fetched = await member.poll(left, room)
        if member.epoch != epoch:  # what came before the rebalance will be fetched again
            return fetched
        for partition, records in fetched.items():
            batch.setdefault(partition, []).extend(records)
    return batch


def _hold_ms(settings: Scorer) -> int:
    return min(int(settings.deadline_ms), MOST_HOLD_MS) if settings.deadline_ms >= LEAST_HOLD_MS else 0
