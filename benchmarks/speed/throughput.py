"""File to file and Kafka to Kafka against the usual ways, and latency at half the top rate.

No contender meets a text twice while its rate is taken, and each word cache starts cold.
"""

import itertools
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
from calibrant_models.encoders.conv.weights import Conv
from calibrant_stream.local.broker import local_broker
from tests.support.tiny import save

ROUNDS = 2
WARM_UP = [" ".join(["The car left the road."] * (n % 30 + 1)) for n in range(120)]  # it teaches a cache five words
PIPELINE, ONNX = "transformers.pipeline", "ONNX Runtime fp32, sorted"
EVERY = {PIPELINE: 35, ONNX: 12, "default": 12, "fast": 1}  # the slow ones take a sample of each round
LATENCY_FOR_S = 12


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
        rates, delays = _rates(models, rigs, readers), []
        for name, rig in rigs.items():
            half = rates[name, "Kafka"] / 2
            texts = list(itertools.islice(itertools.cycle(TEXTS), int(LATENCY_FOR_S * half)))
            delays.append([name, half, *np.percentile(latencies(rig, readers[name], texts, half), [50, 99])])
    times = {path: rate / rates[PIPELINE, "in memory"] for path, rate in rates.items()}
    show(["path", "reports/s", f"× {PIPELINE}"], [[", ".join(path), rates[path], times[path]] for path in rates])
    show(["latency at half the top rate", "reports/s", "p50 ms", "p99 ms"], delays)
    _show_arithmetic(models, rates)
    yield at_least(f"fast, file to file, × {PIPELINE}", times["fast", "file"], 100)
    if ("fast without bf16", "file") in times:
        yield at_least(f"fast without bf16, file to file, × {PIPELINE}", times["fast without bf16", "file"], 60)
    yield at_least(f"fast, Kafka to Kafka, × {PIPELINE}", times["fast", "Kafka"], 60)
    yield at_least(f"default, file to file, × {ONNX}", rates["default", "file"] / rates[ONNX, "in memory"], 1)
    yield at_most("fast, p99 latency in ms", delays[-1][-1], 150)


def _rates(models, rigs, readers):
    """The contenders take turns, so that a busy minute is not charged to one of them alone."""
    bundle, folder, spent, files = models["default"].bundle, rigs["default"].folder, defaultdict(list), dict(models)
    if models["fast"].network.backend.precision == "bf16":
        files["fast without bf16"] = calibrant.load(rigs["fast"].config.bundle, backend="openvino-fp32")
    usual = {PIPELINE: baselines.pipeline(bundle), ONNX: baselines.onnx_runtime(bundle)}
    for turn, texts in enumerate([WARM_UP, *(TEXTS[at::ROUNDS] for at in range(ROUNDS))]):
        share = {name: texts[:: EVERY.get(name, 1) if turn else 1] for name in [*usual, *files]}
        for name, run in usual.items():
            spent[name, "in memory"].append(seconds(run, share[name]) / len(share[name]))
        for name, model in files.items():
            source = FileSource(save(pa.Table.from_pylist(records_of(share[name], turn)), folder / "in.parquet"))
            spent[name, "file"].append(seconds(score_file, model, source, folder / "out.parquet") / len(share[name]))
        for name, rig in rigs.items():
            spent[name, "Kafka"].append(kafka_to_kafka(rig, readers[name], share[name], turn) / len(share[name]))
    return {path: 1 / np.mean(times[1:]) for path, times in spent.items()}


def _show_arithmetic(models, rates):
    """Only the matrix products of real tokens count, so padding and everything else is loss."""
    rows, ceilings = [], {each: ceiling_flops(each) for each in {m.network.backend.precision for m in models.values()}}
    for name, model in models.items():
        tokens = np.array(list(map(len, model.network.reader.read(TEXTS).ids)))
        shape, backend = model.bundle.encoder.architecture, model.network.backend
        if isinstance(model.bundle.encoder, Conv):
            a_token = len(shape.dilations) * 6 * shape.width**2
        else:
            a_layer = shape.hidden_size * (8 * shape.hidden_size + 4 * shape.intermediate_size + 4 * tokens)
            a_token = shape.num_hidden_layers * a_layer
        reached, ceiling = rates[name, "file"] * np.mean(a_token * tokens), ceilings[backend.precision]
        rows.append([name, backend.name, tokens.mean(), reached / 1e9, ceiling / 1e9, f"{reached / ceiling:.0%}"])
    show(["file to file", "backend", "mean tokens", "GFLOP/s", "the CPU's ceiling", "share"], rows)
