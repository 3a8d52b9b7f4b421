import re
import subprocess
from pathlib import Path

import pytest

from calibrant_stream.config import ROLES
from tests.support.programs import program
from tests.support.rig import narrative, reports

ROOT = Path(__file__).parents[2]


@pytest.fixture
def promtool():
    return program("promtool", source="Debian's prometheus")


def test_counters_start_at_0_names_pass_promtool_and_the_rules_name_real_metrics(rig, promtool):
    rig.start_all()
    pages = "".join(rig.get(rig.running(role)[0], "/metrics")[1] for role in ROLES)
    counters = dict(re.findall(r"^(calibrant_\w+_total\S*) (.+)$", pages, re.M))
    assert float(counters['calibrant_scorer_records_total{outcome="dead_letter"}']) == 0
    assert float(counters['calibrant_scorer_swaps_total{outcome="refused"}']) == 0
    rig.play(reports(100))
    monitor = rig.running("monitor")[0]
    rig.wait(lambda: "calibrant_monitor_window{" in rig.get(monitor, "/metrics")[1])
    for role in ROLES:
        subprocess.run(
            [promtool, "check", "metrics"], input=rig.get(rig.running(role)[0], "/metrics")[1], text=True, check=True
        )
    named = re.findall(r"calibrant_[\w(|)]+\w", (ROOT / "docker" / "prometheus-rules.yaml").read_text())
    assert named and all(re.search(rf"^{name}\b", pages, re.M) for name in named)


def test_the_rules_fire_when_they_should(promtool):
    subprocess.run([promtool, "test", "rules", Path(__file__).with_name("prometheus_cases.yaml")], check=True)


def test_lag_grows_while_a_role_is_stuck(rig):
    rig.start_all(scorer="import time, calibrant_stream.scorer.role as r; r.score_batch = lambda *_: time.sleep(600)")
    rig.send("narratives", map(narrative, reports(3000)))
    rig.wait(lambda: rig.metric(rig.running("scorer")[0], "scorer_lag_records") == 3000)
    rig.wait(lambda: rig.metric(rig.running("monitor")[0], 'monitor_backlog_records{role="scorer"}') == 3000)
