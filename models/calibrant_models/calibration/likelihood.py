"""The log likelihood of labels that may only narrow the class down."""

import numpy as np

from calibrant_kernels.arrays import Bools, Floats


def all_logits(z: Floats) -> Floats:
    """One logit a class: a binary z is the softmax of (0, z)."""
    return np.hstack([np.zeros_like(z), z]) if z.shape[1] == 1 else z


def softmax(z: Floats) -> tuple[Floats, Floats]:
    """The probabilities, and the log of what they were divided by."""
    top = z.max(axis=1, keepdims=True)
    mass = np.exp(z - top)
    total = mass.sum(axis=1, keepdims=True)
    return mass / total, (top + np.log(total))[:, 0]


def partial_log_loss(z: Floats, possible: Bools) -> tuple[Floats, Floats]:
    """Each row's −log of the mass on its possible classes, and the gradient in z."""
    full = all_logits(z)
    p, log_total = softmax(full)
    given_label, log_possible = softmax(np.where(possible, full, -np.inf))
    return log_total - log_possible, (p - given_label)[:, -z.shape[1] :]
