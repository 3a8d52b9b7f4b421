"""Each kernel again, in plain vectorised NumPy: the tests' reference and the benchmarks' baseline."""

import numpy as np
from scipy.special import expit, logit, softmax


def cord(z, q, eta, margin):
    rows, k = np.arange(len(q)), q.shape[1]
    q = np.where((q == 0).any(axis=1, keepdims=True), (1 - 1e-10) * q + 1e-10 / k, q)
    a = z.argmax(axis=1)
    b, alpha = q[rows, a], q.copy()
    alpha[rows, a] = 0
    alpha /= alpha.sum(axis=1, keepdims=True)
    rho = alpha.max(axis=1)
    g = np.where(q.argmax(axis=1) == a, b, (b + softmax(z, axis=1)[rows, a]) / 2)
    d = np.sqrt((1 - eta) ** 2 + 4 * eta * g)
    u = 2 * g / (1 - eta + d) if eta <= 1 else (eta - 1 + d) / (2 * eta)
    s = np.clip(u, rho / (1 + rho) + margin, 1 - margin)
    out = (1 - s)[:, None] * alpha
    out[rows, a] = s
    return out


def lookup(x, starts, knots, values):
    """Inside the knots."""
    spans = map(slice, starts[:-1], starts[1:])
    return np.column_stack(
        [np.interp(column, knots[span], values[span]) for column, span in zip(x.T, spans, strict=True)]
    )


def ece(p, y, bins=15):
    at = np.clip(np.ceil(p * bins).astype(int) - 1, 0, bins - 1)
    return abs(np.bincount(at, p - y)).sum() / len(p)


def shifted_sums(groups, w, p, odds_ratios):
    q = np.nan_to_num(expit(logit(p)[..., None] + np.log(odds_ratios[groups])))
    members = groups == np.arange(len(odds_ratios))[:, None]
    return np.tensordot(members * w, q, 1), np.tensordot(members * w**2, q * (1 - q), 1)
