"""What the patches rely on. If one of these fails after an upgrade, the library has changed under that patch."""

import asyncio
import inspect
import re
from pathlib import Path

import faust
import pytest
from aiokafka import TopicPartition, errors
from faust.transport.drivers import aiokafka as driver

import calibrant_stream
from calibrant_stream.kafka import patches
from calibrant_stream.kafka.clients import new_consumer, new_producer, running

CHANGED = "{} has changed, and {} must follow"


def test_aiokafka_has_what_its_patches_use(rig):
    rig.create_topics(["labels"])
    kafka, partition = rig.config.kafka, TopicPartition(rig.config.kafka.topic("labels"), 0)

    async def scenario():
        async with (
            running(new_consumer(kafka, "scorer")) as consumer,
            running(new_producer(kafka, kafka.prefix)) as producer,
        ):
            consumer.subscribe([partition.topic])
            while not consumer.assignment():
                await asyncio.sleep(0.05)
            patches.raise_group_errors(consumer)
            patches.commit_as_member(producer, consumer)
            await patches.connect_to_leader(consumer, partition)
            patches.fetch_connection(consumer, partition).close()
            assert patches.fetch_connection(consumer, partition) is None

            batch = patches.new_batch(producer, 100)
            taken = [bool(batch.append(key=b"", value=b"a" * 200, timestamp=None)) for _ in range(2)]
            assert taken == [True, False]
            async with producer.transaction():
                patches.add_to_transaction(producer, partition)
            while not (await consumer.end_offsets([partition]))[partition]:  # until its marker is there
                await asyncio.sleep(0.05)

            patches.forbid_reconnecting(connections := patches.connections_of(producer))
            with pytest.raises(ConnectionAbortedError):
                await connections.ready(1)

    try:
        asyncio.run(scenario())
    except (AttributeError, TypeError) as error:
        pytest.fail(f"{CHANGED.format('aiokafka', 'kafka/patches.py')}: {error}")
    assert errors.for_code(88) is patches.UnstableOffsetCommit


@pytest.mark.parametrize(
    ("owner", "method", "parameters", "uses"),
    [
        (faust.App, "_new_transport", [], "broker_consumer"),
        (driver.Consumer, "_new_consumer_thread", [], "AIOKafkaConsumerThread"),
        (driver.Consumer, "_getmany", ["active_partitions", "timeout"], "self._thread.getmany"),
        (driver.Consumer, "commit", ["topics", "start_new_transaction"], ""),
        (driver.Consumer, "perform_seek", [], "seek_to_committed"),
        (driver.AIOKafkaConsumerThread, "_create_worker_consumer", ["transport"], ""),
        (driver.AIOKafkaConsumerThread, "_ensure_consumer", [], "self._consumer"),
        (driver.AIOKafkaConsumerThread, "getmany", ["active_partitions", "timeout"], "self._fetch_records"),
        (
            driver.AIOKafkaConsumerThread,
            "_fetch_records",
            ["consumer", "active_partitions", "timeout", "max_records"],
            "",
        ),
        (driver.AIOKafkaConsumerThread, "verify_event_path", ["now", "tp"], ""),
        (faust.App, "_crash", ["reason"], "self.crash_reason"),
    ],
)
def test_faust_has_what_its_patches_use(owner, method, parameters, uses):
    changed, found = (
        CHANGED.format(f"Faust's {owner.__name__}.{method}", "monitor/faust_patches.py"),
        getattr(owner, method, None),
    )
    assert found and list(inspect.signature(found).parameters)[1:] == parameters, changed
    assert uses in inspect.getsource(found), changed


def test_no_other_module_reaches_into_another_objects_private_attributes():
    reaching = {
        path.name
        for path in Path(calibrant_stream.__file__).parent.rglob("*.py")
        if re.search(r"(?<!\bself)(?<!\bcls)\._[a-z]", path.read_text())
    }
    assert reaching == {"patches.py", "faust_patches.py"}
