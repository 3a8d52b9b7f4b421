"""Reports and labels through their whole life, on real Kafka: created, amended, moved, deleted and retracted."""

import json
import random
import re
import time
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import calibrant
from calibrant.analysis.aggregation.aggregate import aggregate
from calibrant.demo.synthetic import SCHEMA, synthetic_reports
from calibrant.tables.source import FileSource
from calibrant_models.drift.windows import window
from calibrant_models.schema import Columns, Schema
from tests.support import tiny
from tests.support.faults import kill, run_compact
from tests.support.rig import narrative, reports

UNAVAILABLE, P = "__debezium_unavailable_value", "rollover_calibrated_prob"
ACTS = ("write", "write", "write", "move", "delete", "rekey", "renumber", "stale", "label", "label", "retract")


def change(rig, op, id_, row=None, new_id=None):
    """As Debezium sends it from PostgreSQL, whose deletes have only the key, and are followed by a tombstone.

    Gives the number of calibrated records that it makes.
    """
    key, before = json.dumps({"id": id_}), {"id": id_, "text": "", "site": 0} if op == "d" or new_id else None
    event = json.dumps({"op": op, "before": before, "after": row and row | {"id": new_id or id_}})
    for value in [event, None] if op == "d" else [event]:
        rig.producer.produce(rig.config.kafka.topic("narratives"), value, key)
    return 2 if new_id else 1


def settle(rig, records, label_records=0):
    assert rig.producer.flush(60) == 0
    rig.wait(lambda: (rig.count("records"), rig.count("label_records")) == (records, label_records))


def by_site(folder):
    rows = aggregate(FileSource(folder), ["site"]).table.to_pylist()
    return {row["site"]: row for row in rows if row["variable"] == "rollover"}


def test_debezium_deletes_key_changes_and_updates_without_their_text(rig, cli):
    rig.configure(kafka={"formats": {"narratives": "debezium"}})
    rig.start_all()
    rows = [narrative(report) | {"site": 1} for report in reports(200)]
    records = sum(change(rig, "c", row["id"], row) for row in rows)
    records += sum(change(rig, "d", row["id"]) for row in rows[:70])
    records += sum(change(rig, "c", f"new-{row['id']}", row) for row in rows[50:70])
    records += change(rig, "u", rows[-1]["id"], rows[-1] | {"text": UNAVAILABLE, "site": 2})
    settle(rig, records)
    rig.wait(lambda: rig.rows() == records)
    values = rig.values("calibrated")
    gone = [value for value in values if value["status"] == "deleted"]
    assert {value["id"] for value in gone} == {row["id"] for row in rows[:70]} and {v[P] for v in gone} == {None}
    earlier = next(value[P] for value in values if value["id"] == rows[-1]["id"])
    for purged in (False, True):
        assert not purged or "Erased the rows of 70" in cli("compact", rig.config.sink.path, "--purge").err
        sites = by_site(rig.config.sink.path)
        assert {site: (row["reports"], row["unscored"]) for site, row in sites.items()} == {1: (149, 0), 2: (1, 0)}
        assert sites[2]["rate"] == pytest.approx(earlier)
    assert set(rig.parquet()["id"].to_pylist()).isdisjoint(value["id"] for value in gone)
    assert (rig.count("reports"), rig.count("unscored"), rig.read("alerts"), rig.read("dead_letters")) == (
        150,
        0,
        [],
        [],
    )


def test_the_tombstone_after_a_delete_withdraws_nothing_more_even_after_a_restart(rig):
    """Both topics are keyed by something that could pass for the id of a report, or for all of its labels."""

    def send(kind, key, op, row):
        value = json.dumps({"op": op, "before" if op == "d" else "after": row})
        rig.producer.produce(rig.config.kafka.topic(kind), value, key)

    rig.configure(kafka={"formats": {"narratives": "debezium", "labels": "debezium"}})
    rig.start_all()
    for key, id_ in (("1", "7"), ("7", "99")):
        send("narratives", key, "c", narrative(reports(1)[0]) | {"id": id_})
    send("narratives", "7", "d", {"id": "99"})
    send("labels", "7", "c", {"id": "7", "rollover": True, "speeding": True})
    send("labels", "7", "d", {"id": "7", "variable": "rollover"})
    settle(rig, 3, 2)
    rig.stop_all()
    for kind in ("narratives", "labels"):
        rig.tombstones(kind, ["7"])
    rig.start_all()
    rig.wait(lambda: rig.committed("scorer", "narratives") == 4 and rig.count("label_records") == 3)
    assert (len(rig.read("calibrated")), rig.count("reports")) == (3, 1)
    with rig.state() as state:
        assert [pair.variable for pair in state.pairs(["7"])] == ["speeding"]


def test_a_source_that_only_archives_can_have_its_deletes_ignored(rig):
    rig.configure(kafka={"deletes": {"narratives": "ignore", "labels": "ignore"}})
    rig.start_all()
    rig.play(sent := reports(20))
    for kind in ("narratives", "labels"):
        rig.tombstones(kind, [report["id"] for report in sent])
    rig.wait(lambda: rig.metric(rig.running("scorer")[0], 'scorer_records_total{outcome="tombstone"}') == 20)
    settle(rig, 20, 40)
    assert (rig.count("reports"), rig.count("labels_withdrawn")) == (20, 0)


@pytest.fixture(scope="module")
def versioned(encoder):
    schema = Schema(columns=Columns(time="time", keep=["site"], version="rev"), variables=SCHEMA.variables)
    table = synthetic_reports(1000, 1).append_column("rev", [[1] * 1000])
    return tiny.write_bundle(encoder.parent / "versioned", encoder, schema=schema, table=table)


@pytest.mark.parametrize("which", ["bundle", "versioned"])
def test_redrive_leaves_a_deleted_reports_letter_and_undoes_no_move(rig, cli, request, which):
    rig.configure(bundle=str(request.getfixturevalue(which)))
    scorer, text = rig.ready(rig.start("scorer")), reports(1)[0]["text"]
    rig.send("narratives", [{"id": id_, "text": text, "time": "03/04/2021", "site": 1} for id_ in "abcd"], partition=0)
    rig.tombstones("narratives", ["a"], partition=0)
    rig.tombstones("narratives", ["b"], partition=1)
    rig.send("narratives", [{"id": "c", "text": UNAVAILABLE, "site": 2, "rev": 2}], partition=0)
    rig.wait(lambda: rig.committed("scorer", "narratives") == 7)
    rig.stop(scorer)
    rig.configure(scorer={"date_order": "dmy"})
    assert re.search("2 were left, as their report has since been deleted.*Sent 2 ", cli("redrive", rig.path).err, re.S)
    rig.start_all()
    rig.wait(lambda: rig.rows() == rig.count("records") == len(rig.read("narratives")) - 4)
    sites = by_site(rig.config.sink.path)
    assert {site: row["reports"] for site, row in sites.items()} == {1: 1, 2: 1} and rig.count("reports") == 2


def test_redrive_undoes_no_correction_of_the_same_version_or_in_another_partition(rig, cli, versioned):
    rig.configure(bundle=str(versioned))
    scorer, row = rig.ready(rig.start("scorer")), {"text": reports(1)[0]["text"], "rev": 1, "site": 2}
    sent_ms = int(time.time() * 1000) - 60_000
    rig.send("narratives", [row | {"id": "earlier"}], partition=1, timestamp=sent_ms - 1)
    letters = [row | {"id": id_, "time": "03/04/2021", "site": 1} for id_ in ("same", "apart", "older", "earlier")]
    rig.send("narratives", letters, partition=0, timestamp=sent_ms)
    rig.send("narratives", [row | {"id": "same"}, row | {"id": "older", "rev": 0}], partition=0)
    rig.send("narratives", [row | {"id": "apart"}], partition=1)
    rig.wait(lambda: rig.committed("scorer", "narratives") == 8)
    rig.stop(scorer)
    rig.configure(scorer={"date_order": "dmy"})
    assert re.search("2 were left, as a later version.*Sent 2 ", cli("redrive", rig.path).err, re.S)
    rig.start("scorer")
    rig.wait(lambda: len(rig.read("calibrated")) == 6)
    assert {each["id"] for each in rig.values("calibrated") if each["site"] == 1} == {"older", "earlier"}


def test_redrive_withdraws_a_changed_id_unless_another_report_has_taken_it(rig, cli):
    def send(op, old, new, time=None):
        after = {"id": new, "text": "It rolled.", "site": 1, "time": time}
        rig.send("narratives", [{"op": op, "before": old and {"id": old}, "after": after}], partition=0)

    rig.configure(kafka={"formats": {"narratives": "debezium"}})
    scorer = rig.ready(rig.start("scorer"))
    for old, new in ("ab", "cd", "ef"):
        send("c", None, old)
        send("u", old, new, "03/04/2021")
    send("c", None, "c")
    send("u", "f", "f")
    rig.wait(lambda: rig.committed("scorer", "narratives") == 8)
    rig.stop(scorer)
    rig.configure(scorer={"date_order": "dmy"})
    assert "Sent 2 " in cli("redrive", rig.path).err
    rig.start("scorer")
    rig.wait(lambda: rig.committed("scorer", "narratives") >= 12 and len(rig.read("calibrated")) >= 9)
    last = {each["id"]: each["status"] for each in rig.values("calibrated")}
    assert sorted(id_ for id_, status in last.items() if status != "deleted") == list("bcdf")


def test_a_class_that_the_bundle_lacks_is_named_and_the_records_other_field_counts(rig):
    rig.start_all()
    rig.play(sent := reports(400), labelled=False)
    rig.send("labels", ({"id": each["id"], "rollover": each["rollover"], "collision": "a_new_code"} for each in sent))
    rig.wait(lambda: {"labels", "calibration"} <= {each["kind"] for each in rig.values("alerts")})
    settle(rig, 400, 400)
    assert all("'a_new_code'" in each["message"] for each in rig.values("alerts")) and rig.count("matched") == 800
    advice = ("add the class <i>a_new_code</i>", "mend the labels where they are made")
    rig.wait(lambda: all(each in rig.get(rig.running("monitor")[0], "/")[1] for each in advice))


def test_a_label_goes_with_a_tombstone_under_its_reports_key_and_moves_with_its_id(rig, encoder, tmp_path):
    schema = Schema(columns=Columns(id=["site", "case"], time="time"), variables=SCHEMA.variables)
    table = synthetic_reports(600, 1).rename_columns({"id": "case"})
    rig.configure(
        bundle=str(tiny.write_bundle(tmp_path / "two", encoder, schema=schema, table=table)),
        kafka={"formats": {"labels": "debezium"}},
    )
    rig.start_all()
    rig.send("narratives", [narrative(reports(1)[0]) | {"case": id_, "site": 3} for id_ in "abcd"])
    rows = [{"id": f"3|{id_}", "rollover": True} for id_ in "abcd"]
    rig.send(
        "labels", [*({"op": "c", "after": row} for row in rows[:3]), {"op": "u", "before": rows[2], "after": rows[3]}]
    )
    rig.tombstones("labels", [json.dumps({"site": 3, "case": "a"}), json.dumps({"row": 1})])
    settle(rig, 4, 6)
    with rig.state() as state:
        assert sorted(pair.id for pair in state.pairs([row["id"] for row in rows])) == ["3|b", "3|d"]
    assert rig.count("bad_labels") == 1 and "key is no report's id" in rig.log()
    chosen, judged = rows[1] | {"review_weight": 0}, {"id": "3|d", "answer": "yes", "correct": True}
    changes = [(chosen, chosen | {"id": "3|a"}), (judged | {"variable": "rollover"}, judged | {"variable": "speeding"})]
    rig.send("labels", [{"op": "u", "before": before, "after": after} for before, after in changes])
    settle(rig, 4, 8)
    with rig.state() as state:
        left = sorted(pair[:2] for pair in state.pairs([row["id"] for row in rows]))
    assert left == [("3|b", "rollover"), ("3|d", "speeding")]


def test_labels_are_withdrawn_by_a_delete_and_by_a_table_that_says_unknown(rig, cli, tmp_path):
    rig.start_all()
    rig.play(sent := reports(10))
    rig.tombstones("labels", [sent[0]["id"], json.dumps({"id": sent[1]["id"], "variable": "rollover"})])
    cells = {"id": [each["id"] for each in sent[2:5]], "rollover": ["unknown", None, "NA"], "speeding": [None, 1, None]}
    cli("publish", rig.path, tiny.save(pa.table(cells), tmp_path / "labels.csv"), "--labels")
    settle(rig, 10, 14)
    with rig.state() as state:
        left = [len(state.window(state.serving(), name, 10)) for name in ("rollover", "speeding")]
    assert left == [7, 9]
    gone = rig.count("labels_withdrawn")
    (table := tmp_path / "labels.csv").write_text(f"id,rollover\n{sent[5]['id']},unknown\n")
    cli("publish", rig.path, table, "--labels")
    rig.wait(lambda: rig.count("labels_withdrawn") == gone + 1)
    table.write_text("id,rollover,review_weight\na,yes,1\na,,0\n")
    cli("publish", rig.path, table, "--labels")
    assert json.loads(rig.read("labels")[-1].value()) == {"id": "a", "rollover": True}
    table.write_text(f"id,rollover\n{sent[6]['id']},NA\n")
    assert "no label to send or withdraw" in cli("publish", rig.path, table, "--labels", status=2).err


@pytest.mark.parametrize(("seed", "which", "store"), [(0, "bundle", "disk"), (1, "versioned", "s3")])
def test_aggregate_and_the_monitor_equal_a_dictionarys_account(rig, cli, request, seed, which, store):
    rng, model = random.Random(seed), calibrant.load(path := request.getfixturevalue(which))
    texts = [report["text"] for report in reports(40, seed)]
    p = dict(zip(texts, model.score(texts)[P].to_pylist(), strict=True))
    sink = {"path": request.getfixturevalue("s3")} if store == "s3" else {}
    rig.configure(bundle=str(path), sink=sink, kafka={"formats": {"narratives": "debezium"}})
    rig.start_all()
    standing, labels, versions, records, label_records = {}, {}, Counter(), 0, 0
    for step in range(600):
        id_, act = f"r{rng.randrange(80)}", rng.choice(ACTS)
        row = {"text": rng.choice(texts), "site": rng.randrange(4), "rev": versions[id_] + 1}
        if act in ("write", "move"):
            versions[id_] += 1
            records += change(rig, "u", id_, row | ({"text": UNAVAILABLE} if act == "move" else {}))
            standing[id_] = (p[row["text"]] if act == "write" else standing.get(id_, [None])[0], row["site"])
        elif act == "stale" and which == "versioned" and id_ not in standing and versions[id_]:
            records += change(rig, "u", id_, row | {"rev": 0})
        elif act in ("delete", "rekey"):
            records += change(rig, "d", id_)
            if standing.pop(id_, None) and act == "rekey":
                records += change(rig, "c", f"n{step}", row)
                standing[f"n{step}"] = (p[row["text"]], row["site"])
        elif act == "renumber" and standing.pop(id_, None):
            records += change(rig, "u", id_, row, f"n{step}")
            standing[f"n{step}"] = (p[row["text"]], row["site"])
        elif act in ("label", "retract"):
            label_records, labels[id_] = label_records + 1, rng.choice(["yes", "no"]) if act == "label" else None
            ways = [{"rollover": None}, {"rollover": "unknown"}, {"rollover": "yes", "weight": 0}, None]
            if fields := {"rollover": labels[id_]} if labels[id_] else rng.choice(ways):
                rig.send("labels", [{"id": id_, **fields}], flush=False)
            else:
                rig.tombstones("labels", [id_], flush=False)
        if step % 100 == 50:
            kill(rig, ("scorer", "sink", "monitor")[step // 100 % 3])
        elif step % 50 == 49:
            rig.wait(lambda sent=records: rig.count("records") == sent)
            run_compact(rig, *rng.choice([[], ["--purge"]]), killed_at=rng.choice([None, *range(8)]))
    settle(rig, records, label_records)
    rig.stop_all()
    for purged in (False, True):
        if purged:
            run_compact(rig, "--purge")
        cli("aggregate", rig.config.sink.path, "--by", "site", "--out", "rates.parquet")
        rows = [row for row in pq.read_table("rates.parquet").to_pylist() if row["variable"] == "rollover"]
        for site, row in zip(range(4), rows, strict=True):
            own = [each for each, where in standing.values() if where == site]
            assert (row["reports"], row["unscored"]) == (len(own) - own.count(None), own.count(None))
            assert row["expected_count"] == pytest.approx(sum(filter(None, own)), abs=0.05)
    scored = {id_: each for id_, (each, _) in standing.items() if each}
    assert (rig.count("reports"), rig.count("unscored")) == (len(standing), len(standing) - len(scored))
    with rig.state() as state:
        judged = window(state, model.bundle.id, "rollover", 1000)
    assert {pair.id: (pair.value, each) for pair, each in zip(judged.pairs, judged.forecast, strict=True)} == {
        id_: (value, pytest.approx(scored[id_], abs=0.02)) for id_, value in labels.items() if value and id_ in scored
    }
