import numpy as np
import pyarrow as pa

from calibrant.demo.synthetic import synthetic_reports
from calibrant_models.schema import Schema, Variable
from tests.support import tiny

HOSTILE = "<script>alert(1)</script>[/b]$x^$"
CLASSES = (HOSTILE, *(f"はさまれ、巻き込まれ（その{n}）" for n in range(20)))


def test_a_table_too_small_to_judge_gets_no_green_verdict(cli, bundle, page, tmp_path):
    for rows, too_few in ((20, True), (1000, False)):
        done = cli("evaluate", bundle, tiny.save(synthetic_reports(rows, 3), tmp_path / "a.csv"), "--html", "r.html")
        page.goto((tmp_path / "r.html").as_uri())
        assert page.get_by_text("too few labels to tell").count() == 5 * too_few
        assert (page.locator(".good").count() == 0) == too_few
        assert ("too few labels to tell" in " ".join(done.err.split())) == too_few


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
    assert page.locator("h2").all_inner_texts() == list(variables) and page.locator("svg").count() == 19 * 3 + 2
    assert all(name in page.inner_text("#v20") for name in CLASSES)
    assert (page.locator("script").count(), page.dialogs, len(page.fetched)) == (0, [], 1)
    for width in (1100, 480):
        page.set_viewport_size({"width": width, "height": 900})
        assert page.evaluate("document.documentElement.scrollWidth") <= width

    cli("score", bundle, "bundle.parquet", "--out", "scored.csv")
    cli("aggregate", "scored.csv", "--out", "rates.csv", "--plot", "trend.html")
    page.goto((tmp_path / "trend.html").as_uri())
    assert f"事故の型 = {HOSTILE}" in page.locator("svg text").all_text_contents() and page.dialogs == []
