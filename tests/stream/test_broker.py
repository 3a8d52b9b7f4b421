import os
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from calibrant_models.errors import UserError
from calibrant_stream.local.broker import local_broker
from tests.support.rig import Rig, gone, wait_for


def test_the_broker_listens_on_loopback_and_stops_with_its_parent(tmp_path):
    command = [sys.executable, "-m", "calibrant", "broker", "--port", "0", "--data", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as parent:
        port = int(parent.stdout.readline().rsplit(":")[1])
        family = psutil.Process(parent.pid).children(recursive=True)
        hosts = {
            c.laddr.ip.removeprefix("::ffff:")
            for each in family
            for c in each.net_connections()
            if c.status == "LISTEN"
        }
        parent.kill()
    assert hosts == {"127.0.0.1"} and gone(family)
    assert wait_for(lambda: socket.socket().connect_ex(("127.0.0.1", port)))


def test_a_restart_keeps_the_records_and_never_takes_partitions_from_a_running_broker(tmp_path):
    """Kafka would skip the markers of a transaction that was committing just then."""
    with local_broker() as broker, Rig(broker, tmp_path, "no bundle") as rig:
        rig.create_topics(["labels"])
        rig.send("labels", [{"id": "kept"}])
        os.killpg(broker.process.pid, signal.SIGKILL)
        broker.stop()
        broker.start()
        assert rig.values("labels") == [{"id": "kept"}]
        broker.stop()
        _, while_leading = broker.log.read_text().split("to local leaders", 1)
        assert "to local followers" not in while_leading


def test_a_folder_serves_one_broker_at_a_time(broker):
    with pytest.raises(UserError, match="Another broker is using"), local_broker(data=broker.data):
        pass
