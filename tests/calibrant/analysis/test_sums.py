"""aggregate --sum."""

import csv
from pathlib import Path

import pyarrow as pa
import pytest

from calibrant.analysis.aggregation.aggregate import SUMS, aggregate
from calibrant.tables.source import FileSource
from calibrant_models.errors import UserError
from tests.support.tiny import save

COSTS = [1200.5, None, -300, 920_000, 40, 0]


def scored(path, costs=COSTS, **columns):
    table = {
        "id": list("abcdef"),
        "site": [1, 1, 1, 1, 2, 2],
        "cost": costs,
        "bundle": ["b1"] * 6,
        "scored_at": ["2021-03-01T00:00:00Z"] * 6,
        "status": ["ok", "ok", "ok", "empty", "ok", "ok"],
        "fall_calibrated_prob": [0.5, 0.9, 0.1, None, 0.25, 0.75],
    }
    table = pa.table(table | columns)
    times = table["scored_at"].cast(pa.timestamp("us", "UTC"))
    return FileSource(save(table.set_column(4, "scored_at", times), path))


def sums(source, **options):
    return aggregate(source, ["site"], amount="Cost", **options).table.to_pylist()


@pytest.mark.parametrize("suffix", [".parquet", ".csv", ".jsonl", ".xlsx"])
@pytest.mark.parametrize(
    "costs",
    [
        COSTS,
        ["$1,200.50", "", "($300.00)", "$920,000", " $ 40 ", "$ -"],
        ["1.200,50 €", "NA", "300- €", "920.000 €", "40", "0"],
        ["USD 1200.50", ".", "-USD 300", "USD 920000", "USD 40", "0"],
    ],
    ids=["numbers", "dollars", "euros", "codes"],
)
def test_a_total_comes_with_what_is_unscored_and_blank(costs, suffix, tmp_path):
    first, second = sums(scored(tmp_path / f"a{suffix}", costs))
    figures = ("expected_sum", "scored_sum", "unscored_sum", "blank_amounts", "expected_count")
    assert [first[name] for name in figures] == pytest.approx([600.25 - 30, 900.5, 920_000, 1, 1.5])
    assert [second[name] for name in figures] == pytest.approx([10, 40, 0, 0, 1])
    assert -300 <= first["sum_low"] < 0 and 1000 < first["sum_high"] <= 1200.5


def test_amounts_go_with_sampling_weights_and_labels(tmp_path):
    source = scored(tmp_path / "a.parquet", pw=[2, 1, 10, 3, 1, 1])
    first, _ = sums(source, weight="pw")
    assert (first["expected_sum"], first["unscored_sum"]) == pytest.approx((1200.5 - 300, 3 * 920_000))
    (labels := tmp_path / "labels.csv").write_text("id,fall\na,yes\nc,no\nd,yes\n")
    first, _ = sums(source, weight="pw", labels=FileSource(labels))
    assert [first[name] for name in SUMS] == [2401] * 3 and first["labels"] == 2


def test_equal_amounts_give_the_counts_times_that_amount(tmp_path):
    for row in sums(scored(tmp_path / "a.parquet", [7] * 6)):
        counts = [7 * row[name] for name in ("expected_count", "count_low", "count_high")]
        assert [row[name] for name in SUMS] == pytest.approx(counts)


@pytest.mark.parametrize(
    ("costs", "named"),
    [
        (["1", "pending", "3", "4", "5", "6"], "the report 'b', column 'Cost': 'pending' is not a number"),
        (["$1", "€2", "3", "4", "5", "6"], "amounts in [$], €"),
        (["1.200 €", "950 €", "3", "4", "5", "6"], "--decimal"),
        (["1.2 MIL", "2", "3", "4", "5", "6"], "is not a number"),
        (["1,200", "2", "3", "4", "5", "6"], "--decimal"),
        ([1, float("inf"), 3, 4, 5, 6], "the report 'b' has an infinite amount"),
    ],
)
def test_an_amount_that_cannot_be_read_is_named(costs, named, tmp_path):
    with pytest.raises(UserError, match=named):
        sums(scored(tmp_path / "a.parquet", costs))


def test_the_weights_are_not_multiplied_by_themselves(tmp_path):
    with pytest.raises(UserError, match="--unweighted"):
        sums(scored(tmp_path / "a.parquet", [1] * 6), weight="cost")


def test_a_group_that_is_over_a_twentieth_unscored_is_named_in_the_terminal_and_on_the_plot(cli, page, tmp_path):
    def run(unscored, *options):
        rows = [
            f"{n},{n // 100},{cost},b1,2021-03-01,{'empty,' if n in unscored else 'ok,0.3'}\n"
            for n, cost in enumerate([920_000, *[100] * 198, -920_000])
        ]
        Path("a.csv").write_text("id,site,cost,bundle,scored_at,status,fall_calibrated_prob\n" + "".join(rows))
        said = cli("aggregate", "a.csv", "--by", "site", "--out", "r.csv", "--plot", "t.html", *options).err
        page.goto((tmp_path / "t.html").as_uri())
        return said, page.inner_text("p")

    assert not any("unscored" in words for words in (*run({0}), *run({1, 2, 3, 4, 5}, "--sum", "cost")))
    assert all("site 1 (6 of 100 reports)" in words for words in run(range(100, 106)))
    assert all("site 1 (100 of 100 reports)" in words for words in run(range(100, 200)))
    assert all(
        "in 2 of 2 groups: site 0 (1 of 100 reports, with 920,000 or 99% of cost)" in w
        for w in run({0, 199}, "--sum", "cost")
    )
    assert page.inner_text("h1") == "Expected sums of cost by site" and "orange diamonds" in page.inner_text("p")
    assert [row["unscored_sum"] for row in csv.DictReader(Path("r.csv").read_text().splitlines())] == [
        "920000.0",
        "-920000.0",
    ]
