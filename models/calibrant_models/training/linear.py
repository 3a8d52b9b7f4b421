"""One variable's head on fixed embeddings, with its penalty chosen on held-out rows."""

from dataclasses import dataclass

import numpy as np
from scipy import optimize

from calibrant_kernels.arrays import Bools, Floats, Ints
from calibrant_models.calibration.blas import one_blas_thread
from calibrant_models.encoders.head import Head
from calibrant_models.training.objectives import Objective, log_loss

PENALTIES = 10.0 ** np.arange(4, -1.1, -0.5)
BIAS_PENALTY = 0.05  # just enough to keep an unseen class finite
CURVATURE = 0.02  # a typical p(1 − p), for preconditioning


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
    with one_blas_thread():
        for penalty in PENALTIES:
            logits = prior_logits.astype(np.float64)
            for at, (fit, out) in enumerate(folds):
                thetas[at] = _solve(problem, prior_logits, fit, penalty, thetas[at])
                logits[out] += features.x[out] @ thetas[at][:-1] + thetas[at][-1]
            loss = float(log_loss(logits[held], problem.codes[held])[0].sum())
            if loss < best[0]:
                best = (loss, penalty, thetas[0], logits)
            elif loss > 1.002 * best[0]:
                break
        theta = _solve(problem, prior_logits, final, best[1], best[2])
    change = features.axes @ theta[:-1]
    weight, bias = problem.prior.weight + change, problem.prior.bias + theta[-1] - features.centre @ change
    return Head(weight.astype(np.float32), bias.astype(np.float32)), best[3]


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
