"""Every speed figure, each beside its baseline in the same run.

Usage: python -m benchmarks.speed DEFAULT_BUNDLE FAST_BUNDLE [kernels|throughput|plumbing|accuracy|scale|gpu ...]
"""

import itertools
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from scipy.special import softmax
from sklearn.isotonic import IsotonicRegression

import calibrant
from benchmarks import baselines, no_encoder
from benchmarks.ciss import DATA, labelled
from benchmarks.measuring import best_seconds, run_command, seconds
from benchmarks.output import show
from benchmarks.streaming import Reader, cpu_seconds, default_rig, faust_agent, kafka_to_kafka, latencies, records_of
from calibrant_kernels.cord import cord
from calibrant_kernels.maps import lookup
from calibrant_models.evaluation.decisions import Goals
from calibrant_models.evaluation.evaluate import evaluate_table
from calibrant_models.file_scoring import score_file
from calibrant_models.tables.source import TableSource
from calibrant_stream.broker import local_broker
from tests import twins
from tests.tiny import save

# Every distinct summary, shuffled. Within `throughput`, no contender meets one twice.
TEXTS = (
    np.random.default_rng(0)
    .permutation(sorted({*labelled("train").reports.texts, *labelled("test").reports.texts}))
    .tolist()
)
ROUNDS, ROUND_TEXTS, WARM_UP = 2, 2000, 2000
PIPELINE_EVERY = 3  # it is slow, and takes texts one by one, so a sample of each round gives its rate


def kernels(*_):
    rng = np.random.default_rng(0)
    z = rng.normal(0, 2, (20, 5000))
    fits = [IsotonicRegression(out_of_bounds="clip").fit(row, rng.logistic(size=5000) < row) for row in z]
    curves = (
        np.cumsum([0, *(len(fit.X_thresholds_) for fit in fits)]),
        np.concatenate([fit.X_thresholds_ for fit in fits]),
        np.concatenate([fit.y_thresholds_ for fit in fits]),
    )
    # Many batches in turn, or the branch predictor would learn the one. q is a vector scaling of z.
    batches = itertools.cycle(
        [(x, softmax(0.7 * x + rng.normal(0, 0.3, 20), axis=1)) for x in rng.normal(0, 2, (40, 256, 20))]
    )
    ours, numpy, sklearn = best_seconds(
        lambda: lookup(next(batches)[0], *curves),
        lambda: twins.lookup(next(batches)[0], *curves),
        lambda: [fit.predict(column) for fit, column in zip(fits, next(batches)[0].T, strict=True)],
    )
    repair, twin = best_seconds(
        lambda: cord(*next(batches), -0.1, 1e-6), lambda: twins.cord(*next(batches), -0.1, 1e-6)
    )
    rows = [["calibration lookup", ours * 1e6, numpy / ours, sklearn / ours], ["CORD", repair * 1e6, twin / repair, ""]]
    show(["kernel, 256 × 20", "µs", "× NumPy", "× scikit-learn"], rows)


def throughput(default, fast):
    models, spent = {"default": calibrant.load(default), "fast": calibrant.load(fast)}, defaultdict(list)
    usual = {
        "transformers.pipeline": baselines.pipeline(models["default"].bundle),
        "ONNX Runtime fp32, sorted": baselines.onnx_runtime(models["default"].bundle),
    }
    with local_broker() as broker, default_rig(broker, default) as first, default_rig(broker, fast) as second:
        rigs = {"default": first, "fast": second}
        readers = {name: Reader(rig) for name, rig in rigs.items()}
        for rig in rigs.values():
            rig.ready(rig.start("scorer"))
        for turn in range(ROUNDS + 1):  # the first only warms up
            texts = TEXTS[turn * ROUND_TEXTS :][:ROUND_TEXTS]
            source = TableSource(save(pa.Table.from_pylist(records_of(texts, turn)), first.folder / "in.parquet"))
            for name, run in usual.items():
                some = texts[:: 40 if not turn else PIPELINE_EVERY if "pipeline" in name else 1]
                spent[name].append(seconds(run, some) * len(texts) / len(some))
            for name, rig in rigs.items():
                spent[f"{name}, Kafka to Kafka"].append(kafka_to_kafka(rig, readers[name], texts, turn))
                spent[f"{name}, file to file"].append(
                    seconds(score_file, models[name], source, first.folder / "out.parquet")
                )
        rates = {name: ROUNDS * ROUND_TEXTS / sum(times[1:]) for name, times in spent.items()}
        unseen, delays = TEXTS[(ROUNDS + 1) * ROUND_TEXTS :], []
        for name, rig in rigs.items():
            half = rates[f"{name}, Kafka to Kafka"] / 2
            delays.append(
                [name, half, *np.percentile(latencies(rig, readers[name], unseen[: int(20 * half)], half), [50, 99])]
            )
    show(
        ["path", "reports/s", *(f"× {name}" for name in usual)],
        [[name, rate, *(rate / rates[n] for n in usual)] for name, rate in rates.items()],
    )
    ceiling, rows = baselines.bf16_flops(), []
    for name, model in models.items():
        tokens = np.array(
            [len(ids) for ids in model.network.reader.read(TEXTS[ROUND_TEXTS : (ROUNDS + 1) * ROUND_TEXTS]).ids]
        )
        shape, rate = model.bundle.encoder.architecture, rates[f"{name}, Kafka to Kafka"]
        flops = (
            shape.num_hidden_layers
            * shape.hidden_size
            * np.mean(tokens * (8 * shape.hidden_size + 4 * shape.intermediate_size + 4 * tokens))
        )
        rows.append(
            [
                name,
                model.network.backend.name,
                tokens.mean(),
                f"{rate / rates[f'{name}, file to file']:.0%}",
                f"{rate * flops / ceiling:.0%}",
            ]
        )
    show(["bundle", "backend", "mean tokens", "Kafka against file", f"share of {ceiling / 1e9:.0f} bf16 GFLOP/s"], rows)
    show(["latency at half the top rate", "reports/s", "p50 ms", "p99 ms"], delays)


def plumbing(default, _, records=60_000):
    texts = list(itertools.islice(itertools.cycle(TEXTS), records))
    with local_broker() as broker, default_rig(broker, default) as rig:
        scorer, reader = rig.ready(rig.start("scorer", no_encoder.PRELUDE)), Reader(rig)
        kafka_to_kafka(rig, reader, texts[:1024], "warm")
        before = cpu_seconds(scorer)
        kafka_to_kafka(rig, reader, texts, "timed")
        ours = (cpu_seconds(scorer) - before) / records
        rig.stop(scorer)
        faust = faust_agent("score", rig, records)[1]
    show(
        ["CPU µs a record without the encoder: Calibrant", "a Faust agent", "ratio"],
        [[ours * 1e6, faust * 1e6, faust / ours]],
    )


def accuracy(*bundles):
    rows = []
    for name, path in zip(("default", "fast"), bundles, strict=True):
        found = evaluate_table(calibrant.load(path), TableSource(DATA / "ciss" / "test.parquet"), Goals())
        collision = found.variables["collision"]
        rows.append(
            [name, found.macro_auc, collision.accuracy, found.mean_ece, found.mean_ece_noise_floor, collision.tpcr]
        )
    show(["bundle", "macro AUC", "collision accuracy", "mean ECE", "noise floor", "TPCR"], rows)


def scale(_, fast):
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for size in (50_000, 500_000):
            texts = (f"Case {n}. {text}" for n, text in zip(range(size), itertools.cycle(TEXTS)))
            table = save(pa.Table.from_pylist(records_of(texts, "row")), Path(scratch) / "in.csv")
            took, cpu, peak = run_command("score", fast, table, "--out", Path(scratch) / "out.parquet")
            rows.append([size, took, cpu, size / took, peak])
    show(["score with --fast, rows", "seconds", "CPU seconds", "rows/s", "peak MB"], rows)


def gpu(default, _):
    if not torch.cuda.is_available():
        return print("There is no GPU here, so the GPU backends were not timed.\n")
    with tempfile.TemporaryDirectory() as scratch:
        contenders = {
            "sentence-transformers FP16": baselines.sentence_transformers_fp16(calibrant.load(default).bundle, scratch)
        }
        for backend in ("tensorrt", "torch-cuda"):
            try:
                contenders[backend] = calibrant.load(default, backend=backend).score
            except calibrant.UserError as error:
                print(error)
        rates = {}
        for name, run in contenders.items():
            run(TEXTS[:WARM_UP])
            rates[name] = len(TEXTS[WARM_UP:]) / seconds(run, TEXTS[WARM_UP:])
    base = rates["sentence-transformers FP16"]
    return show(
        [torch.cuda.get_device_name(), "texts/s", "× sentence-transformers"],
        [[n, r, r / base] for n, r in rates.items()],
    )


if __name__ == "__main__":
    sections = {each.__name__: each for each in (kernels, throughput, plumbing, accuracy, scale, gpu)}
    for section in sys.argv[3:] or sections:
        sections[section](*sys.argv[1:3])
