"""The GPU backends, from texts to calibrated columns, against sentence-transformers, from texts to embeddings."""

import tempfile
from pathlib import Path

import torch

import calibrant
from benchmarks.measuring import seconds
from benchmarks.output import show
from benchmarks.speed import baselines
from benchmarks.speed.inputs import TEXTS
from benchmarks.speed.targets import at_least
from calibrant_models.bundle import load_bundle

WARM_UP = 2000
BASELINE = "sentence-transformers FP16"


def gpu(bundles):
    if not torch.cuda.is_available():
        print("There is no GPU here, so the GPU backends were not timed.\n")
        return
    with tempfile.TemporaryDirectory() as scratch:
        contenders = {BASELINE: baselines.sentence_transformers_fp16(load_bundle(Path(bundles.default)), scratch)}
        for backend in ("tensorrt", "torch-cuda"):
            try:
                contenders[backend] = calibrant.load(bundles.default, backend=backend).score
                contenders[f"{backend}, --fast"] = calibrant.load(bundles.fast, backend=backend).score
            except calibrant.UserError as error:
                print(f"{error}\n")
        rates = {}
        for name, run in contenders.items():
            run(TEXTS[:WARM_UP])
            rates[name] = len(TEXTS[WARM_UP:]) / seconds(run, TEXTS[WARM_UP:])
    show([torch.cuda.get_device_name(), "texts/s"], rates.items())
    base = rates.pop(BASELINE)
    yield from (at_least(f"{name}, × {BASELINE}", rate / base, 2) for name, rate in rates.items())
