import numpy as np
import pytest
from scipy.special import expit
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_score

from calibrant import Calibrator, metrics
from calibrant_kernels.maps import DOUBT_TILT, limit_binary, limit_classes
from calibrant_models.calibration.intervals import group_spread
from calibrant_models.evaluation.figures import measure
from calibrant_models.evaluation.verdicts import standing
from tests.support.certainty import most_errors, near_certain

pytestmark = pytest.mark.filterwarnings("ignore:Too few", "ignore:The temperature")


def miscoded(rng, rows, classes):
    """An honest model's logits, and labels of which one in thirty is a coder's slip."""
    z = rng.normal(0, 1, (rows, classes))
    z[np.arange(rows), rng.integers(classes, size=rows)] += rng.uniform(0, 20, rows)
    y = (z + rng.gumbel(size=z.shape)).argmax(axis=1)
    return z, np.where(rng.uniform(size=rows) < 1 / 30, rng.integers(classes, size=rows), y)


@pytest.mark.parametrize("seed", range(3))
def test_near_certain_answers_on_46_classes_keep_their_promise(seed):
    rng = np.random.default_rng(seed)
    (z, y), (asked, truth) = miscoded(rng, 1000, 46), miscoded(rng, 2000, 46)
    limited, plain = (Calibrator(method).fit(z, y).predict_proba(asked) for method in ("auto", "temperature"))
    for p, kept in ((limited, True), (plain, False)):
        _, promised, wrong = near_certain(p, truth)
        assert (wrong <= most_errors(promised)) == kept
    assert metrics.log_loss(limited, truth) < metrics.log_loss(plain, truth)


@pytest.mark.parametrize("rows", [20, 200, 20_000])
def test_certainty_grows_only_with_the_rows_that_show_it(rows):
    z = np.r_[np.full(rows, -30.0), np.full(rows, 30.0)]
    low, high = Calibrator().fit(z, z > 0).predict_proba([-1000, 1000])
    assert (low * rows, (1 - high) * rows) == pytest.approx((0.5, 0.5), rel=0.2)


def test_a_variable_that_always_happens_now_is_mended():
    assert Calibrator().fit(np.linspace(-3, -1, 100), np.ones(100)).predict_proba([-2])[0] > 0.95


def test_class_limits_match_their_twin_and_keep_the_top_class():
    p, prevalence = np.random.default_rng(0).dirichlet(np.full(5, 0.05), 500), np.array([0.6, 0.3, 0.05, 0.04, 0.01])
    is_top = p == (top := p.max(axis=1, keepdims=True))
    others = prevalence * ~is_top
    q = p + np.maximum(top - 0.97 + DOUBT_TILT * (1 - top), 0) * (others / others.sum(axis=1, keepdims=True) - is_top)
    least = q.min(axis=1, keepdims=True)
    found = limit_classes(p, 0.03, prevalence, 0.001)
    np.testing.assert_allclose(found, q + np.maximum((0.001 - least) / (0.2 - least), 0) * (0.2 - q), atol=1e-12)
    assert (found.argmax(axis=1) == p.argmax(axis=1)).all() and found.min() > 0.00099 and found.max() <= 0.97


def test_binary_limits_keep_the_ranking():
    found = limit_binary(expit(np.linspace(-15, 15, 999))[:, None], 0.01, 0.2, 0.3)[:, 0]
    assert (np.diff(found) > 0).all() and found[[0, 499, -1]] == pytest.approx([0.01, expit(0.3), 0.8], abs=1e-6)


def test_limits_do_not_inflate_the_total_of_a_rare_fact_or_class():
    rng = np.random.default_rng(0)
    z = rng.normal(-6, 3, 4000)
    fitted = Calibrator().fit(z, (rng.logistic(size=4000) < z) | (rng.uniform(size=4000) < 0.01))
    assert fitted.predict_proba(z).sum() == pytest.approx(fitted.calibration_.map.apply(z[:, None]).sum(), rel=0.005)
    z, y = miscoded(rng, 4000, 3)
    z = np.c_[z, np.full(4000, -30)]
    assert Calibrator().fit(z, y).predict_proba(z)[:, 3].sum() < 3


@pytest.mark.parametrize("shift_sd", [0, 0.3, 0.8])
def test_the_spread_of_groups_is_recovered(shift_sd):
    rng = np.random.default_rng(0)
    z, groups = rng.normal(-1, 1.5, (12_000, 1)), rng.integers(60, size=12_000)
    hits = rng.uniform(size=z.shape) < expit(z + rng.normal(0, shift_sd, 60)[groups, None])
    [spread] = group_spread(expit(z), hits, np.ones(z.shape, bool), np.ones(len(z)), groups)
    assert spread**0.5 == pytest.approx(shift_sd, abs=0.12)


@pytest.mark.parametrize(
    ("rows", "forecast", "rate", "expected"),
    [
        (500, 0.001, 0, "too few labels to tell"),
        (20, 0.5, 0.75, "too few labels to tell"),
        (2000, 0.2, 0.2, "near its floor"),
        (2000, 0.2, 0.3, "above its floor"),
    ],
)
def test_a_sample_that_could_show_no_fault_gets_no_good_verdict(rows, forecast, rate, expected):
    p, y, w = np.full((rows, 1), forecast), (np.arange(rows) < rate * rows).astype(int), np.ones(rows)
    assert standing(measure(p, y, w).reliability, y, w) == expected


@pytest.mark.parametrize("scoring", ["neg_log_loss", "neg_brier_score", "roc_auc", "accuracy"])
def test_scikit_learn_can_cross_validate_a_column_of_binary_scores(scoring):
    rng = np.random.default_rng(0)
    z = rng.normal(0, 4, 1000)
    y = (rng.logistic(size=1000) < z / 2).astype(int)
    p = expit(z / 2)
    best = {
        "neg_log_loss": -metrics.log_loss(p, y),
        "neg_brier_score": -metrics.brier(p, y),
        "roc_auc": roc_auc_score(y, p),
        "accuracy": np.mean((p > 0.5) == y),
    }
    found = cross_val_score(Calibrator(), z[:, None], y, scoring=scoring, error_score="raise").mean()
    assert found == pytest.approx(best[scoring], abs=0.03)
