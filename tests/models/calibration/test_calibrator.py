import re
import subprocess
import sys

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics import roc_auc_score

from calibrant import Calibrator, UserError, metrics
from calibrant_models.calibration import selection
from tests.support.coverage import TRUTHS, probability_coverage

pytestmark = pytest.mark.filterwarnings("ignore:Too few", "ignore:The temperature")
BINARY = ["auto", "identity", "temperature", "platt", "isotonic"]
MULTICLASS = ["auto", "identity", "temperature", "vector", "isotonic"]


def sample(classes, seed=0, rows=600, slope=0.5, shift=0.7):
    """Logits, and labels whose true logits are slope·z + shift."""
    rng = np.random.default_rng(seed)
    if classes == 1:
        z = rng.normal(0, 3, rows)
        return z, (rng.uniform(size=rows) < expit(slope * z + shift)).astype(int)
    z = rng.normal(0, 3, (rows, classes))
    return z, (slope * z + shift * np.arange(classes) + rng.gumbel(size=z.shape)).argmax(axis=1)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("method", "classes"), [*((m, 1) for m in BINARY), *((m, 4) for m in MULTICLASS)])
def test_contract(method, classes, seed, tmp_path):
    z, y = sample(classes, seed, rows=[600, 40, 6][seed])
    fitted = Calibrator(method, keep_top_class=True).fit(z, y)
    asked = np.concatenate([sample(classes, 9, 100)[0] * scale for scale in (1, 1e-9, 1e6)])
    p = fitted.predict_proba(asked)
    assert (p.shape, p.dtype) == (asked.shape, np.float64)
    assert ((p > 0) & (p < 1)).all()
    np.testing.assert_array_equal(p, np.concatenate([fitted.predict_proba(row[None]) for row in asked]))
    fitted.save(tmp_path / "calibrator.json")
    np.testing.assert_array_equal(p, Calibrator.load(tmp_path / "calibrator.json").predict_proba(asked))
    np.testing.assert_array_equal(p, clone(fitted).fit(z, y).predict_proba(asked))
    if classes == 1:
        assert (np.diff(p[np.argsort(asked)]) >= 0).all()
        assert (np.diff(p[:100][np.argsort(asked[:100])]) > 0).all() or method == "temperature"
        low, high = fitted.predict_interval(asked)
        assert ((low > 0) & (low <= p) & (p <= high) & (high < 1)).all()
    else:
        np.testing.assert_allclose(p.sum(axis=1), 1, atol=1e-12)
        assert metrics.tpcr(asked, p.astype(np.float32)) == 0


def test_isotonic_stays_inside_beyond_its_knots():
    low, high = (
        Calibrator("isotonic", "probabilities").fit([0.2, 0.4, 0.6, 0.8], [0, 0, 1, 1]).predict_proba([0.1, 0.9])
    )
    assert 0.01 < low < 0.5 < high < 0.99


def test_isotonic_keeps_the_order():
    z, y = [1, 2, 3, 4], [0, 1, 0, 1]
    assert roc_auc_score(y, Calibrator("isotonic").fit(z, y).predict_proba(z)) == 0.75


@pytest.mark.parametrize("z", [[0, 0, 2e-318, 2e-318], [1, 1, 1, 1]])
def test_isotonic_on_scores_that_barely_differ(z):
    p = Calibrator("isotonic").fit(z, [0, 0, 1, 1]).predict_proba([-1, 1e-318, 2])
    assert 0.1 < p[0] <= p[1] <= p[2] < 0.9


def test_isotonic_has_no_cliff_for_rounding_to_fall_off():
    z, y = sample(1, rows=8000, slope=1)
    grid = np.arange(-8, 8, 0.001)
    assert np.diff(Calibrator("isotonic").fit(z, y).predict_proba(grid)).max() / 0.001 < 0.6


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_platt_ignores_the_scale(scale):
    z = np.array([-2, -1, 1, 2]) * scale
    p = Calibrator("platt").fit(z, [0, 1, 0, 1]).predict_proba(z)
    np.testing.assert_allclose(p, [0.4002, 0.4496, 0.5504, 0.5998], atol=5e-5)


def test_temperature_solves_the_known_case_and_calls_it_suspicious():
    with pytest.warns(UserWarning, match="temperature is 7.28"):
        fitted = Calibrator("temperature").fit([[8, 0]] * 4, [0, 0, 0, 1])
    assert 1 / fitted.calibration_.map.slope[0] == pytest.approx(8 / np.log(3))


@pytest.mark.parametrize("slope", [0.1, 1, 30])
def test_temperature_never_raises_the_fit_loss(slope):
    z, y = sample(3, rows=60, slope=slope, shift=0)
    after, before = (metrics.log_loss(Calibrator(m).fit(z, y).predict_proba(z), y) for m in ("temperature", "identity"))
    assert after <= before


def test_a_few_faultless_rows_do_not_buy_certainty():
    z = np.r_[np.linspace(-2, -1, 10), np.linspace(1, 2, 10)]
    assert Calibrator().fit(z, z > 0).predict_proba([1.5])[0] < 0.99


def test_an_absent_class_keeps_a_positive_column_and_warns():
    z, y = sample(3)
    with pytest.warns(UserWarning, match=r"2 \(absent\)"):
        p = Calibrator().fit(z, y % 2).predict_proba(z)
    assert p.shape[1] == 3 and (p > 0).all()


def test_no_positives_gives_a_simple_map_and_a_message():
    with pytest.warns(UserWarning, match=r"yes \(absent\)"):
        assert Calibrator().fit(np.linspace(-9, -3, 50), np.zeros(50)).method_ == "identity"


def test_logits_that_sum_to_one_are_still_logits():
    z = np.array([[0.9, 0.1], [0.2, 0.8]])
    np.testing.assert_allclose(Calibrator("identity").fit(z, [0, 1]).predict_proba(z), softmax(z, axis=1), atol=1e-6)


@pytest.mark.parametrize(
    ("classes", "slope", "shift", "method"),
    [(1, 1, 0, "identity"), (1, 0.4, 0, "temperature"), (1, 0.5, 1, "platt"), (3, 0.5, 1, "vector")],
)
def test_auto_takes_the_simplest_method_that_fits(classes, slope, shift, method):
    fitted = Calibrator().fit(*sample(classes, rows=2000, slope=slope, shift=shift))
    assert fitted.method_ == method
    assert fitted.calibration_.comparison.keys() >= {"identity", "temperature", "isotonic"}


def test_auto_takes_isotonic_where_the_truth_is_no_sigmoid():
    rng = np.random.default_rng(0)
    z = rng.normal(0, 4, 6000)
    assert Calibrator().fit(z, rng.uniform(size=6000) < 0.15 + 0.6 * expit(3 * z)).method_ == "isotonic"


def test_cord_is_dropped_only_where_it_clearly_costs():
    z, y = sample(3, rows=3000, shift=2)
    assert metrics.tpcr(z, Calibrator().fit(z, y).predict_proba(z)) > 0.2
    z, y = sample(3, rows=3000, shift=0)
    assert metrics.tpcr(z, Calibrator("isotonic").fit(z, y).predict_proba(z)) == 0


def test_weights_undo_oversampling():
    z, y = sample(1, rows=40_000, slope=1, shift=-6)
    kept = (y == 1) | (np.arange(len(y)) % 10 == 0)
    fitted = Calibrator().fit(z[kept], y[kept], sample_weight=np.where(y[kept], 1, 10))
    assert fitted.predict_proba(z).mean() == pytest.approx(y.mean(), rel=0.08)


@pytest.mark.parametrize("seed", range(5))
def test_very_uneven_weights_still_set_the_total(seed):
    z, y = sample(1, seed, rows=900, slope=1, shift=-4)
    w = np.random.default_rng(seed).lognormal(0, 1.5, 900) * np.where(y, 0.3, 1)
    p = Calibrator().fit(z, y, sample_weight=w).predict_proba(z)
    assert np.average(p, weights=w) == pytest.approx(np.average(y, weights=w), abs=0.015)


@pytest.mark.parametrize("truth", TRUTHS)
def test_intervals_cover_the_truth(truth):
    coverage, width = probability_coverage(truth, sets=60)
    assert coverage >= 0.85 and width <= 0.15


def test_intervals_narrow_as_labels_grow():
    widths = [
        np.subtract(*Calibrator("platt").fit(*sample(1, rows=n)).predict_interval([0.0])[::-1]) for n in (300, 30_000)
    ]
    assert widths[1] < widths[0] / 3


def test_class_names_come_back_from_predict():
    assert Calibrator("identity").fit([-2, 2], ["no", "yes"]).predict([3, -3]).tolist() == ["yes", "no"]


@pytest.mark.parametrize(
    ("calibrator", "z", "named"),
    [
        (Calibrator(), [0, np.nan], "z[1] = NaN"),
        (Calibrator(), [0, 1, 2], "3 rows"),
        (Calibrator(scores="probabilities"), [0.5, 1.5], "z[1] = 1.5"),
        (Calibrator("vector"), [0, 1], "'vector'"),
        (Calibrator(scores="odds"), [0, 1], "'odds'"),
    ],
)
def test_bad_input_is_named(calibrator, z, named):
    with pytest.raises(UserError, match=re.escape(named)):
        calibrator.fit(z, [0, 1])


def test_predicting_needs_a_fit_of_the_same_width():
    with pytest.raises(NotFittedError):
        Calibrator().predict_proba([0])
    with pytest.raises(UserError, match=re.escape("(1, 2)")):
        Calibrator("identity").fit(*sample(3)).predict_proba([[0, 1]])


def test_the_core_imports_no_encoder_or_kafka_library():
    code = "import sys, calibrant; calibrant.Calibrator; calibrant.metrics; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "calibrant.metrics" in loaded
    assert not loaded & {"openvino", "onnx", "tokenizers", "torch", "aiokafka", "faust", "huggingface_hub"}


@pytest.mark.parametrize(("standard_errors", "chosen"), [(1.5, "temperature"), (2.5, "isotonic")])
def test_isotonic_must_win_by_two_standard_errors(standard_errors, chosen):
    gains = np.tile([1.0, -1.0], 50) + standard_errors / 10
    losses = {"temperature": np.full(100, 2.0), "isotonic": 2 - gains}
    assert selection._simplest_that_will_do(losses, np.ones(100)) == chosen
