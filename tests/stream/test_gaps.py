"""Kafka forgets: records, a group's offsets, a whole topic, or the end of a log."""

import asyncio
import os
import shutil
import signal
from collections import Counter
from contextlib import closing
from types import SimpleNamespace

import confluent_kafka
import pytest
from confluent_kafka.admin import AdminClient

from calibrant_stream.config import ROLES
from calibrant_stream.kafka.cluster import Cluster
from calibrant_stream.kafka.positions import Fetched, Position, locate
from calibrant_stream.kafka.topics import prepare_topics
from calibrant_stream.local.broker import local_broker
from tests.support.faults import paused
from tests.support.rig import Rig, labels, narrative, reports

SENT = reports(400)


def ids(rows):
    return Counter(row["id"] for row in rows)


def delete_records(rig, kind):
    """All of them, as retention does. Gives each partition's new start."""
    admin, topic = AdminClient(rig.client), rig.config.kafka.topic(kind)
    wanted = [confluent_kafka.TopicPartition(topic, n, confluent_kafka.OFFSET_END) for n in range(4)]
    return {each.partition: done.result().low_watermark for each, done in admin.delete_records(wanted).items()}


def gap_alerts(rig, role, count):
    def found():
        alerts = {
            alert["id"]: alert for alert in rig.values("alerts") if alert["kind"] == "gap" and alert["role"] == role
        }
        return len(alerts) >= count and list(alerts.values())

    return rig.wait(found)


@pytest.mark.parametrize(
    ("role", "kind"), [("scorer", "narratives"), ("sink", "calibrated"), ("monitor", "calibrated")]
)
def test_records_deleted_before_a_role_read_them_are_reported_as_a_gap(rig, role, kind):
    rig.start_all()
    rig.play(SENT[:100], labelled=False)
    rig.stop(rig.running(role)[0])
    rig.send("narratives", map(narrative, SENT[100:250]))
    if role != "scorer":
        rig.wait(lambda: (rig.rows() if role == "monitor" else rig.count("records")) == 250)
    unread = [each for each in rig.read(kind) if each.key().decode() in ids(SENT[100:250])]
    starts, process = delete_records(rig, kind), rig.start(role)
    rig.send("narratives", map(narrative, SENT[250:300]))

    rig.wait(lambda: (rig.count("records") if role == "monitor" else rig.rows()) == 150)
    assert {
        (a["topic"], a["partition"], a["cause"], a["first_offset"], a["last_offset"]) for a in gap_alerts(rig, role, 4)
    } == {
        (rig.config.kafka.topic(kind), n, "deleted", min(m.offset() for m in unread if m.partition() == n), start - 1)
        for n, start in starts.items()
    }
    assert rig.log(process).count('"Gap in') == rig.metric(process, f'{role}_gaps_total{{cause="deleted"}}') == 4
    assert rig.log().count('"message":"Gap in') == 4 and "nothing lost" not in rig.log()


def test_deleting_what_has_been_read_is_no_gap_though_it_ended_in_a_marker(rig):
    rig.start_all()
    producer = confluent_kafka.Producer(rig.client | {"transactional.id": rig.config.kafka.prefix})
    producer.init_transactions(30)
    for rows, end in ((SENT[:100], producer.commit_transaction), (SENT[100:110], producer.abort_transaction)):
        producer.begin_transaction()
        rig.send("narratives", map(narrative, rows), producer=producer)
        end(30)
    rig.wait(lambda: rig.rows() == rig.count("records") == 100)
    rig.wait(lambda: all(rig.metric(rig.running(role)[0], f"{role}_lag_records") == 0 for role in ROLES))
    rig.stop_all()
    delete_records(rig, "narratives"), delete_records(rig, "calibrated")
    rig.start_all()
    rig.play(SENT[200:210], labelled=False)
    assert "Gap in" not in rig.log()


@pytest.mark.parametrize("start", ["earliest", "latest"])
def test_a_scorer_resumes_where_it_stopped_though_its_offsets_are_gone(rig, start):
    rig.configure(kafka={"start": start})
    scorer = rig.ready(rig.start("scorer"))
    rig.send("narratives", map(narrative, SENT[:100]))
    rig.wait(lambda: rig.committed("scorer", "narratives") == 100)
    rig.stop(scorer)
    admin, group = AdminClient(rig.client), rig.config.kafka.group("scorer")
    admin.delete_consumer_groups([group])[group].result()  # what expiry does, without its minute
    assert rig.committed("scorer", "narratives") == 0
    rig.send("narratives", map(narrative, SENT[100:150]))
    rig.start("scorer")
    rig.wait(lambda: rig.committed("scorer", "narratives") == 150)
    assert ids(rig.values("calibrated")) == ids(SENT[:150])


@pytest.mark.parametrize("running", [True, False])
def test_history_is_skipped_only_at_the_very_first_start(rig, running):
    rig.configure(kafka={"start": "latest"})
    rig.create_topics()
    rig.send("narratives", map(narrative, SENT[:100]))
    scorer, admin, topic = rig.ready(rig.start("scorer")), AdminClient(rig.client), rig.config.kafka.topic("narratives")
    if not running:
        rig.stop(scorer)
    with paused(scorer):
        admin.delete_topics([topic])[topic].result()
        rig.wait(lambda: topic not in admin.list_topics(timeout=30).topics)
        rig.create_topics(["narratives"])
        rig.send("narratives", map(narrative, SENT[100:300]), producer=confluent_kafka.Producer(rig.client))
    if not running:
        rig.start("scorer")
    rig.wait(lambda: len(rig.read("calibrated")) >= 200 and "is not the topic that the scorer read before" in rig.log())
    assert ids(rig.values("calibrated")) == ids(SENT[100:300])


@pytest.mark.parametrize("when", ["while the log is short", "after it has regrown, in mid-run"])
def test_a_log_that_went_back_is_noticed_and_no_new_record_is_lost(bundle, tmp_path, when):
    with local_broker() as broker, Rig(broker, tmp_path, bundle) as rig:
        logs, copy = broker.data / "logs", tmp_path / "copy"
        rig.start_all()
        rig.play(SENT[:100])
        rig.wait(lambda: rig.rows() == 100)
        with paused(*rig.running("scorer")):
            shutil.copytree(logs, copy)
        rig.play(SENT[100:200])
        rig.wait(lambda: rig.rows() == 200)
        rig.stop(rig.running("scorer")[0])
        readers = [*rig.running("sink"), *rig.running("monitor")]
        with paused(*(readers if "regrown" in when else ())):
            broker.stop()
            shutil.rmtree(logs)
            copy.rename(logs)
            broker.start()
            rig.producer = confluent_kafka.Producer(rig.client)
            if "short" in when:
                rig.wait(lambda: all("the log went back" in rig.log(each) for each in readers))
            rig.start("scorer")
            rig.send("narratives", map(narrative, SENT[200:]))
            rig.send("labels", map(labels, SENT[200:]))
            rig.wait(lambda: rig.committed("scorer", "narratives") == 300)
        rig.wait(lambda: rig.rows() >= 400 and rig.count("reports") == 400 and rig.count("matched") == 2000)
        assert {alert["cause"] for role in ("sink", "monitor") for alert in gap_alerts(rig, role, 4)} == {"rewound"}
        rig.stop_all()
        assert ids(rig.parquet().to_pylist()) == ids(SENT) and rig.count("records") == 400


def test_a_scorer_notices_that_its_input_and_output_went_back_while_its_offsets_did_not(bundle, tmp_path):
    with local_broker() as broker, Rig(broker, tmp_path, bundle) as rig:
        kafka, logs, scorer = rig.config.kafka, broker.data / "logs", rig.ready(rig.start("scorer"))
        rig.send("narratives", map(narrative, SENT[:100]), partition=0)
        rig.wait(lambda: rig.committed("scorer", "narratives") == 100)
        sizes = {
            file: file.stat().st_size
            for kind in ("narratives", "calibrated")
            for file in logs.glob(f"{kafka.topic(kind)}-*/*.log")
        }
        rig.send("narratives", map(narrative, SENT[100:200]), partition=0)
        rig.wait(lambda: rig.committed("scorer", "narratives") == 200)
        rig.stop(scorer)
        os.killpg(broker.process.pid, signal.SIGKILL)
        broker.stop()
        for file, size in sizes.items():  # a power cut loses what was not yet on the disk
            os.truncate(file, size)
        broker.start()
        rig.send("narratives", map(narrative, SENT[200:]), partition=0, producer=confluent_kafka.Producer(rig.client))
        scorer = rig.start("scorer")
        rig.wait(lambda: rig.committed("scorer", "narratives") == 300)
        assert ids(rig.wait(lambda: (found := rig.values("calibrated"))[299:] and found)) == ids(
            SENT[:100] + SENT[200:]
        )
        assert f"{kafka.topic('narratives')}, partition 0: the log went back" in rig.log(scorer)
        assert rig.log(scorer).count(f"Gap in {kafka.topic('calibrated')}") == 4


@pytest.mark.parametrize("kept", [0, 1, 150, 290, 299, 300])
def test_locating_misses_nothing_and_repeats_at_most_a_few_times_what_was_lost(rig, kept):
    """Under timestamps that say nothing of the order. The second topic stands for the first after its loss."""
    rig.create_topics(["labels", "alerts"])
    old = [b"%d" % n for n in range(300)]
    rig.send("labels", old, timestamp=1)
    rig.send("alerts", [*old[:kept], *[b"new"] * 400], timestamp=1)

    async def scenario():
        with closing(Cluster(rig.config.kafka)) as cluster:
            topics, position = await prepare_topics(cluster, {"labels": "Read", "alerts": "Read"}), Position()
            for message in rig.read("labels"):
                record = SimpleNamespace(offset=message.offset(), timestamp=1, key=None, value=message.value())
                position = position.past(Fetched(None, position.offset, [record], record.offset + 1))
            assert len(position.model_dump_json()) < 500
            return await locate(cluster, topics["alerts"], 0, position)

    position, gaps = asyncio.run(scenario())
    assert kept - 2 * (300 - kept) <= position.offset <= kept and len(gaps) == (kept < 300)


def test_a_record_without_a_timestamp_has_a_position_like_any_other():
    record = SimpleNamespace(offset=0, timestamp=None, key=None, value=b"{}")
    assert Position().past(Fetched(None, 0, [record], 1)).offset == 1
