import csv
from datetime import timedelta

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import calibrant
from calibrant.analysis.aggregation.aggregate import aggregate
from calibrant.analysis.scoring import score_file
from calibrant.demo.synthetic import synthetic_reports
from calibrant.tables.source import FileSource
from calibrant_models.errors import UserError
from tests.support.coverage import TRUTHS, aggregate_coverage
from tests.support.tiny import save, write_bundle

REPORTS = synthetic_reports(3000, 6, winter=True)


def replaced(table, name, values):
    return table.set_column(table.column_names.index(name), name, pa.array(values, table[name].type))


def rows_of(result, variable, outcome=None):
    return [row for row in result.table.to_pylist() if (row["variable"], row["class"]) == (variable, outcome)]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    texts = ["", *REPORTS["text"].to_pylist()[1:]]
    return FileSource(save(replaced(REPORTS, "text", texts), tmp_path_factory.mktemp("aggregate") / "reports.parquet"))


@pytest.fixture(scope="module")
def scored(model, source):
    score_file(model, source, path := source.path.with_name("scored[1].parquet"))
    return path


def test_counts_are_sums_of_probabilities_and_unscored_reports_stand_apart(scored):
    table, result = pq.read_table(scored).flatten(), aggregate(FileSource(scored), ["Site", "year"])
    for variable, outcome, column in [
        ("rollover", None, "rollover_calibrated_prob"),
        ("injury", "minor", "injury_calibrated_prob.minor"),
    ]:
        rows = rows_of(result, variable, outcome)
        assert [(row["Site"], row["year"]) for row in rows] == [
            (site, year) for site in range(1, 6) for year in (2025, 2026)
        ]
        for row in rows:
            own = table.filter((pc.field("site") == row["Site"]) & (pc.year(pc.field("time")) == row["year"]))
            p = own[column].drop_null().to_numpy()
            assert (row["expected_count"], row["rate"], row["reports"]) == pytest.approx((p.sum(), p.mean(), len(p)))
            assert row["count_high"] - row["expected_count"] > 1.645 * np.sqrt((p * (1 - p)).sum())
        assert sum(row["unscored"] for row in rows) == 1


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".xlsx"])
def test_every_format_gives_the_same_figures(model, source, scored, suffix, tmp_path):
    score_file(model, source, path := tmp_path / f"scored{suffix}")
    found, expected = (aggregate(FileSource(each), ["site", "month"]) for each in (path, scored))
    assert found.notes == [] and found.table.to_pylist() == [pytest.approx(row) for row in expected.table.to_pylist()]


def test_a_scored_file_that_was_saved_again_gives_the_same_figures(model, source, scored, tmp_path):
    score_file(model, source, path := tmp_path / "scored.csv")
    header, *rows = csv.reader(path.read_text().splitlines())
    for row in rows[::2]:
        row[header.index("site")] += ".0"
        row[header.index("status")] = row[header.index("status")].upper()
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([[name.replace("_", " ").title() for name in header], *rows, ["Total", 1.5]])
    found, expected = (aggregate(FileSource(each), ["site"], source).table.to_pylist() for each in (path, scored))
    assert found == [pytest.approx(row) for row in expected] and type(found[0]["site"]) is int


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
@pytest.mark.parametrize(("column", "value"), [("status", "fine"), ("status", None), ("bundle", None), ("id", None)])
def test_a_report_with_a_damaged_field_is_refused_and_not_left_out(scored, column, value, suffix, tmp_path):
    table = pq.read_table(scored)[:5]
    damaged = replaced(table, column, [*table[column].to_pylist()[:4], value])
    with pytest.raises(UserError, match=column):
        aggregate(FileSource(save(damaged, tmp_path / f"scored{suffix}")), [])


def test_a_report_scored_twice_counts_once_as_its_later_self_and_the_new_bundle_shows(scored, tmp_path):
    first = pq.read_table(scored)
    again = replaced(replaced(first.slice(1000), "rollover_calibrated_prob", [0.5] * 2000), "bundle", ["newer"] * 2000)
    again = replaced(again, "scored_at", [time + timedelta(days=1) for time in again["scored_at"].to_pylist()])
    (tmp_path / "day").mkdir()
    for name, table in {"a": again, "b": first, "day/copy": again}.items():
        pq.write_table(table, tmp_path / f"{name}.parquet")
    result = aggregate(FileSource(tmp_path), ["month"])
    december, january, february = rows_of(result, "rollover")
    assert sum(row["reports"] + row["unscored"] for row in (december, january, february)) == 3000
    assert (december["month"], december["bundles"].split()) == ("2025-12", [first["bundle"][0].as_py(), "newer"])
    assert (february["rate"], february["bundles"]) == (0.5, "newer")
    assert all(words in " ".join(result.notes) for words in ("out 4,000 of", "2 bundles", "--bundle"))


def test_labels_correct_a_drifted_rate(scored, tmp_path):
    labels = FileSource(save(REPORTS.select(["id", "icy_road"]).take(list(range(0, 3000, 5))), tmp_path / "labels.csv"))
    [plain], [corrected] = (rows_of(aggregate(FileSource(scored), [], each), "icy_road") for each in (None, labels))
    truth = np.mean(REPORTS["icy_road"].to_numpy())
    assert plain["rate_high"] < corrected["rate_low"] < truth < corrected["rate_high"] and corrected["labels"] == 599


def test_weights_scale_counts(scored, tmp_path):
    table = pq.read_table(scored)
    weights = np.arange(3000) % 7
    pq.write_table(
        table.append_column('w"; DROP', pa.array(weights, pa.float64())), path := tmp_path / "weighted.parquet"
    )
    [row] = rows_of(aggregate(FileSource(path), [], weight='w"; DROP'), "speeding")
    assert row["expected_count"] == pytest.approx(np.nansum(weights * table["speeding_calibrated_prob"].to_numpy()))


def test_mistakes_are_named(source, scored, tmp_path):
    with pytest.raises(UserError, match="no column 'county'"):
        aggregate(FileSource(scored), ["county"])
    with pytest.raises(UserError, match="calibrant score"):
        aggregate(source, [])
    pq.write_table(replaced(pq.read_table(scored), "rollover_calibrated_prob", [1.5] * 3000), tmp_path / "bad.parquet")
    with pytest.raises(UserError, match="the report '6-0"):
        aggregate(FileSource(tmp_path / "bad.parquet"), [])


def test_intervals_cover_in_simulation():
    coverage = np.mean([aggregate_coverage(truth, (1000, 10_000), sets=60) for truth in TRUTHS], axis=(0, 1))
    assert ((coverage >= 0.85) & (coverage <= 0.95)).all()


def test_a_report_that_is_not_ok_counts_for_nothing_whatever_its_cells_hold(tmp_path):
    (path := tmp_path / "a.csv").write_text(
        "id,bundle,scored_at,status,v_calibrated_prob\na,b1,2021-03-01,ok,0.1\nb,b1,2021-03-01,placeholder,0.8\n"
    )
    [row] = aggregate(FileSource(path), []).table.to_pylist()
    assert (row["reports"], row["unscored"], row["expected_count"]) == (1, 1, pytest.approx(0.1))


def test_the_limit_counts_groups_however_many_bundles_scored_them(tmp_path, monkeypatch):
    rows = "".join(f"{site}{bundle},{bundle},2021-03-01,ok,0.1,{site}\n" for site in (1, 2) for bundle in "ab")
    (path := tmp_path / "a.csv").write_text("id,bundle,scored_at,status,v_calibrated_prob,site\n" + rows)
    monkeypatch.setattr("calibrant.analysis.aggregation.sums.MOST_GROUPS", 2)
    assert len(aggregate(FileSource(path), ["site"]).table) == 2
    with pytest.raises(UserError, match="more than 2 groups"):
        aggregate(FileSource(path), ["id"])


def test_intervals_by_site_widen_by_as_much_as_sites_were_seen_to_differ(encoder, tmp_path):
    def reports(rows, seed):
        """At some sites more of the ice goes unmentioned, which no narrative can show."""
        rng, table = np.random.default_rng(seed), synthetic_reports(rows, seed)
        sites = rng.integers(40, size=rows)
        icy = table["icy_road"].to_numpy() | (rng.uniform(size=rows) < sites / 130)
        return replaced(replaced(table, "site", sites), "icy_road", icy)

    model, later = calibrant.load(write_bundle(tmp_path / "b", encoder, table=reports(4000, 1))), reports(12_000, 2)
    score_file(model, FileSource(save(later, tmp_path / "in.parquet")), tmp_path / "out.parquet")
    result = aggregate(FileSource(tmp_path / "out.parquet"), ["site"])
    for name in ("icy_road", "speeding"):
        truth = [np.mean(later[name].to_numpy()[later["site"].to_numpy() == site]) for site in range(40)]
        covered = [row["rate_low"] <= truth[row["site"]] <= row["rate_high"] for row in rows_of(result, name)]
        assert np.mean(covered) >= 0.8
    icy, speeding = (np.sqrt(model.card.group_spreads["site"][at]) for at in (2, 1))
    assert icy > 0.4 and speeding < 0.25
