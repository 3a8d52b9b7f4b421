"""Heads on the pretrained encoder's embeddings. This needs no torch."""

from dataclasses import dataclass

import numpy as np

from calibrant_kernels.arrays import Floats, Ints
from calibrant_models.calibration.selection import FOLDS
from calibrant_models.encoders.head import Head
from calibrant_models.progress import Progress, silent
from calibrant_models.schema import Schema
from calibrant_models.training.linear import Features, Problem, fit_linear
from calibrant_models.training.objectives import brier_loss, log_loss
from calibrant_models.training.parts import Part, Parts, group_folds
from calibrant_models.training.targets import Loss, Targets

CROSS_FIT_BELOW = 2000  # calibration rows


@dataclass(frozen=True)
class Fitted:
    """A head, and logits that are honest for the test rows and for `calibration_rows`."""

    head: Head
    logits: Floats
    calibration_rows: Ints


def fit_frozen(
    schema: Schema, embeddings: Floats, labels: Ints, parts: Parts, loss: Loss = "log", progress: Progress = silent
) -> Fitted:
    """A small table is cross-fitted: every row outside the test part both trains and calibrates."""
    cross_fit = parts.random and len(parts.rows(Part.CALIBRATION)) < CROSS_FIT_BELOW
    rows = parts.rows(Part.TRAIN, Part.VALIDATION, *[Part.CALIBRATION] * cross_fit)
    if cross_fit:
        fold = group_folds(parts.groups[rows], FOLDS, 0)
        held_out = [fold == each for each in range(FOLDS)]
    else:
        held_out = [parts.of_row[rows] == Part.VALIDATION]
    features, bias = Features.of(embeddings[rows]), Targets.of(schema, labels[rows]).prevalence_bias(schema)
    heads, out_of_fold = [], []
    for span, codes in zip(schema.spans.values(), labels[rows].T, strict=True):
        prior, known = Head(np.zeros((embeddings.shape[1], len(bias[span]))), bias[span]), codes >= 0
        problem = Problem(features, prior, codes, np.ones(len(rows)), log_loss if loss == "log" else brier_loss)
        folds = [(known & ~held, held) for held in held_out]
        head, logits = fit_linear(problem, np.tile(bias[span], (len(rows), 1)), folds, known)
        heads.append(head)
        out_of_fold.append(logits)
        progress("Fitting heads", len(heads), len(schema.variables))
    head = Head(np.hstack([each.weight for each in heads]), np.concatenate([each.bias for each in heads]))
    logits = head.logits(embeddings)
    if cross_fit:
        logits[rows] = np.hstack(out_of_fold)
    return Fitted(head, logits, rows if cross_fit else parts.rows(Part.CALIBRATION))
