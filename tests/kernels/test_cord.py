import numpy as np
import pytest

from calibrant_kernels.cord import cord, fit_eta
from tests.support import twins

EXAMPLES = [
    ([2, 1, 0], [0.6, 0.3, 0.1], [0.578877, 0.315842, 0.105281]),
    ([1, 0.8, -1], [0.4, 0.5, 0.1], [0.454545, 0.454545, 0.090909]),
    ([0, 3, 1], [0.1, 0.8, 0.1], [0.107302, 0.785395, 0.107302]),
    ([0, 0, 2], [0.2, 0.1, 0.7], [0.212545, 0.106273, 0.681182]),
    ([3, 0, 0], [0.9, 0.06, 0.04], [0.891627, 0.065024, 0.043349]),
    ([3, 1, 0], [0.4, 0.45, 0.15], [0.601121, 0.299159, 0.099720]),
    ([0.2, 0, -1], [0.2, 0.7, 0.1], [0.466667, 0.466667, 0.066667]),
    ([1, 1, 0], [0, 1, 0], [0.5, 0.5, 0]),
    ([0, 2, 0], [0.45, 0.45, 0.1], [0.329190, 0.597657, 0.073153]),
]


def test_worked_examples_reproduce_to_six_decimals():
    z, q, expected = (np.array(part, float) for part in zip(*EXAMPLES, strict=True))
    eta = fit_eta(z[:4], q[:4], np.ones(4), 1e-12)
    out = cord(z, q, eta, 1e-12)
    assert eta == pytest.approx(-0.086648732, abs=1e-9)
    np.testing.assert_allclose(out, expected, atol=5.1e-7, rtol=0)
    assert out[7, 2] == pytest.approx(1.67e-11, rel=0.01)
    assert (out.argmax(axis=1) == z.argmax(axis=1)).all()


def test_an_unreachable_mean_takes_the_eta_nearest_zero():
    eta = fit_eta(np.array([[1.0, 0], [2, 0]]), np.array([[0.3, 0.7], [0.6, 0.4]]), np.ones(2), 1e-12)
    assert eta == pytest.approx(-0.4, abs=1e-9)
    assert cord(np.array([[4.0, 0]]), np.array([[0.9, 0.1]]), eta, 1e-12)[0, 0] == pytest.approx(0.848612, abs=5e-7)


@pytest.mark.parametrize("eta", [-30, -0.4, 0, 0.7, 1, 25])
@pytest.mark.parametrize("classes", [2, 3, 20])
def test_matches_its_twin_and_survives_float32(eta, classes):
    rng = np.random.default_rng(classes)
    z, q = rng.normal(0, 3, (500, classes)).round(), rng.dirichlet(np.full(classes, 0.3), 500)
    q[:50] = np.eye(classes)[rng.integers(classes, size=50)]
    out = cord(z, q, eta, 1e-6)
    np.testing.assert_allclose(out, twins.cord(z, q, eta, 1e-6), atol=1e-12, rtol=0)
    assert (out.astype(np.float32).argmax(axis=1) == z.argmax(axis=1)).all()
    assert ((out > 0) & (out < 1)).all()
