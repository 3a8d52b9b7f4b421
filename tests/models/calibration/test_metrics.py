import re

import numpy as np
import pytest
from sklearn import metrics as sklearn

from calibrant import UserError, metrics
from calibrant_models.evaluation.figures import measure
from tests.support import twins


@pytest.mark.parametrize(
    ("p", "y", "bins", "expected"),
    [
        ([0.92, 1], [1, 0], 10, 0.46),
        ([0, 0.5, 0.5], [1, 0, 1], 15, 1 / 3),
        ([0.3, 0.7], [1, 1], 10, 0.5),
        ([[0.7, 0.3], [0.3, 0.7]], [1, 1], 10, 0.2),
        ([0.3, 0.25], [1, 0], 10, 0.225),  # right-closed: 0.3 shares a bin with 0.25
    ],
)
def test_ece_at_the_edges(p, y, bins, expected):
    assert metrics.ece(p, y, bins=bins) == pytest.approx(expected)


def test_scores_match_independent_implementations():
    rng = np.random.default_rng(0)
    p, y = rng.dirichlet(np.ones(4), 400), rng.integers(4, size=400)
    assert metrics.log_loss(p, y) == pytest.approx(sklearn.log_loss(y, p))
    assert metrics.brier(p, y) == pytest.approx(sklearn.brier_score_loss(y, p))
    assert metrics.brier(p[:, 0], y == 0) == pytest.approx(sklearn.brier_score_loss(y == 0, p[:, 0]))
    assert metrics.classwise_ece(p, y) == pytest.approx(np.mean([twins.ece(p[:, k], y == k) for k in range(4)]))
    assert metrics.tpcr(p, p[::-1]) == np.mean(p.argmax(axis=1) != p[::-1].argmax(axis=1))


@pytest.mark.parametrize("metric", [metrics.ece, metrics.mce, metrics.brier, metrics.log_loss])
def test_a_weight_counts_like_repeated_rows(metric):
    rng = np.random.default_rng(1)
    p, y, w = rng.uniform(size=200), rng.integers(2, size=200), rng.integers(4, size=200)
    assert metric(p, y, sample_weight=w) == pytest.approx(metric(p.repeat(w), y.repeat(w)))


def test_equal_mass_bins_separate_crowded_scores():
    p, y = [0.01, 0.02, 0.03, 0.04], [0, 0, 1, 1]
    assert metrics.mce(p, y, bins=2) == pytest.approx(0.475)
    assert metrics.mce(p, y, bins=2, strategy="quantile") == pytest.approx(0.965)


@pytest.mark.parametrize(("rows", "floor"), [(100, 0.12), (1000, 0.038), (10_000, 0.012)])
def test_the_noise_floor_is_what_perfect_forecasts_show(rows, floor):
    assert metrics.ece_noise_floor(np.random.default_rng(0).uniform(size=rows)) == pytest.approx(floor, rel=0.1)


def test_one_class_gives_an_ece_and_no_auc():
    figures = measure(np.array([[0.1], [0.3]]), np.array([0, 0]), np.ones(2))
    assert (figures.ece, figures.auc) == (pytest.approx(0.2), None)


@pytest.mark.parametrize(
    ("p", "y", "named"),
    [
        ([0.1, 0.2], [0, 1, 1], "(3,)"),
        ([0.1, np.nan], [0, 1], "p[1] = NaN"),
        ([0.1, 1.2], [0, 1], "p[1] = 1.2"),
        ([0.1, 0.2], [0, 2], "y[1] = 2"),
        ([[0.5, 0.9]], [0], "1.4"),
        ([], [], "at least one row"),
    ],
)
def test_bad_input_is_named(p, y, named):
    with pytest.raises(UserError, match=re.escape(named)):
        metrics.ece(p, y)


def test_rounding_past_one_is_forgiven():
    assert metrics.ece([1 + 1e-9, -1e-9], [1, 0]) == 0
