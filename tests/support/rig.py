"""The service on a real broker, with each role a process, driven and checked by a second client: confluent-kafka."""

import json
import re
import signal
import sys
import time
import urllib.error
import urllib.request
import uuid
from collections import Counter, defaultdict
from contextlib import closing
from functools import cache

import confluent_kafka
import duckdb
import psutil
import pyarrow.parquet as pq
import tomli_w
from confluent_kafka.admin import AdminClient, NewTopic

from calibrant.demo.synthetic import SCHEMA, synthetic_reports
from calibrant_models.drift.store import STORE_ERRORS, Store
from calibrant_stream.config import ROLES, TOPIC_KINDS, read_config
from calibrant_stream.runtime.tether import start_tethered, stop_tethered
from calibrant_stream.s3 import Bucket
from tests.support.forking import Forked

SESSION_S = 3
DEFAULTS = {
    "kafka": {"session_timeout_s": SESSION_S},
    "scorer": {"port": 0},
    "sink": {"roll_s": 0.5, "port": 0},
    "monitor": {"port": 0},
}


def reports(rows, seed=7, **options):
    return synthetic_reports(rows, seed, **options).to_pylist()


def narrative(report):
    return {"id": report["id"], "text": report["text"], "time": report["time"].isoformat(), "site": report["site"]}


def labels(report):
    return {"id": report["id"], **{name: report[name] for name in SCHEMA.variables}}


def wait_for(condition, seconds=120, describe=str):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s\n{describe()}"
        time.sleep(0.1)
    return found


def gone(processes):
    return not psutil.wait_procs(processes, 60)[1] or all(
        each.status() == "zombie" for each in processes if each.is_running()
    )


@cache
def _rows_of(file):
    return pq.read_metadata(file).num_rows


class Rig:
    bucket = None
    forking = True  # a benchmark of time or memory turns it off

    def __init__(self, broker, folder, bundle, **settings):
        self.broker, self.folder, self.path = broker, folder, folder / "calibrant.toml"
        self.settings, self.processes, self.logs = {}, defaultdict(list), {}
        self.client = {"bootstrap.servers": broker.bootstrap, "log_level": 0, "reconnect.backoff.max.ms": 500}
        self.configure(**DEFAULTS, bundle=str(bundle))
        self.configure(kafka={"bootstrap": broker.bootstrap, "prefix": f"t{uuid.uuid4().hex[:8]}"})
        self.configure(**settings)
        self.producer = confluent_kafka.Producer(
            self.client | {"enable.idempotence": True, "queue.buffering.max.messages": 0}
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.logs:
            process.kill()
            stop_tethered(process)

    def configure(self, **settings):
        for key, value in settings.items():
            self.settings[key] = self.settings.get(key, {}) | value if isinstance(value, dict) else value
        self.path.with_suffix(".new").write_text(tomli_w.dumps(self.settings))
        self.path.with_suffix(".new").replace(self.path)
        self.config = read_config(self.path)

    def create_topics(self, kinds=TOPIC_KINDS, **settings):
        admin = AdminClient(self.client)
        topics = [
            NewTopic(
                self.config.kafka.topic(k), 4 if k in ("narratives", "calibrated") else 1, config=settings.get(k, {})
            )
            for k in kinds
        ]
        for future in admin.create_topics(topics).values():
            future.result()

    def start(self, role, prelude=""):
        """`prelude` is Python that runs first in the role's process: the way in which faults are planted."""
        code = f"{prelude}\nfrom calibrant.cli import main; main()"
        arguments = ["run", str(self.path), *(["--tethered", "--role", role] if role in ROLES else [])]
        (log := self.folder / f"{role}-{len(self.logs)}.log").touch()
        if self.forking and role in ROLES:
            process = Forked(code, arguments, log, self.folder)
        else:
            with log.open("wb") as output:
                process = start_tethered([sys.executable, "-c", code, *arguments], stderr=output, cwd=self.folder)
        self.processes[role].append(process)
        self.logs[process] = log
        return process

    def start_all(self, **preludes):
        for process in [self.start(role, preludes.get(role, "")) for role in ROLES]:
            self.ready(process)

    def running(self, role):
        return [process for process in self.processes[role] if process.poll() is None]

    def stop(self, process):
        process.send_signal(signal.SIGTERM)
        assert (status := process.wait(60)) == 0, f"It ended with status {status}.\n{self.log(process)}"

    def log(self, process=None):
        return "".join(self.logs[each].read_text() for each in ([process] if process else self.logs))

    def wait(self, condition, seconds=120):
        return wait_for(condition, seconds, lambda: self.log()[-6000:])

    def url(self, process):
        return self.wait(lambda: re.search(r"Listening on (http://[\d.:]+)", self.log(process)))[1]

    def get(self, process, path, **headers):
        try:
            with urllib.request.urlopen(urllib.request.Request(self.url(process) + path, headers=headers)) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def metric(self, process, name):
        """`name` follows `calibrant_`, with its labels."""
        found = re.search(rf"^calibrant_{re.escape(name)} (.+)$", self.get(process, "/metrics")[1], re.M)
        return found and float(found[1])

    def ready(self, process):
        self.wait(lambda: self.get(process, "/readyz")[0] == 200)
        return process

    def send(self, kind, values, *, producer=None, flush=True, **options):
        producer = self.producer if producer is None else producer
        for value in values:
            key = str(value.get("id")) if isinstance(value, dict) else None
            producer.produce(
                self.config.kafka.topic(kind), json.dumps(value) if isinstance(value, dict) else value, key, **options
            )
        producer.poll(0)  # or its queue fills with delivery reports
        assert not flush or producer.flush(60) == 0

    def tombstones(self, kind, keys, *, flush=True, **options):
        for key in keys:
            self.producer.produce(self.config.kafka.topic(kind), None, key, **options)
        assert not flush or self.producer.flush(60) == 0

    def read(self, kind):
        """Every committed message so far."""
        topic = self.config.kafka.topic(kind)
        settings = {
            "group.id": "reader",
            "enable.partition.eof": True,
            "enable.auto.commit": False,
            "fetch.wait.max.ms": 20,
        }
        with closing(
            confluent_kafka.Consumer(self.client | settings | {"isolation.level": "read_committed"})
        ) as consumer:
            open_ = set(consumer.list_topics(topic, 30).topics[topic].partitions)
            consumer.assign([confluent_kafka.TopicPartition(topic, p, confluent_kafka.OFFSET_BEGINNING) for p in open_])
            messages = []
            while open_:
                for message in consumer.consume(5000, 0.1):
                    if not message.error():
                        messages.append(message)
                    elif message.error().code() == confluent_kafka.KafkaError._PARTITION_EOF:
                        open_.discard(message.partition())
        return messages

    def values(self, kind):
        return [json.loads(message.value()) for message in self.read(kind)]

    def committed(self, role, kind):
        """The sum of a group's offsets."""
        settings = {"group.id": self.config.kafka.group(role), "isolation.level": "read_uncommitted"}  # never waits
        with closing(confluent_kafka.Consumer(self.client | settings)) as consumer:
            partitions = [confluent_kafka.TopicPartition(self.config.kafka.topic(kind), p) for p in range(4)]
            return sum(max(each.offset, 0) for each in consumer.committed(partitions, 30))

    def play(self, sent, *, labelled=True):
        """Until the monitor has had them."""
        records, label_records = self.count("records"), self.count("label_records")
        self.send("narratives", map(narrative, sent))
        self.wait(lambda: self.count("records") == records + len(sent))
        if labelled:
            self.send("labels", map(labels, sent))
            self.wait(lambda: self.count("label_records") == label_records + len(sent))

    def stop_all(self):
        for role in ROLES:
            for process in self.running(role):
                self.stop(process)

    def sink_folder(self):
        """Of a sink in S3, a copy."""
        if not isinstance(path := self.config.sink.path, str):
            return path
        self.bucket, copy = self.bucket or Bucket(path), self.folder / "copy"
        for name in self.bucket.list():
            if name.endswith(".parquet") and not (copy / name).exists():
                self.bucket.download(name, copy / name)
        return copy

    def files(self):
        return sorted(self.sink_folder().glob("*/*.parquet"))

    def rows(self):
        return sum(map(_rows_of, self.files()))

    def parquet(self):
        return pq.read_table(self.sink_folder())

    def state(self):
        return closing(Store(self.config.monitor.state, read_only=True))

    def count(self, name):
        try:
            with self.state() as state:
                return state.count(name)
        except STORE_ERRORS:  # not made yet
            return 0

    def assert_exactly_once(self, sent, deleted=()):
        """Of these reports, their labels and deletions: in the topic, in Parquet, and in the monitor's counts."""
        ids, rows = Counter([*(report["id"] for report in sent), *deleted]), len(sent) + len(deleted)
        self.wait(lambda: min(self.rows(), self.count("records")) >= rows and self.count("label_records") >= len(sent))
        self.wait(lambda: self.committed("scorer", "narratives") == rows)
        self.stop_all()  # whatever a role still held would show now
        in_topic = [message.key().decode() for message in self.read("calibrated")]
        for found in map(Counter, (in_topic, self.parquet()["id"].to_pylist())):
            lost, repeated = list(ids - found), list(found - ids)
            assert not lost and not repeated, f"lost {lost[:20]}, repeated {repeated[:20]}\n{self.log()[-6000:]}"
        assert duckdb.sql(f"SELECT count(*) FROM '{self.sink_folder()}/**/*.parquet'").fetchall() == [(rows,)]
        counts = [self.count(name) for name in ("records", "reports", "deleted", "label_records")]
        assert counts == [rows, standing := len(sent) - len(deleted), len(deleted), len(sent)]
        with self.state() as state:
            for name in SCHEMA.variables:
                tested = sum(track.labels for track in state.tracks() if track.variable == name)
                judged = sum(len(state.window(bundle, name, rows)) for bundle in state.bundles())
                assert standing == judged <= tested <= len(sent)  # a label may come after its report has gone
        assert "Gap in" not in self.log(), self.log()[-6000:]
