import numpy as np
import pyarrow.csv
import pytest
from sklearn.isotonic import IsotonicRegression

from calibrant import Calibrator, metrics
from tests.support.certainty import most_errors, near_certain


def columns(path):
    table = pyarrow.csv.read_csv(path)
    return {name: table[name].to_numpy() for name in table.column_names}


def test_resnext_has_its_published_ece_and_mce(data):
    table = columns(data / "scores" / "imagenet_resnext101_32x8d.csv")
    p, hit = table["confidence"], table["true_label"] == table["pred_label"]
    assert (metrics.ece(p, hit, bins=20), metrics.mce(p, hit, bins=20)) == pytest.approx(
        (0.0807362915, 0.1919470947), abs=1e-9
    )


def test_net_benefit_matches_dcurves(data):
    table, published = (columns(data / "scores" / f"dcurves_{name}.csv") for name in ("df_binary", "expected_from_r"))
    found = metrics.net_benefit(table["famhistory"], table["cancer"], [0.1, 0.2, 0.5])
    np.testing.assert_allclose(found, [0.018519, 0.001667, -0.089333], atol=1e-6)
    everyone = published["variable"] == "all"
    found = metrics.net_benefit(np.ones(750), table["cancer"], published["threshold"][everyone])
    np.testing.assert_allclose(found, published["net_benefit"][everyone], atol=1e-9)


def test_isotonic_with_cord_mends_what_plain_isotonic_breaks_on_20news(data):
    p, y = (np.load(data / "scores" / f"20news_{name}.npy") for name in ("probs", "labels"))
    before, truth = p[1::2], y[1::2].astype(int)
    fits = (IsotonicRegression(out_of_bounds="clip").fit(p[::2, k], y[::2] == k) for k in range(20))
    plain = np.column_stack([fit.predict(before[:, k]) for k, fit in enumerate(fits)])
    plain /= plain.sum(axis=1, keepdims=True)
    assert (metrics.ece(before, truth), metrics.ece(plain, truth)) == pytest.approx((0.199, 0.018), abs=0.001)
    assert (round(metrics.tpcr(before, plain) * len(truth)), (plain[np.arange(len(truth)), truth] == 0).sum()) == (
        72,
        19,
    )

    after = Calibrator("isotonic", "probabilities", keep_top_class=True).fit(p[::2], y[::2]).predict_proba(before)
    assert metrics.ece(after, truth) <= 0.03 and metrics.tpcr(before, after) == 0
    assert after.min() > 0 and metrics.log_loss(after, truth) < metrics.log_loss(before, truth)


@pytest.mark.parametrize("half", [0, 1])
def test_near_certain_answers_on_20news_keep_their_promise_at_no_cost(data, half):
    p, y = (np.load(data / "scores" / f"20news_{name}.npy") for name in ("probs", "labels"))
    fitted = Calibrator(scores="probabilities").fit(p[half::2], y[half::2])
    limited, truth = fitted.predict_proba(p[1 - half :: 2]), y[1 - half :: 2].astype(int)
    fitted.calibration_ = fitted.calibration_.model_copy(update={"limits": None})
    _, promised, wrong = near_certain(limited, truth)
    assert wrong <= most_errors(promised)
    assert metrics.log_loss(limited, truth) <= metrics.log_loss(fitted.predict_proba(p[1 - half :: 2]), truth)
