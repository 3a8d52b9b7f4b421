"""All but the encoder: the scorer against a Faust agent that does not even tokenize, and its readers against it."""

import itertools
import time

import numpy as np

from benchmarks import no_encoder
from benchmarks.output import show
from benchmarks.speed.inputs import TEXTS
from benchmarks.speed.targets import at_least
from benchmarks.streaming import Reader, cpu_seconds, default_rig, faust_agent, kafka_to_kafka, records_of
from calibrant_stream.local.broker import local_broker

TURNS, RECORDS = 2, 30_000


def plumbing(bundles):
    """The two take turns, so that a busy minute is not charged to one of them alone."""
    texts, spent = list(itertools.islice(itertools.cycle(TEXTS), RECORDS)), []
    with local_broker() as broker:
        for _ in range(TURNS):
            with default_rig(broker, bundles.default) as rig:
                spent.append((_scorer_seconds(rig, texts), faust_agent("score", rig, RECORDS)[1]))
    ours, faust = np.mean(spent, axis=0)
    show(["CPU µs a record, with tokenizing and no encoder", "a Faust agent"], [[ours * 1e6, faust * 1e6]])
    yield at_least("CPU time without the encoder, × less than Faust", faust / ours, 4)


def readers(bundles):
    """Each role alone on the machine, over a backlog."""
    texts, rates = list(itertools.islice(itertools.cycle(TEXTS), 2 * RECORDS)), {}
    with local_broker() as broker, default_rig(broker, bundles.fast) as rig:
        rig.configure(sink={"roll_s": 1})
        rig.send("narratives", records_of(texts, "row"))
        progress = {
            "scorer": lambda: rig.metric(process, 'scorer_records_total{outcome="ok"}'),
            "sink": rig.rows,
            "monitor": lambda: rig.count("records"),
        }
        for role, done in progress.items():
            process = rig.start(role)
            first, began = rig.wait(done), time.perf_counter()
            rig.wait(lambda done=done: done() >= 0.99 * len(texts))
            rates[role] = (done() - first) / (time.perf_counter() - began)
            rig.stop(process)
    show(["alone, with --fast", "records/s"], rates.items())
    yield from (
        at_least(f"the {role}, × the scorer's rate", rates[role] / rates["scorer"], 1) for role in ("sink", "monitor")
    )


def _scorer_seconds(rig, texts):
    scorer, reader = rig.ready(rig.start("scorer", no_encoder.PRELUDE)), Reader(rig)
    kafka_to_kafka(rig, reader, texts[:1024], "warm")
    before = cpu_seconds(scorer)
    kafka_to_kafka(rig, reader, texts, "timed")
    spent = cpu_seconds(scorer) - before
    rig.stop(scorer)
    return spent / len(texts)
