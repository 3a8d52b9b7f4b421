"""Timing the real service from outside."""

import gc
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import confluent_kafka
import numpy as np
import psutil

from tests.support.rig import Rig

os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])  # for the preludes of the roles' processes


@contextmanager
def default_rig(broker, bundle):
    """With the service's own defaults, not the tests' hurried ones."""
    with tempfile.TemporaryDirectory() as scratch:
        settings = {"kafka": {"session_timeout_s": 30}, "sink": {"roll_s": 60}}
        with Rig(broker, Path(scratch), Path(bundle).resolve(), **settings) as rig:
            rig.forking = False
            rig.create_topics()
            yield rig


class Reader:
    """A read_committed consumer of the calibrated topic."""

    def __init__(self, rig):
        self._consumer = confluent_kafka.Consumer(rig.client | {"group.id": "timer", "enable.auto.commit": False})
        topic = rig.config.kafka.topic("calibrated")
        self._consumer.assign(
            [confluent_kafka.TopicPartition(topic, n, confluent_kafka.OFFSET_BEGINNING) for n in range(4)]
        )

    def arrivals(self, records, patience_s=0.02):
        """When each of the next records could first be read, by id."""
        found, deadline = {}, time.monotonic() + 600
        while len(found) < records:
            assert time.monotonic() < deadline, "the scorer has stalled"
            found |= dict.fromkeys(
                (m.key().decode() for m in self._consumer.consume(5000, patience_s)), time.perf_counter()
            )
        return found


def records_of(texts, tag):
    return [
        {"id": f"{tag}-{n}", "text": text, "time": "2021-03-01T08:00:00Z", "year": 2021, "site": 26}
        for n, text in enumerate(texts)
    ]


def kafka_to_kafka(rig, reader, texts, tag):
    """Seconds from the first record's being sent to the last result's being read."""
    began = time.perf_counter()
    rig.send("narratives", records_of(texts, tag))
    return max(reader.arrivals(len(texts)).values()) - began


def latencies(rig, reader, texts, rate):
    """Milliseconds from each record's scheduled, Poisson, arrival to its result's being read."""
    records = records_of(texts, "latency")
    gc.freeze()  # a full collection of this process, with torch loaded, would stop both sender and clock for 0.4 s
    due = time.perf_counter() + 0.2 + np.random.default_rng(0).exponential(1 / rate, len(records)).cumsum()
    with ThreadPoolExecutor(1) as pool:
        arrivals = pool.submit(reader.arrivals, len(records), 0.003)
        for record, at in zip(records, due, strict=True):
            time.sleep(max(at - time.perf_counter(), 0))
            rig.send("narratives", [record], flush=False)
    gc.unfreeze()
    return 1000 * (np.array([arrivals.result()[record["id"]] for record in records]) - due)


def cpu_seconds(process):
    return sum(psutil.Process(process.pid).cpu_times()[:2])


def faust_agent(job, rig, records):
    """Wall and CPU seconds a record."""
    command = [sys.executable, "-m", "benchmarks.faust_agents", job, rig.path, str(records)]
    return [float(word) for word in subprocess.check_output(command, text=True).split()[-2:]]
