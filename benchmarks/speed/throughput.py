"""Kafka to Kafka against the usual ways, and latency at half that rate. No contender meets a text twice."""

from collections import defaultdict

import numpy as np
import pyarrow as pa

import calibrant
from benchmarks.measuring import seconds
from benchmarks.output import show
from benchmarks.speed import baselines
from benchmarks.speed.ceiling import ceiling_flops
from benchmarks.speed.inputs import TEXTS
from benchmarks.speed.targets import at_least, at_most
from benchmarks.streaming import Reader, default_rig, kafka_to_kafka, latencies, records_of
from calibrant.analysis.scoring import score_file
from calibrant.tables.source import FileSource
from calibrant_stream.local.broker import local_broker
from tests.support.tiny import save

ROUNDS, ROUND_TEXTS = 2, 2500  # after one more round, which only warms up
PIPELINE_EVERY = 4  # it is slow, and takes texts one by one, so a sample of each round gives its rate
LATENCY_FOR_S = 20  # or as long as the unseen texts last
PIPELINE, ONNX = "transformers.pipeline", "ONNX Runtime fp32, sorted"
AIMS = {"default": {PIPELINE: 3.5, ONNX: 1.5}, "fast": {PIPELINE: 10, ONNX: 4}}


def throughput(bundles):
    models = {name: calibrant.load(path) for name, path in bundles._asdict().items()}
    with (
        local_broker() as broker,
        default_rig(broker, bundles.default) as first,
        default_rig(broker, bundles.fast) as second,
    ):
        rigs = {"default": first, "fast": second}
        readers = {name: Reader(rig) for name, rig in rigs.items()}
        for rig in rigs.values():
            rig.ready(rig.start("scorer"))
        rates = _rates(models, rigs, readers)
        unseen, delays = TEXTS[(ROUNDS + 1) * ROUND_TEXTS :], {}
        for name, rig in rigs.items():
            half = rates[name, "Kafka"] / 2
            delays[name] = (
                half,
                *np.percentile(latencies(rig, readers[name], unseen[: int(LATENCY_FOR_S * half)], half), [50, 99]),
            )
    show(["path", "reports/s"], [[", ".join(path), rate] for path, rate in rates.items()])
    show(
        ["latency at half the top rate", "reports/s", "p50 ms", "p99 ms"],
        [[name, *row] for name, row in delays.items()],
    )
    _show_arithmetic(models, rates)
    for name, aims in AIMS.items():
        for baseline, aim in aims.items():
            yield at_least(
                f"{name}, Kafka to Kafka, × {baseline}", rates[name, "Kafka"] / rates[baseline, "in memory"], aim
            )
        yield at_least(
            f"{name}, Kafka to Kafka, % of file to file", 100 * rates[name, "Kafka"] / rates[name, "file"], 85
        )
    yield at_most("fast, p99 latency in ms", delays["fast"][-1], 250)


def _rates(models, rigs, readers):
    """The contenders take turns, so that a busy minute is not charged to one of them alone."""
    bundle, folder, spent = models["default"].bundle, rigs["default"].folder, defaultdict(list)
    usual = {PIPELINE: baselines.pipeline(bundle), ONNX: baselines.onnx_runtime(bundle)}
    for turn in range(ROUNDS + 1):
        texts = TEXTS[turn * ROUND_TEXTS :][:ROUND_TEXTS]
        source = FileSource(save(pa.Table.from_pylist(records_of(texts, turn)), folder / "in.parquet"))
        for name, run in usual.items():
            some = texts[:: 40 if not turn else PIPELINE_EVERY if name == PIPELINE else 1]
            spent[name, "in memory"].append(seconds(run, some) * len(texts) / len(some))
        for name, rig in rigs.items():
            spent[name, "Kafka"].append(kafka_to_kafka(rig, readers[name], texts, turn))
            spent[name, "file"].append(seconds(score_file, models[name], source, folder / "out.parquet"))
    return {path: ROUNDS * ROUND_TEXTS / sum(times[1:]) for path, times in spent.items()}


def _show_arithmetic(models, rates):
    """Only the matrix products of real tokens count, so padding and everything else is loss."""
    rows, ceilings = [], {each: ceiling_flops(each) for each in {m.network.backend.precision for m in models.values()}}
    for name, model in models.items():
        tokens = np.array(
            list(map(len, model.network.reader.read(TEXTS[ROUND_TEXTS : (ROUNDS + 1) * ROUND_TEXTS]).ids))
        )
        shape, backend = model.bundle.encoder.architecture, model.network.backend
        a_layer = shape.hidden_size * tokens * (8 * shape.hidden_size + 4 * shape.intermediate_size + 4 * tokens)
        reached, ceiling = (
            rates[name, "Kafka"] * shape.num_hidden_layers * a_layer.mean(),
            ceilings[backend.precision],
        )
        rows.append([name, backend.name, tokens.mean(), reached / 1e9, ceiling / 1e9, f"{reached / ceiling:.0%}"])
    show(["bundle", "backend", "mean tokens", "GFLOP/s", "the CPU's ceiling", "share"], rows)
