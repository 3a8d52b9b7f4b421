"""What the smaller encoder costs, on the 2021 reports."""

import calibrant
from benchmarks.ciss import DATA
from benchmarks.output import show
from benchmarks.speed.targets import at_most
from calibrant.tables.source import FileSource
from calibrant_models.evaluation.decisions import Goals
from calibrant_models.evaluation.evaluate import evaluate_table


def accuracy(bundles):
    source = FileSource(DATA / "ciss" / "test.parquet")
    default, fast = (evaluate_table(calibrant.load(path), source, Goals()) for path in bundles)
    rows = [
        [
            name,
            e.macro_auc,
            e.variables["collision"].accuracy,
            e.mean_ece,
            e.mean_ece_noise_floor,
            e.variables["collision"].tpcr,
        ]
        for name, e in zip(bundles._fields, (default, fast), strict=True)
    ]
    show(["bundle", "macro AUC", "collision accuracy", "mean ECE", "noise floor", "TPCR"], rows)
    points = 100 * (default.variables["collision"].accuracy - fast.variables["collision"].accuracy)
    yield at_most("fast, macro AUC below the default's", default.macro_auc - fast.macro_auc, 0.005)
    yield at_most("fast, points of collision accuracy below the default's", points, 1)
    yield at_most("fast, mean ECE", fast.mean_ece, 0.025)
