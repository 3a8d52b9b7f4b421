"""How far a role is behind, and whether a transaction holds it up. Measured from outside, so true when it is stuck."""

import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from aiokafka import TopicPartition

from calibrant_stream.config import Role
from calibrant_stream.kafka.cluster import Cluster, Offsets
from calibrant_stream.kafka.positions import Position
from calibrant_stream.kafka.topics import INPUTS, Topics, partitions_of

HANGING_AFTER_S = 75  # Kafka ends a transaction after 60 s, and looks for such ones every 10 s
REPAIR = "See 'A hanging transaction' in docs/operating.md."
OUTAGE_S = 20  # without a measurement
MOST_SAMPLES = 1000


class OpenTransaction(NamedTuple):
    partition: TopicPartition
    offset: int
    ours: bool  # or of some producer of the input, which may be allowed longer
    group: str | None = None  # if what it leaves undecided is that group's offset

    def describe(self) -> str:
        where = f"{self.partition.topic}, partition {self.partition.partition}"
        if self.group:
            where = f"__consumer_offsets, for group {self.group} in {where}"
        else:
            where += f", from offset {self.offset}"
        if not self.ours:
            return f"Another producer's transaction has been open for over {HANGING_AFTER_S} s on {where}."
        return f"A hanging transaction has been open for over {HANGING_AFTER_S} s on {where}. {REPAIR}"


@dataclass(frozen=True)
class Lag:
    offsets: int  # between what the role has committed and the ends of its partitions
    waiting_s: float  # how long the oldest of them has been seen to wait
    open: list[OpenTransaction]
    hanging: list[OpenTransaction]
    positions: Mapping[TopicPartition, Position]


class Backlog:
    def __init__(self, role: Role) -> None:
        self._role = role
        self._samples: deque[tuple[float, Offsets]] = deque()  # of the ends, while the role has not reached them
        self._first_seen: dict[OpenTransaction, float] = {}
        self._measured_at = 0.0

    async def measure(
        self, cluster: Cluster, topics: Topics, positions: Mapping[TopicPartition, Position] | None = None
    ) -> Lag:
        """Positions are the group's, unless given. Transactions are looked for on all the topics."""
        group, inputs = cluster.kafka.group(self._role), partitions_of(*(topics[kind] for kind in INPUTS[self._role]))
        if positions is None:
            positions = {
                each: Position.of_group(found) for each, found in (await cluster.committed(group, inputs)).items()
            }
        starts, ends = await cluster.starts(inputs), await cluster.ends(partitions_of(*topics.values()))
        stable, now = await cluster.ends(ends, stable=True), time.monotonic()
        done = {each: max(positions.get(each, Position()).offset, starts[each]) for each in inputs}

        ours = {topic.name for topic in topics.values() if topic.written_by_scorers}
        found = [
            OpenTransaction(each, offset, each.topic in ours) for each, offset in stable.items() if offset < ends[each]
        ]
        if self._role == "scorer":
            found += [OpenTransaction(each, done[each], True, group) for each in await cluster.undecided(group, inputs)]
        if now - self._measured_at > OUTAGE_S:  # in an outage Kafka cannot end a transaction
            self._first_seen = {}
        self._measured_at = now
        self._first_seen = {each: self._first_seen.get(each, now) for each in found}
        hanging = [each for each, since in self._first_seen.items() if now - since > HANGING_AFTER_S]

        if len(self._samples) < MOST_SAMPLES:
            self._samples.append((now, ends))
        while self._samples and all(done[p] >= min(self._samples[0][1].get(p, 0), ends[p]) for p in inputs):
            self._samples.popleft()
        lag = sum(max(ends[each] - done[each], 0) for each in inputs)
        return Lag(lag, now - self._samples[0][0] if self._samples else 0, found, hanging, positions)
