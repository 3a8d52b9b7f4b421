"""The objective that RLCD is compared with, in the tests and the benchmarks."""

import numpy as np

from calibrant_models.training.linear import answer_probability


def plain_reward(z, codes):
    """The policy gradient with reward c, which drives the top probability to 1."""
    chance, gradient = answer_probability(z, codes)
    return 1 - (codes >= 0) * chance, np.where(codes[:, None] >= 0, -gradient, 0)
