"""Heads on fixed embeddings: their losses, their fit with a penalty chosen on held-out rows, and `--frozen`.

A loss takes logits and label codes, and gives each row's loss and its gradient. None of this needs torch.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np
from scipy import optimize
from scipy.special import softmax

from calibrant_kernels.arrays import Bools, Floats, Ints
from calibrant_kernels.likelihood import partial_log_loss
from calibrant_models.calibration.fitters import fit_identity, fit_platt, fit_vector, one_blas_thread
from calibrant_models.calibration.maps import AffineMap
from calibrant_models.calibration.selection import FOLDS
from calibrant_models.encoders.head import Head
from calibrant_models.outcomes import all_logits, indicators, named_classes, possible_classes
from calibrant_models.progress import Progress, silent
from calibrant_models.schema import Schema
from calibrant_models.training.parts import Part, Parts, group_folds
from calibrant_models.training.targets import Loss, Targets

PENALTIES = 10.0 ** np.arange(4, -1.1, -0.5)
BIAS_PENALTY = 0.05  # just enough to keep an unseen class finite
CURVATURE = 0.02  # a typical p(1 − p), for preconditioning
Objective = Callable[[Floats, Ints], tuple[Floats, Floats]]
CROSS_FIT_BELOW = 2000  # calibration rows


@dataclass(frozen=True)
class Features:
    """Embeddings turned to their principal axes, where a ridge fit is easy to precondition."""

    x: Floats  # float32, as the fit is bound by reading it
    centre: Floats
    axes: Floats
    variances: Floats

    @classmethod
    def of(cls, embeddings: Floats) -> "Features":
        centre = embeddings.mean(axis=0, dtype=np.float64)
        centred = embeddings - centre
        variances, axes = np.linalg.eigh(centred.T @ centred / len(centred))
        scale = float(variances.mean()) or 1.0
        axes /= np.sqrt(scale)
        return cls((centred @ axes).astype(np.float32), centre, axes, np.maximum(variances, 0) / scale)


@dataclass(frozen=True)
class Problem:
    features: Features
    prior: Head  # the fit shrinks toward it
    codes: Ints
    weights: Floats
    objective: Objective
    rescale: bool = False  # the prior ranks well but is on a scale of its own, so the labels set that first


def fit_linear(
    problem: Problem, prior_logits: Floats, folds: list[tuple[Bools, Bools]], final: Bools
) -> tuple[Head, Floats]:
    """The head fitted on the `final` rows, and each held-out row's logits from the fit that left it out.

    A fold is the rows to fit and the rows to hold out. Rows held out by no fold keep their prior logits.
    """
    features, width = problem.features, prior_logits.shape[1]
    thetas: list[Floats] = [np.zeros((features.x.shape[1] + 1, width))] * len(folds)
    held = np.any([rows for _, rows in folds], axis=0)
    best = (np.inf, PENALTIES[0], thetas[0], prior_logits)
    *scales, scale = (_scale(problem, prior_logits, rows) for rows in (*(fit for fit, _ in folds), final))
    offsets = [prior_logits * each.slope + each.shift for each in scales]
    with one_blas_thread():
        for penalty in PENALTIES:
            logits = prior_logits.astype(np.float64)
            for at, (fit, out) in enumerate(folds):
                thetas[at] = _solve(problem, offsets[at], fit, penalty, thetas[at])
                logits[out] = offsets[at][out] + features.x[out] @ thetas[at][:-1] + thetas[at][-1]
            loss = float(log_loss(logits[held], problem.codes[held])[0].sum())
            if loss < best[0]:
                best = (loss, penalty, thetas[0], logits)
            elif loss > 1.002 * best[0]:
                break
        theta = _solve(problem, prior_logits * scale.slope + scale.shift, final, best[1], best[2])
    change = features.axes @ theta[:-1]
    weight = problem.prior.weight * scale.slope + change
    bias = problem.prior.bias * scale.slope + scale.shift + theta[-1] - features.centre @ change
    return Head(weight.astype(np.float32), bias.astype(np.float32)), best[3]


def _scale(problem: Problem, prior_logits: Floats, rows: Bools) -> AffineMap:
    fit = fit_platt if prior_logits.shape[1] == 1 else fit_vector
    z = np.ascontiguousarray(prior_logits[rows], np.float64)
    return (fit if problem.rescale and rows.any() else fit_identity)(z, problem.codes[rows], problem.weights[rows])


def _solve(problem: Problem, offset: Floats, rows: Bools, penalty: float, start: Floats) -> Floats:
    x, z0, codes, w = problem.features.x[rows], offset[rows], problem.codes[rows], problem.weights[rows, None]
    ridge = np.r_[np.full(x.shape[1], penalty), BIAS_PENALTY][:, None]
    step = 1 / np.sqrt(CURVATURE * w.sum() * np.r_[problem.features.variances, 1][:, None] + ridge)

    def objective(flat: Floats) -> tuple[float, Floats]:
        theta = flat.reshape(start.shape) * step
        losses, gradient = problem.objective(z0 + x @ theta[:-1].astype(np.float32) + theta[-1], codes)
        gradient = gradient * w
        total = np.vstack([(gradient.T.astype(np.float32) @ x).T, gradient.sum(axis=0)]) + ridge * theta
        return float(w[:, 0] @ losses + (ridge * theta**2).sum() / 2), (total * step).ravel()

    options = {"maxiter": 200, "ftol": 1e-6}
    solution = optimize.minimize(objective, (start / step).ravel(), jac=True, method="L-BFGS-B", options=options)
    return np.asarray(solution.x.reshape(start.shape) * step)


def log_loss(z: Floats, codes: Ints) -> tuple[Floats, Floats]:
    """On feedback this is the partial-label likelihood: −log p_a if right, −log(1 − p_a) if wrong."""
    losses, gradient = partial_log_loss(all_logits(z), possible_classes(codes, max(z.shape[1], 2)))
    return losses, gradient[:, -z.shape[1] :]


def brier_loss(z: Floats, codes: Ints) -> tuple[Floats, Floats]:
    p = softmax(all_logits(z), axis=1)
    error = p - possible_classes(codes, p.shape[1])
    gradient = 2 * p * (error - (error * p).sum(axis=1, keepdims=True))
    return (error**2).sum(axis=1), gradient[:, -z.shape[1] :]


def rlcd(z: Floats, codes: Ints) -> tuple[Floats, Floats]:
    """The policy gradient with reward c − p_a. Weight each row by 1/μ_a, the chance that a was shown.

    (p_a/μ_a)·(c − p_a)·∇log p_a is minus the gradient of (c − p_a)²/2μ_a, so that is the loss.
    """
    chance, gradient = answer_probability(z, codes)
    reward = (codes >= 0) - chance
    return reward**2 / 2, -reward[:, None] * gradient


def answer_probability(z: Floats, codes: Ints) -> tuple[Floats, Floats]:
    """p_a, the probability of the answer that was judged, and its gradient."""
    p = softmax(all_logits(z), axis=1)
    answered = indicators(named_classes(codes), p.shape[1])
    chance = p[answered]
    return chance, (chance[:, None] * (answered - p))[:, -z.shape[1] :]


@dataclass(frozen=True)
class Fitted:
    """A head, and logits that are honest for the test rows and for `calibration_rows`."""

    head: Head
    logits: Floats
    calibration_rows: Ints


def is_small(parts: Parts) -> bool:
    return parts.random and len(parts.rows(Part.CALIBRATION)) < CROSS_FIT_BELOW


def fit_frozen(
    schema: Schema,
    embeddings: Floats,
    labels: Ints,
    parts: Parts,
    loss: Loss = "log",
    progress: Progress = silent,
    start: Head | None = None,
    taught: Collection[str] = (),
    settled: Collection[str] = (),
) -> Fitted:
    """A small table is cross-fitted: every row outside the test part both trains and calibrates.

    The `taught` variables begin at their part of `start`, and the `settled` ones keep it.
    """
    cross_fit = is_small(parts)
    rows = parts.rows(Part.TRAIN, Part.VALIDATION, *[Part.CALIBRATION] * cross_fit)
    if cross_fit:
        fold = group_folds(parts.groups[rows], FOLDS, 0)
        held_out = [fold == each for each in range(FOLDS)]
    else:
        held_out = [parts.of_row[rows] == Part.VALIDATION]
    features, bias = Features.of(embeddings[rows]), Targets.of(schema, labels[rows]).prevalence_bias(schema)
    heads, out_of_fold, objective = [], [], log_loss if loss == "log" else brier_loss
    for (name, span), codes in zip(schema.spans.items(), labels[rows].T, strict=True):
        head, known = Head(np.zeros((embeddings.shape[1], len(bias[span]))), bias[span]), codes >= 0
        if start and name in (*taught, *settled):
            head = Head(start.weight[:, span], start.bias[span])
        logits = head.logits(embeddings[rows])
        if name not in settled:
            problem = Problem(features, head, codes, np.ones(len(rows)), objective, rescale=name in taught)
            head, logits = fit_linear(problem, logits, [(known & ~held, held) for held in held_out], known)
        heads.append(head)
        out_of_fold.append(logits)
        progress("Fitting heads", len(heads), len(schema.variables))
    head = Head(np.hstack([each.weight for each in heads]), np.concatenate([each.bias for each in heads]))
    logits = head.logits(embeddings)
    if cross_fit:
        logits[rows] = np.hstack(out_of_fold)
    return Fitted(head, logits, rows if cross_fit else parts.rows(Part.CALIBRATION))
