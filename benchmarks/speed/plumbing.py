"""The scorer's CPU time without its tokenizer and encoder, against a Faust agent that produces the same records."""

import itertools

import numpy as np

from benchmarks import no_encoder
from benchmarks.output import show
from benchmarks.speed.inputs import TEXTS
from benchmarks.speed.targets import at_least
from benchmarks.streaming import Reader, cpu_seconds, default_rig, faust_agent, kafka_to_kafka
from calibrant_stream.local.broker import local_broker

TURNS, RECORDS = 3, 40_000


def plumbing(bundles):
    """The two take turns, so that a busy minute is not charged to one of them alone."""
    texts, spent = list(itertools.islice(itertools.cycle(TEXTS), RECORDS)), []
    with local_broker() as broker:
        for _ in range(TURNS):
            with default_rig(broker, bundles.default) as rig:
                spent.append((_scorer_seconds(rig, texts), faust_agent("score", rig, RECORDS)[1]))
    ours, faust = np.mean(spent, axis=0)
    show(["CPU µs a record without the encoder", "a Faust agent"], [[ours * 1e6, faust * 1e6]])
    yield at_least("CPU time without the encoder, × less than Faust", faust / ours, 4)


def _scorer_seconds(rig, texts):
    scorer, reader = rig.ready(rig.start("scorer", no_encoder.PRELUDE)), Reader(rig)
    kafka_to_kafka(rig, reader, texts[:1024], "warm")
    before = cpu_seconds(scorer)
    kafka_to_kafka(rig, reader, texts, "timed")
    spent = cpu_seconds(scorer) - before
    rig.stop(scorer)
    return spent / len(texts)
