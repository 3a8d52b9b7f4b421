"""The bundles topic: each bundle's card, so that the sink and the monitor need no bundle on disk."""

from aiokafka import TopicPartition

from calibrant_models.card import Card, read_card
from calibrant_stream.codecs.records import place
from calibrant_stream.config import Kafka
from calibrant_stream.kafka.clients import new_consumer, new_producer, running
from calibrant_stream.kafka.topics import Topic
from calibrant_stream.runtime.lifecycle import StartOver


async def announce(kafka: Kafka, card: Card) -> None:
    async with running(new_producer(kafka)) as producer:
        await producer.send_and_wait(
            kafka.topic("bundles"), card.model_dump_json().encode(), card.key.encode(), partition=0
        )


class Cards:
    def __init__(self, kafka: Kafka, topic: Topic) -> None:
        self._kafka, self._partition, self._next = kafka, TopicPartition(topic.name, 0), 0
        self.known: dict[str, Card] = {}  # the most recently announced last

    async def get(self, key: str) -> Card:
        if key not in self.known:
            await self.refresh()
        if key not in self.known:
            raise StartOver(
                f"bundle {key} is not on {self._partition.topic}; a scorer that starts with it puts it there"
            )
        return self.known[key]

    async def refresh(self) -> None:
        async with running(new_consumer(self._kafka, fetch_max_wait_ms=50)) as consumer:
            consumer.assign([self._partition])
            consumer.seek(self._partition, self._next)
            end = (await consumer.end_offsets([self._partition]))[self._partition]
            while await consumer.position(self._partition) < end:
                for record in (await consumer.getmany(timeout_ms=200)).get(self._partition, []):
                    if record.value is not None:
                        card = read_card(record.value, place(record))
                        self.known.pop(card.key, None)
                        self.known[card.key] = card
            self._next = end
