"""A downstream consumer: each site's expected number of rollovers, from the calibrated topic.

Usage: python examples/consumer.py [BOOTSTRAP] [TOPIC]
"""

import asyncio
import json
import sys
from collections import Counter

from aiokafka import AIOKafkaConsumer


async def main(bootstrap: str = "127.0.0.1:9092", topic: str = "calibrant.calibrated") -> None:
    latest = {}
    # Without read_committed you would also see the records of transactions that a crash aborted.
    settings = {"isolation_level": "read_committed", "auto_offset_reset": "earliest"}
    async with AIOKafkaConsumer(topic, bootstrap_servers=bootstrap, **settings) as consumer:
        while batches := await consumer.getmany(timeout_ms=3000):
            for message in (message for messages in batches.values() for message in messages):
                record = json.loads(message.value)
                # An id that comes again amends its report, or deletes it. Without a text, it keeps the scores.
                if record["status"] == "placeholder" and record["id"] in latest:
                    record = latest[record["id"]] | {"site": record.get("site")}
                latest[record["id"]] = record
    expected: Counter[int] = Counter()
    for record in latest.values():
        if record["status"] == "ok":  # any other status, such as deleted, has null scores
            expected[record.get("site")] += record["rollover_calibrated_prob"]
    for site, count in expected.most_common():
        print(f"site {site}: {count:.1f} rollovers expected")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
