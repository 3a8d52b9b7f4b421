"""What the manual shows must work."""

import doctest
import os
import re
import signal
import subprocess
import sys
import tomllib
from contextlib import suppress
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from packaging.requirements import Requirement

from calibrant.demo.stage import write_synthetic_tables
from calibrant_models.calibration import estimator, metrics
from calibrant_models.drift import detectors
from calibrant_models.policy import read_policy
from calibrant_models.schema import DEFAULT_ENCODER, Schema
from calibrant_stream.config import Config
from calibrant_stream.local.broker import free_port
from tests.support.rig import Rig, narrative, reports

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("README*.md"), *(ROOT / "docs").glob("*.md")]


def blocks(language, pages=PAGES):
    return [block for page in pages for block in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)]


def stand_in_for_the_demo(folder, encoder):
    """Its two tables, and the tiny encoder in a folder that has the default one's name."""
    (folder / DEFAULT_ENCODER).parent.mkdir()
    (folder / DEFAULT_ENCODER).symlink_to(encoder)
    write_synthetic_tables(folder / "calibrant-demo")


def run_commands(pages, folder):
    """As written, but for the ports."""
    ports = {name: free_port() for name in ("kafka", "monitor", "serve")}
    script = "".join(blocks("sh", [ROOT / "docs" / f"{page}.md" for page in pages]))
    for usual, own in (
        (":9312", f":{ports['monitor']}"),
        ("9313", ports["serve"]),
        ("broker &", f"broker --port {ports['kafka']} &"),
    ):
        script = script.replace(usual, str(own))
    settings = {
        "CALIBRANT_KAFKA__BOOTSTRAP": f"127.0.0.1:{ports['kafka']}",
        "CALIBRANT_MONITOR__PORT": str(ports["monitor"]),
    }
    settings["LOKY_MAX_CPU_COUNT"] = "1"  # beside other tests, more threads only wait for each other
    environment = os.environ | settings | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    shell = subprocess.Popen(["bash", "-ec", script], cwd=folder, env=environment, start_new_session=True)
    try:
        assert shell.wait(550) == 0
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGTERM)


def test_the_walkthrough_goes_from_no_labels_to_a_running_service(encoder, tmp_path):
    stand_in_for_the_demo(tmp_path, encoder)
    run_commands(["walkthrough"], tmp_path)
    assert len(pq.read_table(tmp_path / "parquet")) == 4000 and (tmp_path / "taught2").exists()
    assert "The teacher beside the bundle" in (tmp_path / "taught" / "report.html").read_text()


def test_the_task_pages_commands_run(encoder, tmp_path):
    stand_in_for_the_demo(tmp_path, encoder)
    run_commands(["training", "scoring", "judging", "rates", "improving", "serve"], tmp_path)
    assert len(pq.read_table(tmp_path / "scored.parquet")) == 4000
    assert all((tmp_path / name).exists() for name in ("trend.html", "bundle2", "sheet.xlsx", "first-sheet.csv"))


def test_the_python_examples_and_the_consumer_run(broker, bundle, encoder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bundle").symlink_to(bundle)
    stand_in_for_the_demo(tmp_path, encoder)
    (tmp_path / "policy.toml").write_text("[rollover]\nfalse_positive_cost = 1\nfalse_negative_cost = 9")
    with Rig(broker, tmp_path, bundle) as rig:
        rig.start("sink")
        rig.ready(rig.start("scorer"))
        rig.send("narratives", [narrative(report) | {"site": 1} for report in reports(100)])
        rig.wait(lambda: rig.rows() == 100)
        command = [
            sys.executable,
            ROOT / "examples" / "consumer.py",
            broker.bootstrap,
            rig.config.kafka.topic("calibrated"),
        ]
        expected = rig.parquet()["rollover_calibrated_prob"].to_numpy().sum()
        assert subprocess.check_output(command, text=True) == f"site 1: {expected:.1f} rollovers expected\n"
    examples = blocks("python", [page for page in PAGES if page.stem != "backfills"])  # which have a test of their own
    assert len(examples) >= 5
    for example in examples:
        exec(example, {})


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("module", [estimator, metrics, detectors])
def test_the_docstrings_examples_hold(module):
    results = doctest.testmod(module)
    assert results.attempted and not results.failed


def test_the_references_files_are_valid_and_show_the_real_defaults(tmp_path):
    schema, policy, config = blocks("toml", [ROOT / "docs" / "reference.md"])
    (tmp_path / "policy.toml").write_text(policy)
    assert len(read_policy(tmp_path / "policy.toml", Schema.model_validate(tomllib.loads(schema))).root) == 3
    assert Config(**tomllib.loads(config)).model_dump() == Config(bundle="bundle").model_dump()
    assert Config(**tomllib.loads((ROOT / "docker" / "calibrant.toml").read_text())).sink.path == Path("/data/parquet")


@pytest.mark.parametrize("page", ["cluster", "formats", "lifecycle", "storage", "teacher"])
def test_the_platform_pages_configs_are_valid(page, monkeypatch):
    monkeypatch.setenv("CALIBRANT_KAFKA__PASSWORD", "secret")
    found = list(map(tomllib.loads, blocks("toml", [ROOT / "docs" / f"{page}.md"])))
    assert found and all((Schema if page == "teacher" else Config)(**each) for each in found)


def test_every_extra_is_pinned():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    pinned = {line.split("==")[0] for line in (ROOT / "constraints.txt").read_text().splitlines()}
    assert {Requirement(each).name for own in extras.values() for each in own} <= pinned


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        heading = rf"^#+ {anchor.replace('-', '[ -]')}$"
        assert not anchor or re.search(heading, path.read_text().replace("'", "").replace(".", ""), re.M | re.I)
