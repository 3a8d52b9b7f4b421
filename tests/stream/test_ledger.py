"""On a disk, and in a real S3 server."""

import json
import threading

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from calibrant_models.errors import UserError
from calibrant_stream.kafka.clients import StartOver
from calibrant_stream.kafka.positions import Position
from calibrant_stream.sink import ledger as folder
from calibrant_stream.sink.ledger import LEDGER, Ledger
from calibrant_stream.sink.stores import S3Store, open_store
from tests.support import tiny
from tests.support.faults import FAULTS, PRELUDES, traffic
from tests.support.programs import S3_LOGIN
from tests.support.rig import reports
from tests.support.stand_in import StandIn


def write(ledger, first, last):
    ledger.commit(json.dumps(list(range(first, last))).encode(), Position(offset=last))


def files(store):
    return [name for name in store.list("") if name.endswith(".parquet")]


def stored(store):
    return sorted(n for name in files(store) for n in json.loads(store.get(name)))


@pytest.fixture(params=["disk", "s3"])
def store(request, tmp_path):
    return open_store(tmp_path if request.param == "disk" else request.getfixturevalue("s3"))


@pytest.fixture
def ledger(store):
    made = Ledger(store, "topic", 0)
    assert made.resume() is None
    write(made, 0, 5)
    return made


@pytest.mark.parametrize("step", ["put", "create", "move"])
@pytest.mark.parametrize("done", [False, True], ids=["before", "after"])
def test_a_commit_that_fails_at_any_step_loses_and_repeats_nothing(ledger, store, step, done):
    real = getattr(store, step)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(store, step, lambda *arguments: (done and real(*arguments), 1 / 0))
        write(ledger, 5, 9)
    write(ledger, ledger.resume().offset, 12)
    assert stored(store) == list(range(12)) and not [name for name in store.list(LEDGER) if name.endswith(".staged")]


@pytest.mark.parametrize("files_meanwhile", [1, 6])
def test_a_sink_that_wakes_up_late_is_fenced(ledger, store, files_meanwhile, monkeypatch):
    monkeypatch.setattr(folder, "MARKERS_KEPT", 3)
    heir = Ledger(store, "topic", 0)
    for first in range(heir.resume().offset, 5 + files_meanwhile):
        write(heir, first, first + 1)
    with pytest.raises(StartOver):
        write(ledger, 5, 500)
    assert stored(store) == list(range(ledger.resume().offset)) == list(range(5 + files_meanwhile))


def test_sinks_that_race_for_every_file_write_each_row_once(ledger, store):
    def race(step):
        own, offset = Ledger(store, "topic", 0), 0
        while offset < 60:
            try:
                write(own, offset := own.resume().offset, offset + step)
            except (StartOver, FileNotFoundError):  # the winner may clear a loser's file away
                continue

    racers = [threading.Thread(target=race, args=(step,)) for step in (1, 2, 3)]
    for each in (threading.Thread.start, threading.Thread.join):
        list(map(each, racers))
    end = ledger.resume().offset
    assert end > 60 and stored(store) == list(range(end))


def test_deleted_files_stay_deleted_and_a_new_topic_starts_afresh(ledger, store):
    for name in files(store):
        store.delete(name)
    assert ledger.resume().offset == 5 and not stored(store)
    assert Ledger(store, "remade", 0).resume() is None and Ledger(store, "remade", 0).predecessor().topic_id == "topic"


def test_a_store_that_lets_racing_writes_through_is_refused(monkeypatch):
    done = set()

    def careless(request):
        if request.method == "PUT" and request.path in done:
            return 412, {}
        threading.Event().wait(0.2)
        done.add(request.path)
        return 200, {}

    with StandIn(careless) as server:
        for name, value in (S3_LOGIN | {"AWS_ENDPOINT_URL": server.url}).items():
            monkeypatch.setenv(name, value)
        with pytest.raises(UserError, match="writers create one object"):
            S3Store("s3://bucket/x").check(LEDGER)
        replies = iter([(409, {}), (200, {})])
        server.reply = lambda _: next(replies)
        assert S3Store("s3://bucket/x").put_if_absent("a", b"")


def test_sinks_in_s3_write_each_record_once_through_their_faults(rig, s3, cli):
    rig.configure(sink={"path": s3, "roll_s": 2})
    rig.start_all(**PRELUDES)
    with traffic(rig, reports(15_000), rate=80) as sent:
        for fault in ("kill -9 the sink", "a sink joins and one leaves", "a sink pauses past its session"):
            FAULTS[fault](rig)
    rig.assert_exactly_once(sent)
    cli("aggregate", s3, "--out", "rates.parquet")
    assert pq.read_table("rates.parquet")["reports"][0].as_py() == len(sent)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_score_and_aggregate_give_in_s3_what_they_give_on_a_disk(cli, s3, bundle, tmp_path, suffix):
    table, bucket = tiny.save(pa.Table.from_pylist(reports(200)), tmp_path / "in.csv"), S3Store(s3)
    bucket.upload(table, "in.csv")
    for place in (s3, tmp_path):
        result = cli("score", bundle, f"{place}/in.csv", "--out", f"{place}/out.{suffix}")
        assert f"to {place}/out.{suffix}" in result.err
        cli("aggregate", f"{place}/out.{suffix}", "--by", "site", "--out", f"{place}/rates.csv")
    assert bucket.get("rates.csv") == (tmp_path / "rates.csv").read_bytes()
    assert f"{s3}/in.csv has no column" in cli("aggregate", f"{s3}/in.csv", "--out", "x.csv", status=2).err
    assert f"{s3}/none.csv" in cli("score", bundle, f"{s3}/none.csv", "--out", "x.csv", status=2).err
    assert "NoSuchBucket" in cli("score", bundle, table, "--out", "s3://nobucket/x.csv", status=2).err
    assert "not a local path" in cli("evaluate", bundle, table, "--html", f"{s3}/x.html", status=2).err
    assert not (tmp_path / "s3:").exists()
