import os
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from calibrant_stream.kafka.clients import StartOver
from calibrant_stream.kafka.positions import Position
from calibrant_stream.sink import ledger as folder
from calibrant_stream.sink.ledger import Ledger


def write(ledger, first, last):
    ledger.commit(pa.table({"offset": range(first, last)}), Position(offset=last))


def stored(path):
    return sorted(pq.read_table(path)["offset"].to_pylist())


@pytest.fixture
def ledger(tmp_path):
    made = Ledger(tmp_path, "topic", 0)
    assert made.resume() is None
    write(made, 0, 5)
    return made


@pytest.mark.parametrize(("owner", "step"), [(folder, "write_parquet"), (os, "link"), (Path, "rename")])
def test_a_commit_that_fails_at_any_step_loses_and_repeats_nothing(ledger, tmp_path, owner, step):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(owner, step, lambda *_: 1 / 0)
        write(ledger, 5, 9)
    assert stored(tmp_path) == list(range(5))
    write(ledger, ledger.resume().offset, 12)
    assert stored(tmp_path) == list(range(12)) and not list(tmp_path.rglob("*.staged"))


@pytest.mark.parametrize("files_meanwhile", [1, folder.MARKERS_KEPT + 5])
def test_a_sink_that_wakes_up_late_is_fenced(ledger, tmp_path, files_meanwhile):
    heir = Ledger(tmp_path, "topic", 0)
    for first in range(heir.resume().offset, 5 + files_meanwhile):
        write(heir, first, first + 1)
    with pytest.raises(StartOver):
        write(ledger, 5, 500)
    assert stored(tmp_path) == list(range(ledger.resume().offset)) == list(range(5 + files_meanwhile))


def test_deleted_files_stay_deleted_and_a_new_topic_starts_afresh(ledger, tmp_path):
    for file in tmp_path.rglob("*.parquet"):
        file.unlink()
    assert ledger.resume().offset == 5 and not list(tmp_path.rglob("*.parquet"))
    assert Ledger(tmp_path, "remade", 0).resume() is None
