"""Learning CISS collision from right/wrong feedback, starting from 200 labels. Means over five seeds."""

from collections import defaultdict

import numpy as np

from benchmarks.ciss import SCHEMA, embeddings, labelled, parts_of
from benchmarks.output import show
from calibrant import metrics
from calibrant_kernels.decisions import draw
from calibrant_models.calibration.maps import uncalibrated
from calibrant_models.encoders.bert.weights import load_pretrained
from calibrant_models.reports.feedback import feedback_codes
from calibrant_models.schema import DEFAULT_ENCODER, Schema
from calibrant_models.training.calibrate import calibrate_variable
from calibrant_models.training.learn import LEAST_CHANCE, TEST_FOLDS, Answers, update_head
from calibrant_models.training.linear import fit_frozen, log_loss, rlcd
from calibrant_models.training.parts import group_folds
from tests.support.plain_reward import plain_reward

VARIABLE, COLUMN = SCHEMA.variables["collision"], list(SCHEMA.variables).index("collision")
OBJECTIVES = {"plain reward": plain_reward, "RLCD": rlcd, "partial-label likelihood": log_loss}


def one_seed(seed, x, y, judge):
    rng = np.random.default_rng(seed)
    first, rest = np.split(rng.permutation(np.flatnonzero(y >= 0)), [200])
    start = fit_frozen(Schema(variables={"collision": VARIABLE}), x[first], y[first, None], parts_of(first, seed))
    rows = start.calibration_rows
    calibration = calibrate_variable(VARIABLE, start.logits[rows], y[first][rows], np.ones(len(rows)))
    yield ("start", ""), judge(start.head, calibration)

    def learned(codes, importance, objective):
        answers = Answers(x[rest], codes, importance, np.ones(len(rest)), rest)
        return judge(
            *update_head(VARIABLE, start.head, answers, group_folds(rest, TEST_FOLDS, seed) > 0, objective)[:2]
        )

    p = calibration.apply(start.head.logits(x[rest]))
    for logging, shown in {"greedy": p.argmax(axis=1), "sampled": draw(p, rng.uniform(size=len(p)))}.items():
        codes = feedback_codes(shown, shown == y[rest], binary=False)
        chance = p[np.arange(len(p)), shown] if logging == "sampled" else np.ones(len(p))
        for name, objective in OBJECTIVES.items():
            importance = np.ones(len(p)) if objective is log_loss else 1 / np.maximum(chance, LEAST_CHANCE)
            yield (name, logging), learned(codes, importance, objective)
    yield ("full labels", ""), learned(y[rest], np.ones(len(rest)), log_loss)


def main():
    encoder, results = load_pretrained(DEFAULT_ENCODER), defaultdict(list)
    x, test_x = (embeddings(encoder, labelled(part).reports.texts, part) for part in ("train", "test"))
    y, truth = (labelled(part).labels[:, COLUMN] for part in ("train", "test"))
    test_x, truth = test_x[truth >= 0], truth[truth >= 0]

    def judge(head, calibration):
        z = head.logits(test_x)
        p = calibration.apply(z)
        return (
            np.mean(p.argmax(axis=1) == truth),
            metrics.brier(p, truth),
            metrics.ece(uncalibrated(z), truth),
            metrics.ece(p, truth),
        )

    for seed in range(5):
        for key, figures in one_seed(seed, x, y, judge):
            results[key].append(figures)
    means = {key: np.mean(figures, axis=0) for key, figures in results.items()}
    worst, best = means["start", ""][1], means["full labels", ""][1]
    rows = [[*key, *figures, f"{(worst - figures[1]) / (worst - best):.0%}"] for key, figures in means.items()]
    show(["method", "logging", "accuracy", "Brier", "ECE before recalibration", "after", "Brier gap closed"], rows)


if __name__ == "__main__":
    main()
