import numpy as np
import pytest
from scipy.optimize import approx_fprime
from scipy.special import softmax

from calibrant_models.outcomes import ruled_out
from calibrant_models.training.linear import brier_loss, log_loss, rlcd
from tests.support.plain_reward import plain_reward


def expected_ascent(objective, z, q, mu):
    """Exactly, over every answer that could be shown and every truth."""
    total = np.zeros(len(z))
    for answer in np.arange(len(z)):
        for truth in range(len(z)):
            code = np.array([answer if answer == truth else ruled_out(answer)])
            total -= mu[answer] * q[truth] * objective(z[None], code)[1][0] / mu[answer]
    return total


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("logging", ["on-policy", "another policy"])
def test_rlcd_has_minus_half_the_brier_gradient_as_its_expectation(seed, logging):
    rng = np.random.default_rng(seed)
    z, q = rng.normal(size=4), rng.dirichlet(np.ones(4))
    p = softmax(z)
    mu = p if logging == "on-policy" else rng.dirichlet(np.ones(4))
    brier_gradient = approx_fprime(z, lambda at: q @ ((softmax(at) - np.eye(4)) ** 2).sum(axis=1))
    as_published = sum(
        mu[a] * q[y] * p[a] / mu[a] * ((a == y) - p[a]) * (np.eye(4)[a] - p) for a in range(4) for y in range(4)
    )
    np.testing.assert_allclose(expected_ascent(rlcd, z, q, mu), as_published, atol=1e-12)
    np.testing.assert_allclose(as_published, -brier_gradient / 2, atol=1e-6)


@pytest.mark.parametrize(("objective", "limit"), [(rlcd, 0.7), (plain_reward, 1.0)])
def test_rlcd_converges_to_the_truth_and_the_plain_reward_to_certainty(objective, limit):
    z = np.zeros(2)
    for _ in range(600):
        z += 3 * expected_ascent(objective, z, [0.7, 0.3], softmax(z))
    assert softmax(z)[0] == pytest.approx(limit, abs=0.002)


@pytest.mark.parametrize(
    ("objective", "code"), [(brier_loss, 1), *((o, c) for o in (log_loss, rlcd, plain_reward) for c in (1, -2))]
)
@pytest.mark.parametrize("width", [1, 3])
def test_each_gradient_is_that_of_its_loss(objective, code, width):
    z, codes = np.random.default_rng(0).normal(size=width), np.array([code])
    numeric = approx_fprime(z, lambda at: objective(at[None], codes)[0][0])
    np.testing.assert_allclose(objective(z[None], codes)[1][0], numeric, atol=1e-6)
