"""Three real brokers with replicated topics, each behind a relay whose connections can be cut; and Kafka's own tool."""

import asyncio
import os
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import confluent_kafka
from aiokafka.protocol.admin import AlterPartitionReassignmentsRequest
from confluent_kafka.admin import AdminClient

from calibrant_stream.config import Kafka
from calibrant_stream.kafka.cluster import Cluster
from calibrant_stream.local.broker import Broker, free_port, java_command
from tests.support.rig import wait_for


def transactions_tool():
    """What kafka-transactions.sh runs."""
    return [*java_command("kafka-tools"), "org.apache.kafka.tools.TransactionsCommand"]


class Relay:
    def __init__(self, port):
        self._target, self._sockets = ("127.0.0.1", port), set()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        for each in list(self._sockets):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        while True:
            threading.Thread(target=self._serve, args=self._listener.accept()[:1], daemon=True).start()

    def _serve(self, client):
        with suppress(OSError), client, socket.create_connection(self._target) as server:
            self._sockets.add(client)
            (replies := threading.Thread(target=_copy, args=(server, client), daemon=True)).start()
            _copy(client, server)
            replies.join()
        self._sockets.discard(client)


def _copy(source, target):
    with suppress(OSError):
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(65_536):
            target.sendall(data)
    for each in (source, target):
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)


class Node(Broker):
    """It stops and starts as Kafka does by default, without the lone broker's precautions."""

    def _retire_last_run(self):
        pass


class ThreeBrokers:
    def __init__(self, folder):
        self.nodes = [Node(folder / f"broker{number}") for number in (1, 2, 3)]
        self.relays = [Relay(node.port) for node in self.nodes]
        self.bootstrap = ",".join(relay.address for relay in self.relays)
        voters = ",".join(f"{number}@127.0.0.1:{node.controller_port}" for number, node in enumerate(self.nodes, 1))
        for number, (node, relay) in enumerate(zip(self.nodes, self.relays, strict=True), 1):
            inside = f"INSIDE://127.0.0.1:{free_port()}"
            node.cluster_id, node.settings = (
                self.nodes[0].cluster_id,
                {
                    "node.id": number,
                    "controller.quorum.voters": voters,
                    "listeners": f"CLIENTS://{node.bootstrap},{inside},CONTROLLER://127.0.0.1:{node.controller_port}",
                    "advertised.listeners": f"CLIENTS://{relay.address},{inside}",
                    "listener.security.protocol.map": "CLIENTS:PLAINTEXT,INSIDE:PLAINTEXT,CONTROLLER:PLAINTEXT",
                    "inter.broker.listener.name": "INSIDE",
                    "controlled.shutdown.enable": "true",
                    "broker.heartbeat.interval.ms": 500,
                    "broker.session.timeout.ms": 4000,
                    "min.insync.replicas": 2,
                    "transaction.state.log.min.isr": 2,
                    **{
                        f"{name}.replication.factor": 3
                        for name in ("default", "offsets.topic", "transaction.state.log")
                    },
                    **{f"{name}.num.partitions": 3 for name in ("offsets.topic", "transaction.state.log")},
                },
            )

    def __enter__(self):
        with ThreadPoolExecutor() as pool:
            list(pool.map(Node.start, self.nodes))
        self._admin = AdminClient(
            {"bootstrap.servers": self.bootstrap, "log_level": 0, "reconnect.backoff.max.ms": 500}
        )
        return self

    def __exit__(self, *_):
        for node in self.nodes:
            with suppress(ProcessLookupError):
                os.killpg(node.process.pid, signal.SIGKILL)
            node.stop()

    def restart(self, node, killed=False):
        if killed:
            os.killpg(node.process.pid, signal.SIGKILL)
        node.stop()
        node.start()
        wait_for(lambda: all(len(each.isrs) == 3 for each in self._partitions().values()))

    def restart_in_turn(self):
        for node in self.nodes:
            self.restart(node)

    def cut_connections(self):
        for relay in self.relays:
            relay.cut()

    def change_leaders(self):
        """Of every partition, those of the coordinators included."""
        wanted = {
            key: sorted(each.replicas, key=lambda n: (n - each.leader - 1) % 3)
            for key, each in self._partitions().items()
        }
        topics = [
            (name, [(index, replicas, {}) for (own, index), replicas in wanted.items() if own == name], {})
            for name in {name for name, _ in wanted}
        ]

        async def reassign():
            with closing(Cluster(Kafka(bootstrap=self.bootstrap))) as cluster:
                await cluster._ask_any(AlterPartitionReassignmentsRequest(30_000, topics, {}))

        def elected():
            self._admin.elect_leaders(confluent_kafka.ElectionType.PREFERRED).exception()
            time.sleep(0.3)
            return all(each.leader == wanted[key][0] for key, each in self._partitions().items())

        asyncio.run(reassign())
        wait_for(elected)

    def _partitions(self):
        topics = self._admin.list_topics(timeout=60).topics
        return {(name, index): each for name, topic in topics.items() for index, each in topic.partitions.items()}
