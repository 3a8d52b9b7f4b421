"""The scorer's commits, and transactions that Kafka leaves open."""

import asyncio
import random
import subprocess
from collections import defaultdict
from contextlib import closing

import pytest
from aiokafka import TopicPartition
from aiokafka.errors import IllegalGenerationError, KafkaError
from confluent_kafka.admin import AdminClient, AlterConfigOpType, ConfigEntry, ConfigResource

from calibrant_stream.codecs.records import Outgoing
from calibrant_stream.config import ROLES
from calibrant_stream.kafka.clients import fence, new_consumer, new_producer, running
from calibrant_stream.kafka.cluster import Cluster
from calibrant_stream.kafka.patches import commit_as_member
from calibrant_stream.kafka.topics import NEEDS, prepare_topics
from calibrant_stream.scorer.batches import Result
from calibrant_stream.scorer.checkpoints import Checkpoint, group_checkpoints
from calibrant_stream.scorer.transaction import Committer, Limits
from tests.support.brokers import transactions_tool
from tests.support.rig import labels, narrative, reports

GOOD = {"id": "good", "text": "It rolled over."}
IMPATIENT = "import calibrant_stream.kafka.backlog as backlog; backlog.HANGING_AFTER_S = 4\n"
# Once the file appears, one transaction writes to partitions that the coordinator is not told of. So they get no
# marker, just as when Kafka drops it.
LOSES_MARKERS = """
import pathlib
from aiokafka.producer.transaction_manager import TransactionManager as Manager
from aiokafka.producer.sender import AddOffsetsToTxnHandler
add, add_offsets, end = Manager.maybe_add_partition_to_txn, AddOffsetsToTxnHandler.do, Manager.complete_transaction
armed = pathlib.Path("armed")
Manager.maybe_add_partition_to_txn = lambda self, tp: armed.exists() or add(self, tp)
Manager.complete_transaction = lambda self: (armed.unlink(missing_ok=True), end(self))
async def skip_offsets(self, node):
    if not (armed.exists() and armed.read_text() == "offsets too"):
        return await add_offsets(self, node)
    self._sender._txn_manager.consumer_group_added(self._group_id)
    Manager.complete_transaction = lambda self: __import__("os")._exit(9)
AddOffsetsToTxnHandler.do = skip_offsets
"""


async def scorer_topics(kafka):
    with closing(Cluster(kafka)) as cluster:
        return await prepare_topics(cluster, NEEDS["scorer"])


async def settled_offset(kafka, partition):
    with closing(Cluster(kafka)) as cluster:
        found = await group_checkpoints(cluster, [partition])
    return found[partition].offset if found else None


async def commit(producer, kafka, offsets, result):
    committer = Committer(kafka, producer, "writer", await scorer_topics(kafka), defaultdict(Limits))
    await committer.commit(result, {partition: Checkpoint(offset=offset) for partition, offset in offsets.items()})


def test_an_offset_is_read_only_once_its_transaction_has_settled(rig, monkeypatch):
    kafka = rig.config.kafka
    source = TopicPartition(kafka.topic("narratives"), 0)

    async def scenario():
        await scorer_topics(kafka)
        async with running(new_producer(kafka, "a")) as producer:
            assert await settled_offset(kafka, source) is None
            async with producer.transaction():
                await producer.send_offsets_to_transaction({source: 7}, kafka.group("scorer"))
                with monkeypatch.context() as patch, pytest.raises(TimeoutError, match=f"{source.topic}, partition 0"):
                    patch.setattr("calibrant_stream.scorer.checkpoints.SETTLE_WITHIN_S", 2)
                    await settled_offset(kafka, source)
                reading = asyncio.create_task(settled_offset(kafka, source))
                await asyncio.sleep(0.5)
            return await reading

    assert asyncio.run(scenario()) == 7


@pytest.mark.parametrize(
    "step",
    ["begin_transaction", "send_batch", "send_offsets_to_transaction", "commit_transaction", "too large", "fenced"],
)
def test_a_commit_that_fails_at_any_step_leaves_nothing_behind(rig, step):
    kafka = rig.config.kafka
    offsets = {TopicPartition(kafka.topic("narratives"), 0): 3, TopicPartition(kafka.topic("narratives"), 1): 4}
    result = Result([Outgoing(b"a", b"{}", [])], [Outgoing(b"b", b"", [])])

    async def fail(*_, **__):
        await asyncio.sleep(0.2)  # time for what was sent before to reach the broker
        raise KafkaError("planted")

    async def scenario():
        failing = result
        async with running(new_producer(kafka, kafka.transactional_id(0))) as producer:
            if step == "too large":
                failing = Result(result.calibrated, [Outgoing(b"b", random.Random(0).randbytes(1_900_000), [])])
            elif step == "fenced":
                await fence(kafka, kafka.transactional_id(0))
            else:
                setattr(producer, step, fail)
            with pytest.raises(KafkaError):
                await commit(producer, kafka, offsets, failing)
            with pytest.raises(KafkaError):  # which makes a scorer start over, where another error would end it
                await commit(producer, kafka, offsets, result)
        async with running(new_producer(kafka, kafka.transactional_id(0))) as producer:
            assert (rig.read("calibrated"), rig.committed("scorer", "narratives")) == ([], 0)
            await commit(producer, kafka, offsets, result)

    asyncio.run(scenario())
    rig.wait(lambda: rig.committed("scorer", "narratives") == 7)
    assert [rig.wait(lambda k=kind: len(rig.read(k))) for kind in ("calibrated", "dead_letters")] == [1, 1]


def test_a_scorer_of_a_past_generation_commits_nothing_though_its_transactional_id_is_still_its_own(rig):
    kafka = rig.config.kafka
    source = TopicPartition(kafka.topic("narratives"), 1)

    async def join(consumer):
        consumer.subscribe([source.topic])
        while not consumer.assignment():
            await asyncio.sleep(0.05)

    async def scenario():
        await scorer_topics(kafka)
        async with (
            running(new_consumer(kafka, "scorer")) as old,
            running(new_producer(kafka, kafka.transactional_id(0))) as producer,
        ):
            with pytest.raises(KafkaError):
                commit_as_member(producer, old)  # it is no member yet
            await join(old)
            commit_as_member(producer, old)
            await commit(producer, kafka, {source: 1}, Result([Outgoing(b"in time", b"{}", [])]))
            async with running(new_consumer(kafka, "scorer")) as new:
                await join(new)
                with pytest.raises(KafkaError) as refusal:
                    await commit(producer, kafka, {source: 2}, Result([Outgoing(b"late", b"{}", [])]))
                assert isinstance(refusal.value.__cause__, IllegalGenerationError)
                await fence(kafka, kafka.transactional_id(0))
                return await settled_offset(kafka, source)

    assert asyncio.run(scenario()) == 1
    assert [message.key() for message in rig.read("calibrated")] == [b"in time"]


def test_a_dead_scorers_open_transaction_is_ended_under_any_partitions_id(rig):
    kafka = rig.config.kafka

    async def die_in_a_transaction():
        await scorer_topics(kafka)
        async with running(new_producer(kafka, kafka.transactional_id(2))) as producer:
            await producer.begin_transaction()
            await producer.send_and_wait(kafka.topic("calibrated"), b"{}", partition=0)
            await producer.send_offsets_to_transaction(
                {TopicPartition(kafka.topic("narratives"), 2): 1}, kafka.group("scorer")
            )

    asyncio.run(die_in_a_transaction())
    rig.send("narratives", [GOOD], partition=2)
    rig.start("scorer")
    rig.wait(lambda: rig.committed("scorer", "narratives") == 1, seconds=45)  # before the broker's own time-out
    assert [value["id"] for value in rig.wait(lambda: rig.values("calibrated"))] == ["good"]


def test_a_committed_batch_whose_marker_was_lost_gets_another(unverified, rig):
    rig.start_all(scorer=LOSES_MARKERS)
    sent = reports(100)
    rig.play(sent[:50])
    (rig.folder / "armed").touch()
    rig.play(sent[50:])
    rig.assert_exactly_once(sent)
    assert "Sending its marker again" in rig.log()


def test_each_role_names_a_hanging_transaction_and_the_documented_repair_repeats_nothing(
    unverified, rig, cli, monkeypatch
):
    rig.start_all(scorer=LOSES_MARKERS, sink=IMPATIENT, monitor=IMPATIENT)
    sent, kafka = reports(100), rig.config.kafka
    rig.play(sent[:50])
    (rig.folder / "armed").write_text("offsets too")
    rig.send("narratives", map(narrative, sent[50:]))
    rig.send("labels", map(labels, sent[50:]))
    assert rig.processes["scorer"][0].wait(60) == 9
    scorer = rig.start("scorer", IMPATIENT)

    for role in ROLES:
        [process] = rig.running(role)
        rig.wait(lambda p=process: f"s on {kafka.topic('calibrated')}, partition" in rig.get(p, "/readyz")[1])
        assert "A hanging transaction" in rig.log(process) and rig.metric(process, f"{role}_lag_records") > 0
    rig.wait(lambda: f"__consumer_offsets, for group {kafka.group('scorer')}" in rig.log(scorer))
    monkeypatch.setattr("calibrant_stream.kafka.backlog.HANGING_AFTER_S", 2)
    assert cli("doctor", "--config", rig.path, status=1).out.count("failed") == 3
    assert rig.rows() == 50

    rig.stop(scorer)
    tool = [*transactions_tool(), "--bootstrap-server", kafka.bootstrap]
    listing = subprocess.check_output(
        [*tool, "find-hanging", "--broker-id", "1", "--max-transaction-timeout", "0"], text=True
    )
    hanging = [line.split() for line in listing.splitlines()[1:]]
    assert {topic for topic, *_ in hanging} == {
        kafka.topic("calibrated"),
        kafka.topic("progress"),
        "__consumer_offsets",
    }
    for topic, partition, _, _, _, start, *_ in hanging:
        subprocess.check_call([*tool, "abort", "--topic", topic, "--partition", partition, "--start-offset", start])
    for process in [rig.start("scorer"), *rig.running("sink"), *rig.running("monitor")]:
        rig.ready(process)
    rig.assert_exactly_once(sent)


@pytest.fixture
def unverified(rig):
    """The broker takes a transaction's records without asking its coordinator."""
    admin, name = AdminClient(rig.client), "transaction.partition.verification.enable"

    def verify(value):
        entry = ConfigEntry(name, value, incremental_operation=AlterConfigOpType.SET)
        [done] = admin.incremental_alter_configs([ConfigResource("broker", "1", incremental_configs=[entry])]).values()
        done.result()

    verify("false")
    yield
    verify("true")
