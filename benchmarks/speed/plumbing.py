"""The scorer's CPU time without its tokenizer and encoder, against a Faust agent that produces the same records."""

import itertools

from benchmarks import no_encoder
from benchmarks.output import show
from benchmarks.speed.inputs import TEXTS
from benchmarks.speed.targets import at_least
from benchmarks.streaming import Reader, cpu_seconds, default_rig, faust_agent, kafka_to_kafka
from calibrant_stream.broker import local_broker


def plumbing(bundles, records=60_000):
    texts = list(itertools.islice(itertools.cycle(TEXTS), records))
    with local_broker() as broker, default_rig(broker, bundles.default) as rig:
        scorer, reader = rig.ready(rig.start("scorer", no_encoder.PRELUDE)), Reader(rig)
        kafka_to_kafka(rig, reader, texts[:1024], "warm")
        before = cpu_seconds(scorer)
        kafka_to_kafka(rig, reader, texts, "timed")
        ours = (cpu_seconds(scorer) - before) / records
        rig.stop(scorer)
        faust = faust_agent("score", rig, records)[1]
    show(["CPU µs a record without the encoder", "a Faust agent"], [[ours * 1e6, faust * 1e6]])
    yield at_least("CPU time without the encoder, × less than Faust", faust / ours, 4)
