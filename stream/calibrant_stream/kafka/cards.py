"""The bundles topic: each bundle's card, so that the sink and the monitor need no bundle on disk."""

from typing import NamedTuple

from aiokafka import TopicPartition

from calibrant_models.card import Card, read_card
from calibrant_stream.codecs.records import place
from calibrant_stream.config import Kafka
from calibrant_stream.kafka.clients import REFUSALS, StartOver, new_producer, read_to_end, refusal_error, running
from calibrant_stream.kafka.cluster import Cluster

HEADERS = ("refused", "serving")


class Refused(NamedTuple):
    """A change of bundle or policy that a scorer would not take. It goes in the serving card's headers."""

    reason: str
    serving_path: str


async def announce(kafka: Kafka, card: Card, refused: Refused | None = None) -> None:
    headers = [(name, text[:1000].encode(errors="replace")) for name, text in zip(HEADERS, refused or (), strict=False)]
    topic, content = kafka.topic("bundles"), card.model_dump_json().encode()
    try:
        async with running(new_producer(kafka)) as producer:
            await producer.send_and_wait(topic, content, card.key.encode(), partition=0, headers=headers)
    except REFUSALS as error:
        raise refusal_error(topic, error, len(content)) from None


class Cards:
    def __init__(self, kafka: Kafka) -> None:
        self._kafka, self.partition = kafka, TopicPartition(kafka.topic("bundles"), 0)
        self.known: dict[str, Card] = {}  # the most recently announced last
        self.announced_at, self.next_offset = 0.0, 0
        self.refused: Refused | None = None

    @property
    def newest(self) -> Card:
        return next(reversed(self.known.values()))

    async def get(self, key: str) -> Card:
        if key not in self.known:
            await self.refresh()
        if key not in self.known:
            raise StartOver(
                f"bundle {key} is not on {self.partition.topic}; a scorer that starts with it puts it there"
            )
        return self.known[key]

    async def refresh_if_behind(self, cluster: Cluster) -> bool:
        if behind := (await cluster.ends([self.partition], stable=True))[self.partition] != self.next_offset:
            await self.refresh()
        return behind

    async def refresh(self) -> None:
        records, end = await read_to_end(self._kafka, self.partition, self.next_offset)
        if end < self.next_offset:  # the log went back
            records, end = await read_to_end(self._kafka, self.partition)
        for record in records:
            if record.value is not None:
                card = read_card(record.value, place(record))
                self.known.pop(card.key, None)
                self.known[card.key], self.announced_at = card, record.timestamp / 1000
                told = {name: (value or b"").decode(errors="replace") for name, value in record.headers}
                self.refused = Refused(*told.values()) if tuple(told) == HEADERS else None
        self.next_offset = end
