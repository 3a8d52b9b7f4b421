"""Labels chosen by `review` against random ones, on CISS with a frozen encoder. Means over five seeds.

Each arm has 300 random labels held out for calibration and starts from 300 more. Three rounds add 300 each.
"""

from collections import defaultdict

import numpy as np
from sklearn.metrics import average_precision_score

from benchmarks.ciss import BINARY, SCHEMA, embeddings, labelled
from benchmarks.output import show
from calibrant.analysis.review.choice import choose, criteria_from_scores
from calibrant_models.encoders.bert.weights import load_pretrained
from calibrant_models.schema import DEFAULT_ENCODER
from calibrant_models.training.calibrate import calibrate
from calibrant_models.training.linear import fit_frozen
from calibrant_models.training.parts import Part, Parts

STEP, ROUNDS, RANDOM_SIZES = 300, 3, (600, 900, 1200, 1500, 2000, 2500, 3000)


def fit(x, labels, rows):
    """The first STEP rows are held out: they choose the penalty and calibrate, and never train."""
    held = rows[:STEP]
    parts = Parts(
        np.where(np.arange(len(rows)) < STEP, Part.VALIDATION, Part.TRAIN), np.arange(len(rows)), random=False
    )
    head = fit_frozen(SCHEMA, x[rows], labels[rows], parts).head
    return head, calibrate(SCHEMA, head.logits(x[held]), labels[held], np.ones(STEP))


def main():
    encoder, results = load_pretrained(DEFAULT_ENCODER), defaultdict(list)
    x, test_x = (embeddings(encoder, labelled(part).reports.texts, part) for part in ("train", "test"))
    labels, truth = labelled("train").labels, labelled("test").labels

    def precision(head):
        z = head.logits(test_x)
        return np.mean(
            [average_precision_score(y[y >= 0], z[y >= 0, at]) for at, y in enumerate(truth.T[: len(BINARY)])]
        )

    for seed in range(5):
        order = np.random.default_rng(seed).permutation(len(x))
        for size in RANDOM_SIZES:
            results["random", size].append(precision(fit(x, labels, order[:size])[0]))
        rows = order[: 2 * STEP]
        for _ in range(ROUNDS + 1):
            head, maps = fit(x, labels, rows)
            results["review", len(rows)].append(precision(head))
            z = head.logits(x)
            criteria = [
                criterion
                for name, span in SCHEMA.spans.items()
                for criterion in criteria_from_scores(name, maps[name].apply(z[:, span]))
            ]
            rows = np.r_[rows, list(choose(criteria, x, np.setdiff1d(order, rows), STEP))]
    curve = [np.mean(results["random", size]) for size in RANDOM_SIZES]
    active = [np.mean(found) if (found := results.get(("review", size))) else "" for size in RANDOM_SIZES]
    matched = [mean and round(np.interp(mean, curve, RANDOM_SIZES)) for mean in active]
    show(
        ["labels", "random: macro average precision", "review", "random labels to match"],
        zip(RANDOM_SIZES, curve, active, matched, strict=True),
    )


if __name__ == "__main__":
    main()
