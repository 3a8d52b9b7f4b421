"""A real Apache Kafka for demos, tests and benchmarks: one KRaft node on loopback."""

import base64
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from calibrant_models.errors import UserError
from calibrant_stream.jars import java_command
from calibrant_stream.tether import start_tethered, stop_tethered

START_WITHIN_S = 120


class Broker:
    """Port 0 is any free one. `settings` override Kafka's server properties."""

    def __init__(self, data: Path, port: int = 0, settings: Mapping[str, str] | None = None) -> None:
        self.data, self.port, self.controller_port = data.resolve(), free_port(port), free_port()
        self.settings = dict(settings or {})
        self.process: subprocess.Popen[bytes] | None = None

    @property
    def bootstrap(self) -> str:
        return f"127.0.0.1:{self.port}"

    def start(self) -> None:
        java = java_command()
        self.data.mkdir(parents=True, exist_ok=True)
        properties, log_path = self.data / "server.properties", self.data / "broker.log"
        lines = (f"{key}={value}\n" for key, value in (self._properties() | self.settings).items())
        properties.write_text("".join(lines), "utf-8")
        with log_path.open("wb") as output:
            if not (self.data / "logs" / "meta.properties").exists():
                cluster = base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
                formatting = ["kafka.tools.StorageTool", "format", f"--cluster-id={cluster}", "-c", properties.name]
                subprocess.run([*java, *formatting], stdout=output, stderr=output, cwd=self.data, check=False)
            command = [sys.executable, "-P", "-m", "calibrant_stream.tether", *java, "kafka.Kafka", properties.name]
            self.process = start_tethered(command, stdout=output, stderr=output, cwd=self.data)
        deadline = time.monotonic() + START_WITHIN_S
        while b"Kafka Server started" not in (logged := log_path.read_bytes()):
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                raise RuntimeError(f"Kafka did not start. Its log ends:\n{logged[-2000:].decode(errors='replace')}")
            time.sleep(0.1)

    def stop(self) -> None:
        if self.process:
            stop_tethered(self.process, 20)

    def _properties(self) -> dict[str, str]:
        return {
            "process.roles": "broker,controller",
            "node.id": "1",
            "controller.quorum.voters": f"1@127.0.0.1:{self.controller_port}",
            "controller.listener.names": "CONTROLLER",
            "listeners": f"PLAINTEXT://{self.bootstrap},CONTROLLER://127.0.0.1:{self.controller_port}",
            "num.network.threads": "1",  # more would only take turns on the cores that the encoder needs
            "num.io.threads": "2",
            "log.dirs": "logs",
            "auto.create.topics.enable": "false",
            "offsets.topic.replication.factor": "1",
            "offsets.topic.num.partitions": "1",
            "transaction.state.log.replication.factor": "1",
            "transaction.state.log.min.isr": "1",
            "transaction.state.log.num.partitions": "1",
            "group.initial.rebalance.delay.ms": "0",
            "group.min.session.timeout.ms": "1000",
            "log.cleaner.dedupe.buffer.size": str(8 * 2**20),
        }


@contextmanager
def local_broker(port: int = 0, data: Path | None = None) -> Iterator[Broker]:
    """Without `data`, its records vanish when it stops."""
    with tempfile.TemporaryDirectory(prefix="calibrant-kafka-") as scratch:
        broker = Broker(data or Path(scratch), port)
        try:
            broker.start()
            yield broker
        finally:
            broker.stop()


def free_port(wanted: int = 0) -> int:
    try:
        with socket.create_server(("127.0.0.1", wanted)) as probe:
            return int(probe.getsockname()[1])
    except OSError as error:
        raise UserError(f"Cannot listen on port {wanted}: {error.strerror}. Choose another with --port.") from None
