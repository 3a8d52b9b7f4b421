import re

import numpy as np
import pyarrow as pa

from calibrant.analysis.aggregation.aggregate import Aggregate
from calibrant.analysis.aggregation.unscored import Unscored
from calibrant.demo.synthetic import synthetic_reports
from calibrant.reports.trend import write_trend
from calibrant_models.schema import Schema, Variable
from tests.support import tiny

HOSTILE = "<script>alert(1)</script>[/b]$x^$"
CLASSES = (HOSTILE, *(f"はさまれ、巻き込まれ（その{n}）" for n in range(20)))


def test_a_table_too_small_to_judge_gets_no_green_verdict(cli, bundle, page, tmp_path):
    for rows, too_few in ((20, True), (1000, False)):
        done = cli("evaluate", bundle, tiny.save(synthetic_reports(rows, 3), tmp_path / "a.csv"), "--html", "r.html")
        page.goto((tmp_path / "r.html").as_uri())
        assert page.locator("#verdicts").get_by_text("too few labels to tell").count() == 5 * too_few
        assert (page.locator("#verdicts .good").count() == 0) == too_few
        assert ("too few labels to tell" in done.out) == too_few


def test_twenty_variables_and_21_japanese_classes_read_well_and_stay_text(cli, encoder, page, tmp_path):
    table, rng = synthetic_reports(600, 1), np.random.default_rng(0)
    table = table.append_column("事故の型", pa.array(rng.choice(CLASSES, 600))).append_column(
        "group", pa.array([HOSTILE] * 600)
    )
    variables = {f"転倒 {n}": Variable(kind="binary", column="rollover", description=HOSTILE) for n in range(18)}
    variables |= {
        HOSTILE: Variable(kind="binary", column="speeding"),
        "事故の型": Variable(kind="choice", classes=CLASSES),
    }
    bundle = tiny.write_bundle(tmp_path / "bundle", encoder, schema=Schema(variables=variables), table=table)
    assert HOSTILE in cli("evaluate", bundle, "bundle.parquet", "--by", "group", "--html", "report.html").out
    page.goto((tmp_path / "report.html").as_uri())
    assert [each.rsplit(": ", 1)[0] for each in page.locator("section h2").all_inner_texts()] == list(variables)
    assert page.locator("svg[role=img][aria-label]").count() == page.locator("svg").count() == 19 * 3 + 2
    assert all(name in page.inner_text("#v20") for name in CLASSES)
    assert (page.locator("script").count(), page.dialogs, len(page.fetched)) == (0, [], 1)
    for width in (1100, 390):
        page.set_viewport_size({"width": width, "height": 900})
        assert page.evaluate("document.documentElement.scrollWidth") <= width

    cli("score", bundle, "bundle.parquet", "--out", "scored.csv")
    cli("aggregate", "scored.csv", "--out", "rates.csv", "--plot", "trend.html")
    page.goto((tmp_path / "trend.html").as_uri())
    assert f"事故の型: {HOSTILE}" in page.locator("figcaption").all_inner_texts() and page.dialogs == []


def test_the_verdict_the_cut_off_and_the_worst_group_show_on_a_phone_and_in_print(cli, bundle, page, tmp_path):
    table = synthetic_reports(3000, 3)
    sites = np.array([2, 10, 100])[np.arange(3000) % 3]
    rolled = np.where(sites == 10, np.arange(3000) % 2 == 0, table["rollover"])
    table = table.drop_columns(["site", "rollover"]).append_column("site", [sites]).append_column("rollover", [rolled])
    (tmp_path / "policy.toml").write_text("[rollover]\nfalse_positive_cost = 1\nfalse_negative_cost = 9")
    cli(
        "evaluate",
        bundle,
        tiny.save(table, tmp_path / "a.csv"),
        "--by",
        "site",
        "--policy",
        "policy.toml",
        "--html",
        "r.html",
    )
    page.goto((tmp_path / "r.html").as_uri())
    assert re.search(
        r"from a\.csv, on \d{4}-.*Miscalibrated: rollover.*namely 10. The worst is 10: over \d{3} labels, rollover",
        page.inner_text("body"),
        re.S,
    )
    assert (
        "from 0.10 to 1.00" in page.inner_text("#v1")
        and "your policy: 0.10" in page.locator("#v1 svg text").all_text_contents()
    )
    for media, width in (("screen", 1100), ("screen", 390), ("print", 718)):
        page.emulate_media(media=media)
        page.set_viewport_size({"width": width, "height": 900})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.locator("#verdicts td.bad").first.is_visible()
        assert page.locator("#groups td:first-child:visible").all_inner_texts()[0] == "10"
    assert page.locator("#groups td:nth-child(2)").all_inner_texts() == ["off", "within luck", "within luck"]
    assert sum(int(n.replace(",", "")) for n in page.locator("#groups td:nth-child(4)").all_inner_texts()) > 2980
    assert page.locator("h2, h3").get_by_text("By site").count() == 1
    assert "Not advised until" in page.inner_text("#v1") and "Accept" not in page.inner_text("#v1")
    assert "Accept" in page.locator("section", has=page.locator("h2 .good")).first.inner_text()


def test_groups_with_a_few_labels_each_get_no_green_verdict(cli, bundle, page, tmp_path):
    table = tiny.save(synthetic_reports(5, 3), tmp_path / "a.csv")
    said = cli("evaluate", bundle, table, "--by", "site", "--html", "r.html").out
    page.goto((tmp_path / "r.html").as_uri())
    assert "too few labels to judge any site" in said and "too few labels" in page.inner_text(".banner.plain")
    assert set(page.locator("#groups td:nth-child(2)").all_inner_texts()) == {"too few labels"}
    table = synthetic_reports(1000, 3)
    table = table.drop_columns("rollover").append_column(
        "rollover", [table["rollover"].to_pylist()[:10] + [None] * 990]
    )
    cli("evaluate", bundle, tiny.save(table, tmp_path / "a.csv"), "--by", "site", "--html", "r.html")
    page.goto((tmp_path / "r.html").as_uri())
    assert "No site has enough labels of rollover" in page.inner_text(".banner.plain")
    assert set(page.locator("#groups td:nth-child(2)").all_inner_texts()) == {"within luck"}


def test_a_vague_variable_gets_one_piece_of_advice_and_a_class_that_is_off_is_named(cli, encoder, page, tmp_path):
    def drawn(seed, rates):
        rng, table = np.random.default_rng(seed), synthetic_reports(3000, seed)
        return table.append_column("coin", [rng.random(3000) < 0.04]).append_column(
            "die", [rng.choice(["one", "two", "three"], 3000, p=rates)]
        )

    variables = {"coin": Variable(kind="binary"), "die": Variable(kind="choice", classes=("one", "two", "three"))}
    made = tiny.write_bundle(
        tmp_path / "b", encoder, schema=Schema(variables=variables), table=drawn(1, [0.6, 0.3, 0.1])
    )
    said = cli("evaluate", made, tiny.save(drawn(2, [0.6, 0.1, 0.3]), tmp_path / "a.csv"), "--html", "r.html").out
    assert re.search(r"die +miscalibrated, in two, three", said) and re.search(r"coin +not advised", said)
    page.goto((tmp_path / "r.html").as_uri())
    assert "honest but vague" in page.inner_text("#v1 h2") and "Accept" not in page.inner_text("#v1")


def test_a_trend_has_a_scale_explains_its_marks_and_says_when_nothing_is_scored(cli, bundle, page, tmp_path):
    table = synthetic_reports(900, 3)
    cli("score", bundle, tiny.save(table, tmp_path / "a.csv"), "--out", "s.parquet")
    for by in (["month"], ["site", "month"], ["site"], ["year"]):
        cli("aggregate", "s.parquet", "--by", *by, "--out", "r.csv", "--plot", "t.html")
        page.goto((tmp_path / "t.html").as_uri())
        texts = page.locator("svg").first.locator("text").all_text_contents()
        assert len({text for text in texts if text.endswith("%")}) >= 3 and any("n = " in text for text in texts)
        assert "pale bar is a 90% interval" in page.inner_text("p") and "n is how many" in page.inner_text("p")
    cli("score", bundle, tiny.save(table.set_column(3, "text", [[""] * 900]), tmp_path / "b.csv"), "--out", "s.parquet")
    for name in ("t.html", "t.svg"):
        cli("aggregate", "s.parquet", "--by", "month", "--out", "r.csv", "--plot", name)
        assert "No report has a score" in (tmp_path / name).read_text()


def test_a_trend_keeps_its_missing_months_its_text_size_and_says_whose_rates_they_are(cli, bundle, page, tmp_path):
    table = synthetic_reports(900, 3)
    cli(
        "score",
        bundle,
        tiny.save(pa.concat_tables([table[:250], table[650:]]), tmp_path / "a.csv"),
        "--out",
        "s.parquet",
    )
    page.set_viewport_size({"width": 390, "height": 900})
    for options, words in (((), "the model's estimates"), (("--labels", "a.csv"), "are corrected by labels")):
        cli("aggregate", "s.parquet", "--by", "site", "month", "--out", "r.csv", "--plot", "t.html", *options)
        page.goto((tmp_path / "t.html").as_uri())
        assert words in page.inner_text("p")
    texts = page.locator("svg").first.locator("text")
    assert {"2025-09", "2025-10", "2025-11", "site 1", "site 5"} <= {text.strip() for text in texts.all_text_contents()}
    assert min(each.bounding_box()["height"] for each in texts.all()) >= 11


def test_periods_that_make_no_time_axis_are_drawn_as_groups(tmp_path):
    for years in (["2010-11", "2011-12"], [2021, 9999]):
        row = {
            "variable": "v",
            "class": None,
            "reports": 9,
            "rate": 0.2,
            "rate_low": 0.1,
            "rate_high": 0.3,
            "labels": 0,
            "bundles": "a",
        }
        table = pa.Table.from_pylist([row | {"year": year} for year in years])
        write_trend(tmp_path / "t.svg", Aggregate(table, [], None, Unscored([False] * 2, None)), ["year"])
        assert all(f"year {year}" in (tmp_path / "t.svg").read_text() for year in years)
