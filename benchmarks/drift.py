"""False alarms and delays on CISS, beside a fixed ECE threshold and ADWIN. Usage: python -m benchmarks.drift BUNDLE"""

import json
import sys

import numpy as np
import pyarrow.parquet as pq
from river.drift import ADWIN
from scipy.special import expit, logit

from benchmarks.ciss import BINARY, DATA, Trained, embeddings
from benchmarks.output import show
from calibrant import metrics
from calibrant_models.drift.monitor import Scores
from calibrant_models.drift.replay import replay
from calibrant_models.drift.settings import MonitorSettings
from calibrant_models.drift.shifts import shifts

SHUFFLES, SETTINGS, CURVE = 20, MonitorSettings(), BINARY.index("curve")
ECE_LIMIT, ECE_WINDOW = 0.05, 500


def alerts(card, p, labels):
    rows = np.arange(len(p))
    scores = Scores(
        card, list(map(str, rows)), rows, p, p, np.ones(len(p)), np.full(len(p), np.nan), rows < 0, rows < 0
    )
    found = replay(scores, labels, SETTINGS)
    return [alert for alert in map(json.loads, found) if alert["state"] == "raised"]


def fixed_threshold(p, y):
    ends = range(ECE_WINDOW, len(p) + 1, 25)
    return [end for end in ends if metrics.ece(p[end - ECE_WINDOW : end], y[end - ECE_WINDOW : end]) > ECE_LIMIT]


def adwin(p, y):
    detector, found = ADWIN(), []
    for at, residual in enumerate(y - p, 1):
        detector.update(residual)
        found += [at] * detector.drift_detected
    return found


def alarms(name, card, p, labels):
    """For each variable, the numbers of labels at which the detector fired."""
    if name == "Calibrant":
        found = alerts(card, p, labels)
        return {
            variable: [a["labels"] for a in found if a["variable"] == variable]
            for variable in {a["variable"] for a in found}
        }
    detect = adwin if "ADWIN" in name else fixed_threshold
    return {variable: detect(p[y >= 0, at], y[y >= 0]) for at, variable in enumerate(BINARY) for y in [labels[:, at]]}


def compare(trained):
    card, rows = trained.bundle.card(), []
    p = trained.bundle.probabilities(np.vstack([trained.logits[part] for part in ("calibration", "held out")]))
    labels = np.vstack([trained.labels[part] for part in ("calibration", "held out")])
    for name in ("Calibrant", f"ECE of {ECE_WINDOW} labels > {ECE_LIMIT}", "River's ADWIN on y − p"):
        false, delays = 0, {0.5: [], 1.0: []}
        for rng in map(np.random.default_rng, range(SHUFFLES)):
            order = rng.permutation(len(p))
            false += any(alarms(name, card, p[order], labels[order]).values())
            for shift, found in delays.items():
                drifted, calm = np.full(labels.shape, -1), len(p) // 4
                drifted[:, CURVE] = labels[order, CURVE]
                drifted[calm:, CURVE] = rng.uniform(size=len(p) - calm) < expit(logit(p[order[calm:], CURVE]) + shift)
                before = (drifted[:calm, CURVE] >= 0).sum()
                found.append(
                    min(
                        (at - before for at in alarms(name, card, p[order], drifted).get("curve", []) if at > before),
                        default=np.inf,
                    )
                )
        rows.append(
            [
                name,
                f"{false} of {SHUFFLES}",
                *(f"{np.median(d):.0f} ({np.isfinite(d).sum()} found)" for d in delays.values()),
            ]
        )
    show(["detector", "shuffles with a false alarm", "median delay, shift +0.5", "shift +1.0"], rows)


def doubled_classes(trained):
    """After a quarter of the stream, a class that is seldom the answer takes twice its share of the labels.

    It takes them from reports whose answer it is not, and never from the answer, so the top class looks as before.
    """
    card, rows = trained.bundle.card(), []
    p = trained.bundle.probabilities(np.vstack([trained.logits[part] for part in ("calibration", "held out")]))
    truth = np.vstack([trained.labels[part] for part in ("calibration", "held out")])
    for name, outcome in (("injury", "serious"), ("injury", "moderate"), ("collision", "sideswipe_same")):
        column, code = list(card.spec.variables).index(name), card.spec.variables[name].classes.index(outcome)
        y, answers, delays = truth[:, column], p[:, card.spec.spans[name]].argmax(axis=1), []
        others = (y >= 0) & (y != code) & (answers != code)
        donors = others & (y != answers)
        donors = donors if donors.sum() >= (y == code).sum() else others  # too few answers are wrong to give as many
        for rng in map(np.random.default_rng, range(SHUFFLES)):
            order, labels = rng.permutation(np.flatnonzero(y >= 0)), np.full(truth.shape, -1)
            moved = donors & (rng.uniform(size=len(y)) < (y == code).sum() / donors.sum())
            moved[order[: (calm := len(order) // 4)]] = False
            labels[:, column] = np.where(moved, code, y)
            found = alarms("Calibrant", card, p[order], labels[order]).get(name, [])
            delays.append(min((at - calm for at in found if at > calm), default=np.inf))
        rows.append(
            [f"{name} = {outcome}", np.mean(y[y >= 0] == code), np.median(delays), int(np.isfinite(delays).sum())]
        )
    show(["class that doubles", "its share before", "median delay", f"found, of {SHUFFLES}"], rows)


def other_streams(trained):
    bundle, card, rows = trained.bundle, trained.bundle.card(), []
    sgo = embeddings(bundle.encoder, pq.read_table(DATA / "sgo" / "old-form.parquet")["text"].to_pylist(), "sgo")
    streams = {part: (trained.logits[part], trained.labels[part]) for part in ("held out", "2021")}
    streams["SGO, no labels"] = (bundle.head.logits(sgo), np.full((len(sgo), len(bundle.schema.variables)), -1))
    for name, (logits, labels) in streams.items():
        p = bundle.probabilities(logits)
        distances = [
            max(s.size for s in shifts(card, p[at : at + 500], SETTINGS)) for at in range(0, len(p) - 499, 500)
        ]
        found = alerts(card, p, labels)
        listed = [
            ", ".join(f"{a['variable']} at {a['records']:,}" for a in found if a["kind"] == kind) or "none"
            for kind in ("scores", "calibration")
        ]
        rows.append([name, f"{min(distances):.2f}–{max(distances):.2f}", *listed])
    show(["stream, in file order", "largest KS of a window", "score alerts", "calibration alerts"], rows)


if __name__ == "__main__":
    trained = Trained(sys.argv[1])
    other_streams(trained)
    doubled_classes(trained)
    compare(trained)
