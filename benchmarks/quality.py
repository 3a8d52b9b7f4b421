"""Calibrators, decisions and aggregates on CISS. Usage: python -m benchmarks.quality BUNDLE"""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.calibration import CalibratedClassifierCV
from sklearn.frozen import FrozenEstimator

from benchmarks.ciss import BINARY, SCHEMA, Trained, embeddings, labelled, parts_of
from benchmarks.output import show
from calibrant import Calibrator, metrics
from calibrant.analysis.aggregation.aggregate import aggregate
from calibrant.tables.source import FileSource
from calibrant_models.encoders.bert.weights import load_pretrained
from calibrant_models.evaluation.decisions import costs
from calibrant_models.policy import Rule
from calibrant_models.reports.parser import Reports
from calibrant_models.schema import DEFAULT_ENCODER, Schema
from calibrant_models.scoring.model import Model
from calibrant_models.scoring.network import Encoded
from calibrant_models.training.calibrate import calibrate
from calibrant_models.training.linear import fit_frozen
from tests.support.tiny import save


class Logits(ClassifierMixin, BaseEstimator):
    def fit(self, z, y):
        self.classes_ = np.array([0, 1])
        return self

    def decision_function(self, z):
        return z[:, 0]

    def predict(self, z):
        return (z[:, 0] > 0).astype(int)


def known(trained, part, column):
    rows = trained.labels[part][:, column] >= 0
    return trained.logits[part][rows, column : column + 1].astype(float), trained.labels[part][rows, column]


def against_scikit_learn(trained):
    losses = {name: [] for name in ("auto", "sigmoid", "isotonic", "temperature")}
    for column in range(len(BINARY)):
        (z, y), (asked, truth) = known(trained, "calibration", column), known(trained, "2021", column)
        for name, found in losses.items():
            fitted = (
                Calibrator()
                if name == "auto"
                else CalibratedClassifierCV(FrozenEstimator(Logits().fit(z, y)), method=name)
            )
            found.append(metrics.log_loss(fitted.fit(z, y).predict_proba(asked).clip(1e-15, 1 - 1e-15), truth))
    show(["calibrator", "mean test log loss"], [[name, np.mean(found)] for name, found in losses.items()])


def policy_costs(trained):
    totals = np.zeros(3)
    for column, name in enumerate(BINARY):
        z, y = known(trained, "2021", column)
        p = trained.bundle.calibrations[name].apply(z)
        found = costs(Rule(false_positive_cost=1, false_negative_cost=9), p, y, np.ones(len(y)))
        totals += found.realised_cost, found.expected_cost, np.where(p[:, 0] >= 0.5, 1 - y, 9 * y).mean()
    show(
        ["cost at 9 to 1", "expected", "at a threshold of 0.5", "saved", "off its expectation"],
        [[*totals, 1 - totals[0] / totals[2], totals[0] / totals[1] - 1]],
    )


def scored_file(bundle, logits, path, **columns):
    test, rows = labelled("test").reports, len(logits)
    model, encoded = Model(bundle, None), Encoded(None, logits, np.zeros(rows, np.int8), np.zeros(rows, bool))
    table = model.tabulate(Reports(test.texts, test.fields), encoded, 0)
    return FileSource(save(pa.table(table.to_pydict() | columns), path))


def weighted_rate(trained, folder):
    weights = {part: np.array(labelled(part).chunks[0].cells["survey_weight"]) for part in ("train", "test")}
    maps = calibrate(
        SCHEMA,
        trained.logits["calibration"],
        trained.labels["calibration"],
        weights["train"][trained.rows["calibration"]],
    )
    bundle = replace(trained.bundle, calibrations=maps)
    source = scored_file(bundle, trained.logits["2021"], folder / "weighted.parquet", w=weights["test"])
    [row] = [
        r
        for r in aggregate(source, [], weight="w", cards=[bundle.card()]).table.to_pylist()
        if r["variable"] == "serious_injury"
    ]
    y = trained.labels["2021"][:, BINARY.index("serious_injury")]
    observed = np.average(y[y >= 0], weights=weights["test"][y >= 0])
    show(
        ["weighted serious injury", "low", "high", "observed"],
        [[row["rate"], row["rate_low"], row["rate_high"], observed]],
    )


def small_tables():
    train, schema = labelled("train"), Schema(variables={name: SCHEMA.variables[name] for name in BINARY})
    x, labels, ratios = (
        embeddings(load_pretrained(DEFAULT_ENCODER), train.reports.texts, "train"),
        train.labels[:, : len(BINARY)],
        [],
    )
    for seed in range(10):
        used, unused = np.split(np.random.default_rng(seed).permutation(len(x)), [3000])
        fitted = fit_frozen(schema, x[used], labels[used], parts_of(used, seed))
        rows, z = fitted.calibration_rows, fitted.head.logits(x[unused])
        for at, each in enumerate(
            calibrate(schema, fitted.logits[rows], labels[used][rows], np.ones(len(rows))).values()
        ):
            y = labels[unused, at]
            ratios.append(each.apply(z[y >= 0, at : at + 1]).sum() / y[y >= 0].sum())
    show(
        ["3,000 labels: totals within 25%", "least ratio", "greatest"],
        [[np.mean(abs(np.array(ratios) - 1) <= 0.25), min(ratios), max(ratios)]],
    )


if __name__ == "__main__":
    trained = Trained(sys.argv[1])
    against_scikit_learn(trained)
    policy_costs(trained)
    with tempfile.TemporaryDirectory() as scratch:
        weighted_rate(trained, Path(scratch))
    small_tables()
