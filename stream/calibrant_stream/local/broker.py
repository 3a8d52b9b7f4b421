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
from calibrant_models.files import lock_or_refuse
from calibrant_stream.local.jars import java_command
from calibrant_stream.runtime.tether import start_tethered, stop_tethered

START_WITHIN_S = 120
RETIRE_WITHIN_S = 5


class Broker:
    """Port 0 is any free one. `settings` override Kafka's server properties."""

    def __init__(self, data: Path, port: int = 0, settings: Mapping[str, str] | None = None) -> None:
        self.data, self.port, self.controller_port = data.resolve(), free_port(port), free_port()
        self.settings, self.log = dict(settings or {}), self.data / "broker.log"
        self.cluster_id = base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")  # for a new folder
        self.process: subprocess.Popen[bytes] | None = None

    @property
    def bootstrap(self) -> str:
        return f"127.0.0.1:{self.port}"

    @property
    def _formatted(self) -> bool:
        return (self.data / "logs" / "meta.properties").exists()

    def start(self) -> None:
        self.data.mkdir(parents=True, exist_ok=True)
        if self._formatted:
            self._retire_last_run()
        self._launch(self._properties() | self.settings)

    def stop(self) -> None:
        if self.process:
            stop_tethered(self.process, 20)

    def _retire_last_run(self) -> None:
        """Let the controller, on its own, take the partitions from the broker that last ran here.

        If a running broker loses them, Kafka takes them for deleted and skips the markers of a transaction that is
        committing, which leaves it open for ever. A controlled shutdown would do that too, so it is turned off.
        """
        alone = {
            "process.roles": "controller",
            "listeners": f"CONTROLLER://127.0.0.1:{self.controller_port}",
            "broker.heartbeat.interval.ms": "50",
            "broker.session.timeout.ms": "200",
        }
        try:
            self._launch(self._properties() | alone)
            self._await_log(b"Fencing broker", RETIRE_WITHIN_S)  # it never says so if that broker failed to start
        finally:
            self.stop()

    def _launch(self, properties: Mapping[str, str]) -> None:
        java, path = java_command(), self.data / "server.properties"
        path.write_text("".join(f"{key}={value}\n" for key, value in properties.items()), "utf-8")
        with self.log.open("wb") as output:
            if not self._formatted:
                formatting = ["kafka.tools.StorageTool", "format", f"--cluster-id={self.cluster_id}", "-c", path.name]
                subprocess.run([*java, *formatting], stdout=output, stderr=output, cwd=self.data, check=False)
            command = [sys.executable, "-P", "-m", "calibrant_stream.runtime.tether", *java, "kafka.Kafka", path.name]
            self.process = start_tethered(command, stdout=output, stderr=output, cwd=self.data)
        if not self._await_log(b"Kafka Server started", START_WITHIN_S):
            self.stop()
            ending = self.log.read_bytes()[-2000:].decode(errors="replace")
            raise RuntimeError(f"Kafka did not start. Its log ends:\n{ending}")

    def _await_log(self, words: bytes, within_s: float) -> bool:
        deadline = time.monotonic() + within_s
        while words not in self.log.read_bytes():
            if not self.process or self.process.poll() is not None or time.monotonic() > deadline:
                return False
            time.sleep(0.1)
        return True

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
            "controlled.shutdown.enable": "false",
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
        refusal = f"Another broker is using {broker.data}. Stop it, or choose another folder with --data."
        with lock_or_refuse(broker.data / "lock", refusal):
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
