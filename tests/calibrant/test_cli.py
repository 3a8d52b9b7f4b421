import json
import subprocess
import sys
import tomllib

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from calibrant import metrics
from calibrant.cli import app
from calibrant.demo.synthetic import synthetic_reports
from calibrant_models.schema import DEFAULT_ENCODER, MULTILINGUAL_ENCODER
from tests.support.tiny import save

REPORTS = synthetic_reports(1000, 50)


@pytest.fixture
def table(tmp_path):
    return save(REPORTS, tmp_path / "reports.csv")


@pytest.mark.parametrize("command", [each.callback.__name__ for each in app.registered_commands])
def test_each_commands_help_has_an_example(cli, command):
    assert f"Example: calibrant {command}" in cli(command, "--help").out


def test_help_imports_nothing_heavy():
    loaded = subprocess.check_output(
        [sys.executable, "-c", "import sys, calibrant.cli; print(*sys.modules)"], text=True
    )
    assert "typer" in loaded.split() and not set(loaded.split()) & {"numpy", "pydantic", "pyarrow", "aiokafka"}


def test_from_a_table_to_rates_with_no_hand_editing(cli, table, encoder, tmp_path):
    cli("init", table, "--out", "schema.toml")
    drafted = (tmp_path / "schema.toml").read_text()
    schema = tomllib.loads(drafted)
    assert (schema["columns"], schema["text"]) == (
        {"id": "id", "text": "text", "time": "time"},
        {"encoder": DEFAULT_ENCODER},
    )
    assert [each["kind"] for each in schema["variables"].values()] == [*["binary"] * 3, *["choice"] * 2]
    assert f"{REPORTS['speeding'].to_numpy().mean():.1%} yes" in drafted
    assert (
        "rollover"
        in cli("train", "schema.toml", table, "--frozen", "--encoder", encoder, "--out", "b", "--split-by-time").out
    )
    assert "<svg" in (tmp_path / "b" / "report.html").read_text()
    summary = cli("score", "b", table, "--out", "scored.parquet").err
    assert (
        "1,000 rows to scored.parquet: 1,000 ok, 0 empty, 0 placeholder, 0 unreadable, 0 unfamiliar; 0 truncated"
        in summary
    )
    figures = json.loads(cli("evaluate", "b", table, "--json", "-", "--by", "site").out)["variables"]["rollover"]
    p = pq.read_table(tmp_path / "scored.parquet")["rollover_calibrated_prob"]
    assert figures["ece"] == pytest.approx(metrics.ece(p[-100:], REPORTS["rollover"][-100:]), abs=0.002)
    assert sum(group["n"] for group in figures["groups"].values()) == 100  # the latest, which alone were held out
    for plot in ("trend.svg", "trend.png", "trend.html"):
        cli("aggregate", "scored.parquet", "--by", "year", "month", "--out", "rates.csv", "--plot", plot)
    assert (tmp_path / "rates.csv").read_text().splitlines()[1].startswith("2025,2025-09,")
    assert "collision: angle" in (tmp_path / "trend.svg").read_text()


def test_init_chooses_the_multilingual_encoder_past_one_percent(cli, tmp_path):
    for foreign, encoder in [(5, DEFAULT_ENCODER), (20, MULTILINGUAL_ENCODER)]:
        texts = ["车辆侧翻，驾驶人受伤。"] * foreign + ["-"] * 50 + REPORTS["text"].to_pylist()[foreign + 50 :]
        path = save(pa.table({"Case No": REPORTS["id"], "Story": texts}), tmp_path / "a.csv")
        schema = tomllib.loads(cli("init", path, "--template", "road-crash").out)
        assert (schema["text"]["encoder"], schema["columns"]) == (encoder, {"id": "Case No", "text": "Story"})
    assert "--template" in cli("init", path, status=2).err


def test_whole_numbers_with_a_point_are_the_same_group_and_no_number_is_a_class(cli, bundle, tmp_path):
    sites = pa.array([f"{site}{'.0' * (row % 2)}" for row, site in enumerate(REPORTS["site"].to_pylist())])
    table = REPORTS.drop_columns("site").append_column("site", sites).append_column("w", [["1.5E+00", "2E+03"] * 500])
    path = save(table, tmp_path / "a.csv")
    figures = json.loads(cli("evaluate", bundle, path, "--json", "-", "--by", "Site").out)
    assert list(figures["variables"]["rollover"]["groups"]) == list("12345")
    assert not {"site", "w"} & tomllib.loads(cli("init", path).out)["variables"].keys()


def test_evaluate_prices_a_policy(cli, bundle, table, tmp_path):
    (tmp_path / "policy.toml").write_text(
        "[rollover]\nfalse_positive_cost = 1\nfalse_negative_cost = 3\n[injury]\nmin_probability = 0.6"
    )
    assert (
        "flag none"
        in cli("evaluate", bundle, table, "--policy", "policy.toml", "--json", "e.json", "--html", "e.html").out
    )
    costs = json.loads((tmp_path / "e.json").read_text())["variables"]["rollover"]["costs"]
    assert costs["realised_cost"] < min(costs["cost_if_always"].values())
    assert costs["realised_cost"] == pytest.approx(costs["expected_cost"], rel=0.15)


def test_drift_alerts_on_labels_and_without_them_on_scores_only(cli, bundle, tmp_path):
    winter = pa.concat_tables([REPORTS, synthetic_reports(600, 51, winter=True)])
    odd = pa.table({"text": [f"It rolled over on its roof at {n}." for n in range(500)]})
    found = []
    for table in (winter, winter.select(["id", "text"]), odd):
        cli("drift", bundle, save(table, tmp_path / "a.csv"), "--out", "alerts.jsonl")
        found.append([json.loads(line) for line in (tmp_path / "alerts.jsonl").read_text().splitlines()])
    assert [(a["variable"], a["kind"], 1000 < a["labels"] < 1200) for a in found[0]] == [
        ("icy_road", "calibration", True)
    ]
    assert found[1] == [] and {alert["kind"] for alert in found[2]} == {"scores"}


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("score BUNDLE reports.csv --out reports.csv", "would change reports.csv"),
        ("score BUNDLE reports.csv --out link.csv", "would change reports.csv"),
        ("evaluate BUNDLE reports.csv --json BUNDLE/manifest.json", "would change"),
        ("score BUNDLE reports.csv --out out.docx", "'.docx'"),
        ("score BUNDLE reports.csv --out reports.csv/out.csv", "reports.csv"),
        ("score BUNDLE absent.csv --out out.csv", "absent.csv is not a file"),
        ("score nowhere reports.csv --out out.csv", "not a bundle"),
        ("score BUNDLE reports.csv --out out.csv --id-column case", "no column 'case'"),
        ("score BUNDLE reports.csv --out out.csv --encoding klingon", "klingon"),
        ("train absent.toml reports.csv --frozen --out b", "absent.toml"),
        ("train absent.toml reports.csv --frozen --out mine", "not just a bundle"),
        ("train absent.toml reports.csv --frozen --fast --out b", "Choose one"),
        ("demo --bundle BUNDLE", "go together"),
        ("demo --out mine", "left alone"),
        ("init --template rail", "road-crash"),
    ],
)
def test_a_users_mistake_gives_one_message_and_changes_nothing(cli, bundle, table, arguments, named, tmp_path):
    (tmp_path / "link.csv").hardlink_to(table)
    (tmp_path / "mine" / "parquet").mkdir(parents=True)
    before = table.read_bytes(), sorted(tmp_path.rglob("*"))
    [message] = [
        line
        for line in cli(*arguments.replace("BUNDLE", str(bundle)).split(), status=2).err.splitlines()
        if "Scoring with" not in line
    ]
    assert named in message and (table.read_bytes(), sorted(tmp_path.rglob("*"))) == before


def test_doctor_checks_and_times_each_backend(cli, bundle):
    lines = {line.split()[0]: line for line in cli("doctor", bundle).out.splitlines() if line.strip()}
    assert all(
        " ok " in lines[name] and "texts/s" in lines[name] for name in ("openvino", "openvino-fp32", "torch-cpu")
    )
    assert {"tensorrt", "torch-cuda"} <= lines.keys()


def test_init_takes_a_slip_among_yeses_and_noes_for_a_slip_and_train_names_it(cli, encoder, tmp_path):
    cells = {"drunk": ["Yse", "不详", *["Yes", "No"] * 99], "belt": ["yes", "no", "loose", "no"] * 50}
    save(pa.table({"text": [f"Crash number {n} on the road." for n in range(200)], **cells}), tmp_path / "a.csv")
    cli("init", "a.csv", "--out", "s.toml")
    drafted = (tmp_path / "s.toml").read_text()
    assert [each["kind"] for each in tomllib.loads(drafted)["variables"].values()] == ["binary", "choice"]
    assert "{'Yse': 1}" in drafted
    assert "'Yse'" in cli("train", "s.toml", "a.csv", "--frozen", "--encoder", encoder, "--out", "b", status=2).err


def test_init_leaves_an_edited_schema_alone(cli, tmp_path):
    command = ["init", "--template", "road-crash", "--out", "s.toml"]
    cli(*command)
    cli(*command)
    (tmp_path / "s.toml").write_text("# mine")
    assert "edits" in cli(*command, status=2).err and (tmp_path / "s.toml").read_text() == "# mine"


def test_score_tells_of_repeated_ids_and_of_texts_in_another_language(cli, bundle, tmp_path):
    (tmp_path / "a.csv").write_text("id,text\n7,It rolled over.\n8,车辆侧翻。\n7,A deer.\n")
    said = cli("score", bundle, "a.csv", "--out", "out.csv").err
    assert "'7' come again, in 1 of the rows" in said and "another language" in said


def test_aggregate_cuts_years_in_the_zone_asked_for_and_draws_no_unreadable_png(cli, tmp_path):
    (tmp_path / "a.csv").write_text(
        "id,time,bundle,scored_at,status,酒驾_calibrated_prob\na,2024-01-01T02:00:00+08:00,b1,2024-03-01,ok,0.1\n"
    )
    command = ["aggregate", "a.csv", "--by", "year", "--out", "out.jsonl"]
    assert ".svg" in cli(*command, "--plot", "a.png", status=2).err and not (tmp_path / "out.jsonl").exists()
    assert "Asia/Shanghai" in cli(*command, "--time-zone", "Mars", status=2).err
    for zone, year in (("UTC", 2023), ("Asia/Shanghai", 2024)):
        cli(*command, "--time-zone", zone)
        assert json.loads((tmp_path / "out.jsonl").read_text())["year"] == year
