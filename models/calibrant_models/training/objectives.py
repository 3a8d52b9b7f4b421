"""Losses for a linear head. Each takes logits and label codes, and gives each row's loss and its gradient.

For right/wrong feedback, a right answer is coded as its class and a wrong one as that class ruled out.
"""

from collections.abc import Callable

from scipy.special import softmax

from calibrant_kernels.arrays import Floats, Ints
from calibrant_kernels.likelihood import partial_log_loss
from calibrant_models.outcomes import all_logits, indicators, named_classes, possible_classes

Objective = Callable[[Floats, Ints], tuple[Floats, Floats]]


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
