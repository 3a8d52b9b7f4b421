import json
import random
import shutil

import confluent_kafka
import pytest

from calibrant_stream.codecs.records import MOST_RECORD_BYTES
from tests.support.rig import SESSION_S, narrative, reports

GOOD = {"id": "good", "text": "It rolled over."}


def scored(rig, rows):
    rig.wait(lambda: rig.committed("scorer", "narratives") == rows)
    return rig.values("calibrated")


def test_ordinary_and_bad_records_each_find_their_place(rig, model):
    rig.create_topics()
    bad = {
        b"\xff\xfe": "not UTF-8 JSON",
        b"": "not UTF-8 JSON",
        b"[1]": "not an object",
        b'{"text": "secret words"}': "'id' is missing",
        b'{"id": "a"}': "'text' is missing",
        b'{"id": "a", "text": {"secret": "words"}}': "Give text",
        b'{"id": "a", "text": "b", "site": "north"}': "'site' is not a number",
        b'{"id": "a", "text": "b", "site": 1e30}': "'site' is not a whole number",
        b'{"id": "a", "text": "b", "time": "03/04/2021"}': "'time'",
        b'{"id": 123456789012345678901234, "text": "b"}': "Give it as text",
        b'{"id": "a", "text": "b", "x": ' + b"[" * 2000 + b"]" * 2000 + b"}": "1,024 deep",
    }
    ordinary = [
        {"id": 12, "text": "A deer.", "site": "26", "time": 1614585600000, "extra": {"a": [1]}},
        {"id": "blank", "text": " ", "time": None},
        {"id": "long", "text": "road " * 150_000},
        GOOD | {"text": "Amended."},
    ]
    rig.send("narratives", [GOOD, None, *bad, *ordinary], partition=0)
    for codec in ("gzip", "snappy", "lz4", "zstd"):
        producer = confluent_kafka.Producer(rig.client | {"compression.type": codec, "message.max.bytes": 5_000_000})
        rig.send("narratives", [{"id": codec, "text": "It rolled. " * 50}], producer=producer)
    rig.send("narratives", [{"id": "huge", "text": "a" * 3_000_000}], producer=producer, partition=0)
    scorer = rig.start("scorer")
    values = scored(rig, 2 + len(bad) + len(ordinary) + 5)

    assert sorted(v["id"] for v in values) == ["12", "blank", "good", "good", "gzip", "long", "lz4", "snappy", "zstd"]
    by_id = {value["id"]: value for value in values}
    assert (by_id["12"]["site"], by_id["12"]["time"]) == (26, "2021-03-01T08:00:00Z")
    assert (by_id["blank"]["status"], by_id["blank"]["collision_calibrated_prob"]) == ("empty", None)
    assert by_id["long"]["truncated"] and list(by_id["good"]) == model.card.columns.names
    amended = model.score(["Amended."])["rollover_calibrated_prob"][0].as_py()
    assert by_id["good"]["rollover_calibrated_prob"] == pytest.approx(amended, abs=0.02)
    *letters, huge = rig.read("dead_letters")
    for offset, (letter, (value, reason)) in enumerate(zip(letters, bad.items(), strict=True), 2):
        headers = {name: content.decode() for name, content in letter.headers()}
        assert (letter.value(), headers["partition"], headers["offset"]) == (value, "0", str(offset))
        assert reason in headers["reason"] and headers["topic"].endswith(".narratives")
    assert len(huge.value()) == MOST_RECORD_BYTES and b"limit" in dict(huge.headers())["reason"]
    assert 'calibrant_scorer_records_total{outcome="tombstone"} 1.0' in rig.get(scorer, "/metrics")[1]
    rig.stop(scorer)
    assert "secret" not in rig.log() and all(json.loads(line)["role"] == "scorer" for line in rig.log().splitlines())


def planted(body):
    return f"""
import time
from calibrant_models.scoring.network import Network
encode, calls = Network.encode, []
def planted(self, texts):
    calls.append(texts)
    {body}
    return encode(self, texts)
Network.encode = planted
"""


@pytest.mark.parametrize(
    "fault",
    ["assert len(calls) != 2", f"time.sleep({2 * SESSION_S} * (len(calls) > 1))"],
    ids=["fails once", "outlasts the session"],
)
def test_a_troubled_batch_of_three_comes_out_once(rig, fault):
    rig.create_topics()
    rig.send("narratives", map(narrative, sent := reports(3)), partition=0)
    rig.start("scorer", planted(fault))
    assert sorted(value["id"] for value in scored(rig, 3)) == [report["id"] for report in sent]


def test_a_record_that_always_breaks_the_encoder_is_a_dead_letter(rig):
    rig.create_topics()
    rig.send("narratives", [*map(narrative, reports(9)), {"id": "x", "text": "poison"}], partition=0)
    rig.start("scorer", planted("assert 'poison' not in texts, texts"))
    assert len(scored(rig, 10)) == 9 and [value["id"] for value in rig.values("dead_letters")] == ["x"]
    assert "poison" not in rig.log()


def test_a_broken_encoder_stops_the_scorer_and_consumes_nothing(rig):
    rig.create_topics()
    rig.send("narratives", [GOOD])
    assert rig.start("scorer", planted("Network.check = None; assert len(calls) == 1")).wait(60) == 1
    assert rig.committed("scorer", "narratives") == 0 and rig.read("dead_letters") == []


def test_a_new_group_can_start_at_the_end(rig):
    rig.create_topics()
    rig.configure(kafka={"start": "latest"})
    rig.send("narratives", [GOOD])
    rig.stop(rig.ready(rig.start("scorer")))
    rig.send("narratives", [GOOD | {"id": "while down"}])
    rig.start("scorer")
    assert [value["id"] for value in scored(rig, 2)] == ["while down"]


def test_a_broken_or_reshaping_change_is_refused_and_a_sound_one_taken(rig, other_bundle, model):
    (policy := rig.folder / "policy.toml").write_text("[rollover]\nfalse_positive_cost = 1\nfalse_negative_cost = 0")
    rig.configure(policy="policy.toml")
    scorer = rig.ready(rig.start("scorer"))
    broken = shutil.copytree(other_bundle, rig.folder / "broken")
    (broken / "head.safetensors").write_bytes(b"")
    serving = rig.settings["bundle"]
    rig.configure(bundle=str(broken))
    rig.wait(lambda: "head.safetensors does not match" in rig.log(scorer))
    policy.write_text("[collision]\nmin_probability = 0.8")
    rig.configure(bundle=serving)
    rig.wait(lambda: "it drops rollover_action" in rig.log(scorer))
    rig.send("narratives", [GOOD])
    [first] = scored(rig, 1)
    policy.write_text("[rollover]\nfalse_positive_cost = 0\nfalse_negative_cost = 1")
    rig.wait(lambda: "Now serving" in rig.log(scorer))
    rig.send("narratives", [GOOD])
    second = scored(rig, 2)[1]
    assert (first["rollover_action"], second["rollover_action"]) == ("pass", "flag")
    assert first["bundle"] == second["bundle"] == model.bundle.id and first["policy"] != second["policy"]


@pytest.mark.parametrize(("size", "deadline_ms", "batches"), [(4, 600_000, 2), (512, 0, 1), (512, 50, 1)])
def test_a_batch_closes_at_its_size_or_its_deadline(rig, size, deadline_ms, batches):
    rig.create_topics()
    rig.configure(scorer={"batch_size": size, "deadline_ms": deadline_ms})
    rig.send("narratives", map(narrative, reports(8)), partition=0)
    scorer = rig.start("scorer")
    scored(rig, 8)
    rig.wait(lambda: f"calibrant_scorer_batch_seconds_count {batches}.0" in rig.get(scorer, "/metrics")[1], seconds=10)


def test_batches_and_dead_letters_are_fitted_to_their_topics_and_keyed(rig):
    small = {"max.message.bytes": "10000", "cleanup.policy": "compact"}
    rig.create_topics(dead_letters=small, calibrated={"max.message.bytes": "16000"})
    junk = [random.Random(size).randbytes(size) for size in (20_000, 9000, 9001)]
    rig.send("narratives", [*map(narrative, sent := reports(1000)), *junk], partition=0)
    rig.start("scorer")
    assert sorted(value["id"] for value in scored(rig, 1003)) == sorted(report["id"] for report in sent)
    cut, *whole = letters = rig.read("dead_letters")
    assert junk[0].startswith(cut.value()) and len(cut.value()) > 2000 and [each.value() for each in whole] == junk[1:]
    assert len({letter.key() for letter in letters} - {None}) == 3


@pytest.mark.parametrize(
    ("kind", "setting", "named"),
    [
        ("calibrated", {"max.message.bytes": "200"}, "Raise its max.message.bytes"),
        ("dead_letters", {"max.message.bytes": "100"}, "Raise its max.message.bytes"),
        ("bundles", {"max.message.bytes": "1000"}, "Raise its max.message.bytes"),
        ("calibrated", {"message.timestamp.before.max.ms": "0"}, "InvalidTimestamp"),
    ],
)
def test_a_lasting_refusal_stops_the_scorer_with_its_cause(rig, kind, setting, named):
    rig.create_topics(**{kind: setting})
    rig.send("narratives", [GOOD, b"junk"], partition=0)
    assert rig.start("scorer").wait(60) == 2 and rig.committed("scorer", "narratives") == 0
    assert f"Topic {rig.config.kafka.topic(kind)} refuses" in rig.log() and named in rig.log()
