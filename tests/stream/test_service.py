import os
import subprocess
import sys

import psutil
import pytest
from confluent_kafka.admin import AdminClient, ConfigResource, NewTopic

from calibrant.demo.synthetic import synthetic_reports
from calibrant_models.errors import UserError
from calibrant_stream.config import ROLES, read_config
from calibrant_stream.local.broker import free_port
from tests.support import tiny
from tests.support.rig import gone


def test_run_serves_what_publish_sends_and_drains_on_sigterm(rig, cli):
    admin, narratives = AdminClient(rig.client), rig.config.kafka.topic("narratives")
    admin.create_topics([NewTopic(narratives, 2)])[narratives].result()
    rig.configure(sink={"roll_s": 600})
    table = tiny.save(synthetic_reports(500, 3), rig.folder / "reports.csv")
    run = rig.start("all")
    assert "500 records" in cli("publish", rig.path, table).err
    cli("publish", rig.path, table, "--labels", "--rate", 5000)
    rig.wait(lambda: rig.count("matched") == 2500)
    listeners = [
        c.laddr.ip
        for child in psutil.Process(run.pid).children()
        for c in child.net_connections()
        if c.status == "LISTEN"
    ]
    assert listeners == ["127.0.0.1"] * 3
    assert cli("doctor", "--config", rig.path).out.count("allows its topics and group") == 3
    rig.stop(run)
    assert rig.rows() == 500 and len(admin.list_topics(narratives).topics[narratives].partitions) == 2
    [settings] = admin.describe_configs([ConfigResource("topic", rig.config.kafka.topic("bundles"))]).values()
    assert settings.result()["cleanup.policy"].value == "compact"


@pytest.mark.parametrize("victim", ["a role", "run itself"])
def test_the_roles_live_and_die_together(rig, victim):
    run = rig.start("all")
    rig.wait(lambda: rig.log().count("Listening") == 3)
    roles = psutil.Process(run.pid).children()
    (roles[1] if victim == "a role" else run).kill()
    assert run.wait(60) == (1 if victim == "a role" else -9) and gone(roles)


def test_a_role_waits_for_a_broker_that_is_not_there_yet(rig):
    rig.configure(kafka={"bootstrap": f"127.0.0.1:{free_port()}"})
    sink = rig.start("sink")
    rig.wait(lambda: rig.log().count("cannot reach Kafka") >= 2)
    assert (rig.get(sink, "/healthz")[0], rig.get(sink, "/readyz")[0]) == (200, 503)
    rig.stop(sink)


def test_sigterm_exits_cleanly_in_an_outage(rig):
    rig.start_all()
    rig.broker.stop()
    try:
        for role in ROLES:
            rig.running(role)[0].terminate()
        assert [rig.processes[role][0].wait(45) for role in ROLES] == [0, 0, 0], rig.log()
    finally:
        rig.broker.start()


def test_absent_topics_are_named_when_they_may_not_be_created(rig):
    rig.configure(kafka={"create_topics": False})
    assert rig.start("sink").wait(60) == 2 and rig.config.kafka.topic("calibrated") in rig.log()


def test_publish_sends_nothing_from_a_bad_table_and_understands_feedback(rig, cli):
    rig.create_topics()
    (rig.folder / "bad.csv").write_text("id,text,site\n" + "".join(f"{n},a,1\n" for n in range(3000)) + "x,b,north\n")
    assert "row 3002" in cli("publish", rig.path, "bad.csv", status=2).err and rig.read("narratives") == []
    (rig.folder / "feedback.csv").write_text("id,variable,answer,correct,chance\n007,Collision,Angle,no,0.25\n")
    cli("publish", rig.path, "feedback.csv", "--labels")
    assert rig.values("labels") == [
        {"id": "007", "variable": "collision", "answer": "angle", "correct": False, "chance": 0.25}
    ]


@pytest.mark.parametrize(
    ("command", "named"), [(["broker", "--port", "0"], "Maven Central"), (["doctor"], "the encoder")]
)
def test_without_a_network_the_message_says_what_cannot_be_fetched(tmp_path, command, named):
    nowhere = f"http://127.0.0.1:{free_port()}"
    offline = {
        "CALIBRANT_CACHE": str(tmp_path),
        "HF_HOME": str(tmp_path),
        "HF_HUB_OFFLINE": "1",
        "https_proxy": nowhere,
        "no_proxy": "",
    }
    done = subprocess.run(
        [sys.executable, "-m", "calibrant", *command], env=os.environ | offline, capture_output=True, text=True
    )
    assert done.returncode == 2 and named in done.stderr and "Traceback" not in done.stderr


def test_the_environment_overrides_the_file_and_paths_start_at_the_file(tmp_path, monkeypatch):
    (path := tmp_path / "c.toml").write_text('bundle = "b"\n[kafka]\nprefix = "acme"\nbootstrap = "a:1"')
    monkeypatch.setenv("CALIBRANT_KAFKA__BOOTSTRAP", "b:2")
    config = read_config(path)
    assert (config.kafka.bootstrap, config.kafka.topic("dead_letters")) == ("b:2", "acme.dead-letters")
    assert (config.bundle, config.sink.path) == (tmp_path / "b", tmp_path / "parquet")


@pytest.mark.parametrize(
    ("content", "named"),
    [
        ("[kafka]\nbootstap = 'hunter2'", "kafka.bootstap is not a known key"),
        ("[kafka]\npassword = 'hunter2'", "CALIBRANT_KAFKA__PASSWORD"),
        ("[kafka]\nusername = 'a'", "go together"),
        ("[monitor]\nwebhook = 'hunter2'", "http://"),
        ("[sink]\nroll_s = -1", "sink.roll_s = -1"),
        ("[kafka.topics]\nlabels = 'calibrant.alerts'", "a name of its own"),
    ],
)
def test_a_mistake_in_the_config_is_named_and_no_secret_is(tmp_path, content, named):
    (path := tmp_path / "c.toml").write_text(f'bundle = "b"\n{content}')
    with pytest.raises(UserError, match=named) as error:
        read_config(path)
    assert "hunter2" not in str(error.value)
