"""Merging and purging the sink's folder, on a disk and in a real S3 server."""

import itertools
import re
import shutil
from datetime import date
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import calibrant
from calibrant.analysis.aggregation import aggregate as aggregation
from calibrant.demo.synthetic import SCHEMA, synthetic_reports
from calibrant.tables.remote import mirror
from calibrant.tables.source import FileSource
from calibrant_models.errors import UserError
from calibrant_models.schema import Columns, Schema, Variable
from calibrant_stream.sink import compaction
from calibrant_stream.sink.folder import LEDGER, file_content, keep_card, whole_listing
from calibrant_stream.sink.stores import DiskStore, S3Store, open_store
from calibrant_stream.sink.upkeep import Compacted, compact
from tests.support import tiny

DAYS, TODAY, REPORTS = ("2026-03-01", "2026-03-02", "2026-03-03"), date(2026, 3, 3), synthetic_reports(36, 4)
STANDING = sorted(REPORTS["id"].to_pylist()[4:])


class Killed(BaseException):
    pass


def with_status(table, status):
    return table.set_column(table.column_names.index("status"), "status", [[status] * len(table)])


def fill(path, model, reports=REPORTS):
    """Three days of three files. The first four reports are deleted, on that day and on later ones."""
    keep_card(store := open_store(path), model.card)
    scored, deleted = model.score(reports, raw=True), model.score([""] * 4, reports["id"][:4].to_pylist(), raw=True)
    deleted = with_status(deleted, "deleted")
    for at in range(9):
        table = pa.concat_tables([scored[4 * at : 4 * at + 4], deleted[at // 2 : at // 2 + (at % 2)]])
        content = file_content(table, {model.card.bundle: model.card.spec.columns.weight})
        store.put(f"{DAYS[at // 3]}/{'a' * 12}-0-{at:012d}.parquet", content)
    return store


def totals(folder):
    return [(row["reports"], row["expected_count"]) for row in aggregate(folder).table.to_pylist()]


def aggregate(path, labels=None):
    return aggregation.aggregate(FileSource(path), [], labels)


def ids(store):
    files = [name for name in store.list("") if name.endswith(".parquet")]
    return sorted(id_ for name in files for id_ in pq.read_table(pa.BufferReader(store.get(name)))["id"].to_pylist())


def test_finished_days_become_one_file_each_with_the_same_rows_and_other_files_stay(model, tmp_path):
    fill(tmp_path, model).put(f"{DAYS[0]}/_notes.txt", b"mine")
    before, rates = pq.read_table(tmp_path), aggregate(tmp_path)
    assert compact(tmp_path, today=TODAY) == Compacted(2, 6, 2, 0, [])
    assert [len(list((tmp_path / day).iterdir())) for day in DAYS] == [2, 1, 3]
    assert pq.read_table(tmp_path).equals(before) and compact(tmp_path, today=TODAY).days == 0
    assert aggregate(tmp_path).table.to_pylist() == list(map(pytest.approx, rates.table.to_pylist()))
    assert "deleted count nowhere: 4" in " ".join(rates.notes) and "assume" not in " ".join(rates.notes)


@pytest.mark.parametrize("place", ["disk", "s3"])
def test_a_kill_at_any_step_changes_no_total_and_the_next_run_finishes(model, tmp_path, request, place, monkeypatch):
    monkeypatch.setattr(compaction, "MOST_CELLS", 8 * len(model.card.raw_columns))  # so that a day takes two files
    fill(tmp_path / "untouched", model)
    expected, root = totals(tmp_path / "untouched"), request.getfixturevalue("s3") if place == "s3" else None
    for killed_at in itertools.count(0, 7 if root else 1):
        store, steps = (
            fill(path := f"{root}/{killed_at}" if root else tmp_path / str(killed_at), model),
            itertools.count(),
        )

        def mortal(step, steps=steps, killed_at=killed_at):
            def take(*arguments):
                if next(steps) >= killed_at:
                    raise Killed
                return step(*arguments)

            return take

        with pytest.MonkeyPatch.context() as patch:
            for name in ("put", "move", "delete"):
                patch.setattr(type(store), name, mortal(getattr(type(store), name)))
            try:
                compact(path, erase=True, today=TODAY)
                break
            except Killed:
                pass
        mirror(store, copy := tmp_path / f"copy{killed_at}")
        assert np.allclose(totals(copy), expected)
        compact(path, erase=True, today=TODAY)
        assert ids(store) == STANDING and not store.list(compaction.STAGED)
    assert killed_at > 30 and ids(store) == STANDING


def test_a_file_that_a_late_sink_shows_again_counts_once_and_is_merged_away(model, tmp_path):
    store = fill(tmp_path, model)
    before, content = ids(store), store.get(name := min(store.list(DAYS[0])))
    compact(tmp_path, today=TODAY)
    store.put(name, content)
    assert totals(tmp_path)[0][0] == 32 and compact(tmp_path, today=TODAY).days == 1 and ids(store) == before


@pytest.mark.parametrize("step", ["put", "move"])
def test_of_two_runs_at_once_the_overtaken_one_brings_back_nothing(model, tmp_path, monkeypatch, step):
    store, real = fill(tmp_path, model), getattr(DiskStore, step)

    def overtaken(*arguments):
        monkeypatch.undo()
        compact(tmp_path, erase=True, today=TODAY)
        real(*arguments)

    monkeypatch.setattr(DiskStore, step, overtaken)
    with pytest.raises(UserError, match="one compact at a time"):
        compact(tmp_path, today=TODAY)
    assert ids(store) == STANDING


@pytest.mark.parametrize("moment", ["open_scored", "keep_latest", "sum_groups", "find_unscored"])
def test_aggregate_is_right_if_a_purge_runs_while_it_reads(model, tmp_path, monkeypatch, moment):
    fill(tmp_path, model)
    expected, real = aggregate(tmp_path).table.to_pylist(), getattr(aggregation, moment)
    monkeypatch.setattr(aggregation, moment, lambda *given: (compact(tmp_path, erase=True), real(*given))[1])
    assert aggregate(tmp_path).table.to_pylist() == list(map(pytest.approx, expected))


def test_aggregate_is_right_if_a_purge_runs_while_it_downloads(model, s3, cli, monkeypatch):
    fill(s3, model)
    real, downloads = S3Store.download, itertools.count()

    def download(*arguments):
        if next(downloads) == 5:
            assert compact(s3, erase=True).erased_reports == 4
        real(*arguments)

    monkeypatch.setattr(S3Store.__base__, "download", download)
    monkeypatch.setattr("calibrant.tables.remote.DOWNLOADS", 1)
    assert "assume" not in cli("aggregate", s3, "--out", "rates.parquet").err
    assert pq.read_table("rates.parquet")["reports"][0].as_py() == 32


def test_a_deletion_stays_while_a_file_of_the_users_own_holds_its_report(model, tmp_path, cli):
    store = fill(tmp_path / "sink", model)
    store.move(min(store.list(DAYS[0])), "history/old.parquet")
    assert "such as history/old.parquet" in cli("compact", "sink", "--purge").err
    assert totals(tmp_path / "sink")[0][0] == 32


def test_the_cards_are_found_from_above_the_sinks_folder_and_from_inside_it(model, tmp_path, cli, s3):
    for root in (tmp_path / "all", s3):
        name = min(fill(f"{root}/sink" if root == s3 else root / "sink", model).list(DAYS[0]))
        for path in (root, f"{root}/sink/{DAYS[0]}", f"{root}/sink/{name}"):
            assert "assume" not in cli("aggregate", path, "--out", "rates.csv").err


def test_a_listing_that_a_merge_has_torn_is_not_trusted():
    listings = iter([["a", "b"], ["b"], ["merged"], ["merged", "c"]])
    assert whole_listing(lambda: next(listings)) == ["c", "merged"]


def test_a_file_has_no_card_and_still_gives_its_weighted_totals_elsewhere(encoder, tmp_path):
    schema = Schema(columns=Columns(keep=["site"], weight="share"), variables=SCHEMA.variables)
    table = synthetic_reports(600, 1).append_column("share", [np.arange(600) % 7 + 1])
    model = calibrant.load(tiny.write_bundle(tmp_path / "bundle", encoder, schema=schema, table=table))
    fill(tmp_path / "sink", model, table[:36])
    file = max((tmp_path / "sink").glob("*/*.parquet"))
    scored, copy = model.score(table[32:36]), shutil.copy(file, tmp_path / "copy.parquet")
    assert len(str(pq.read_metadata(file).metadata)) < 200 and "assume" not in " ".join(aggregate(file).notes)
    expected = scored["rollover_calibrated_prob"].to_numpy() @ scored["share"].to_numpy()
    assert [totals(each)[0] for each in (file, copy)] == [(4, pytest.approx(expected))] * 2
    with pytest.raises(UserError, match="--bundle"):
        aggregate(copy, FileSource(tmp_path / "bundle.parquet"))


def test_a_folder_whose_reports_are_all_deleted_has_no_rates(model, tmp_path, cli):
    fill(tmp_path / "sink", model, REPORTS[:4])
    for _ in range(2):
        cli("aggregate", "sink", "--by", "month", "--sum", "site", "--out", "rates.parquet", "--plot", "t.svg")
        assert len(pq.read_table("rates.parquet")) == 0
        cli("compact", "sink", "--purge")


def scored_with(model, rows, **columns):
    """Those reports, as a bundle with other kept columns would give them."""
    table = model.score(REPORTS[rows], raw=True).drop_columns("site")
    for name, cells in columns.items():
        table = table.add_column(2, name, [cells])
    return table


def write_days(path, model, *tables):
    keep_card(store := DiskStore(path), model.card)
    for at, table in enumerate(tables):
        store.put(f"{DAYS[0]}/{'a' * 12}-0-{at:012d}.parquet", file_content(table, {model.card.bundle: None}))
    return store


def sums_by_site(path, **options):
    rows = aggregation.aggregate(FileSource(path), ["site"], amount="cost", **options).table.to_pylist()
    return {row["site"]: (row["reports"], row["scored_sum"]) for row in rows if row["variable"] == "rollover"}


@pytest.mark.parametrize("order", [1, -1])
def test_a_kept_column_keeps_its_values_when_a_swap_changes_its_type_or_its_case(model, tmp_path, order):
    tables = [
        scored_with(model, slice(0, 2), site=[7, 7], cost=[100, 100]),
        scored_with(model, slice(2, 4), site=[7.0, 1.5], cost=[0.125, 1.125]),
        scored_with(model, slice(4, 6), Site=["007", "7"], Cost=["0,40 €", "1.000,00 €"]),
        scored_with(model, slice(6, 7), site=[TODAY], cost=[2]),
    ]
    write_days(tmp_path, model, *tables[::order])
    for _ in range(2):
        assert sums_by_site(tmp_path) == {"007": (1, 0.4), "1.5": (1, 1.125), str(TODAY): (1, 2), "7": (4, 1200.125)}
        compact(tmp_path, today=TODAY)
    write_days(tmp_path / "no text", model, tables[0], tables[3])
    assert sums_by_site(tmp_path / "no text") == {"7": (2, 200), str(TODAY): (1, 2)}


def test_a_row_that_was_put_right_or_deleted_stops_nothing(model, tmp_path):
    faulty = scored_with(model, slice(0, 2), site=[1, 1], cost=["TBD", "€5"], w=[None, 1.0])
    write_days(tmp_path, model, faulty)
    with pytest.raises(UserError, match="'TBD'"):
        sums_by_site(tmp_path)
    mended = scored_with(model, slice(0, 2), site=[1, 1], cost=["$100", None], w=[1.0, None])
    moves = [scored_with(model, slice(0, 1), site=[2], cost=["$100"], w=pa.array([w], pa.float64())) for w in (5, None)]
    moves = [with_status(each, "placeholder") for each in moves]
    write_days(tmp_path, model, faulty, mended[:1], with_status(mended[1:], "deleted"), *moves)
    assert sums_by_site(tmp_path, weight="w") == {2: (1, 500)}


def test_a_bundle_without_versions_amends_and_brings_back_what_one_with_versions_scored(model, tmp_path):
    first = scored_with(model, slice(0, 3), site=[1] * 3, cost=[1] * 3, report_version=[3.0] * 3)
    gone = with_status(scored_with(model, slice(1, 3), site=[1] * 2, cost=[1] * 2), "deleted")
    store = write_days(tmp_path, model, first, gone, scored_with(model, slice(0, 2), site=[2] * 2, cost=[1] * 2))
    for _ in range(3):
        assert sums_by_site(tmp_path) == {2: (2, 2)}
        compact(tmp_path, erase=True, today=TODAY)
    assert ids(store) == REPORTS["id"].take([0, 0, 1]).to_pylist()


def test_a_label_may_be_a_class_of_either_bundle(model, encoder, tmp_path):
    old = SCHEMA.variables["collision"].classes
    variable = Variable(kind="choice", classes=(*old[1:], "new"))
    table = synthetic_reports(900, 1)
    renamed = ["new" if each == old[0] else each for each in table["collision"].to_pylist()]
    table = table.drop_columns("collision").append_column("collision", [renamed])
    schema = Schema(variables={"collision": variable})
    other = calibrant.load(tiny.write_bundle(tmp_path / "other", encoder, schema=schema, table=table))
    store = write_days(tmp_path / "sink", model, model.score(REPORTS[:18], raw=True))
    keep_card(store, other.card)
    store.put(f"{DAYS[1]}/later.parquet", file_content(other.score(REPORTS[18:], raw=True), {other.card.bundle: None}))
    labels = pa.table({"id": REPORTS["id"], "collision": [old[0]] * 18 + ["new"] * 18})
    notes = aggregate(tmp_path / "sink", FileSource(tiny.save(labels, tmp_path / "labels.csv"))).notes
    assert "36 of 36 labelled reports match" in " ".join(notes)


def test_the_manuals_commands_run(model, tmp_path, cli):
    store, manual = fill(tmp_path / "parquet", model), (Path(__file__).parents[2] / "docs" / "storage.md").read_text()
    said = [cli(*command.split()).err for command in re.findall(r"^calibrant (compact .*)", manual, re.M)]
    assert "9 files of 3 days into 3" in said[0] and "rows of 4 deleted" in said[1] and ids(store) == STANDING


def test_compact_names_a_folder_that_is_no_sinks_and_a_damaged_file(model, tmp_path, cli):
    assert f"nowhere has no {LEDGER}" in cli("compact", "nowhere", status=2).err
    store = fill(tmp_path / "sink", model)
    store.put(name := min(store.list(DAYS[0])), b"PAR1")
    assert f"{name} is not a whole Parquet file" in cli("compact", "sink", status=2).err
    assert len(store.list(DAYS[0])) == 3
