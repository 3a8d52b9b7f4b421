import numpy as np
import pytest
from aiokafka import partitioner
from scipy.special import expit, logit, softmax

from calibrant_kernels.bins import binned_sums
from calibrant_kernels.decisions import draw, least_cost
from calibrant_kernels.detectors import RIVAL_FLOORS, RIVAL_SHIFTS, RIVAL_SLOPES, first_alarm, log_evidence
from calibrant_kernels.hashes import murmur2
from calibrant_kernels.likelihood import partial_log_loss
from calibrant_kernels.maps import affine_probabilities, class_log_odds, lookup
from calibrant_kernels.shifts import add_shifted_sums
from calibrant_kernels.tokens import pack, pooled_layer
from tests.support import twins


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_affine_probabilities_are_a_sigmoid_or_a_softmax(rng):
    z, a, b = rng.normal(0, 4, (200, 5)), rng.uniform(0.2, 2, 5), rng.normal(size=5)
    np.testing.assert_allclose(affine_probabilities(z, a, b), softmax(a * z + b, axis=1), atol=1e-6)
    np.testing.assert_allclose(affine_probabilities(z[:, :1], a, b), expit(a[0] * z[:, :1] + b[0]), atol=1e-6)


@pytest.mark.parametrize("z", [[[1e6], [-1e6]], [[1e6, -1e6, 0]]])
def test_no_probability_is_zero_or_one_even_in_float32(z):
    p = affine_probabilities(np.array(z), np.ones(3), np.zeros(3)).astype(np.float32)
    assert ((p > 0) & (p < 1)).all()


def test_class_log_odds_stay_finite_where_the_softmax_rounds_to_one(rng):
    z = rng.normal(0, 2, (100, 4))
    np.testing.assert_allclose(class_log_odds(z), logit(softmax(z, axis=1)), atol=1e-9)
    np.testing.assert_allclose(class_log_odds(np.array([[2000.0, 0]])), [[2000, -2000]])


def test_lookup_interpolates_each_column_through_its_own_knots(rng):
    sizes = [2, 3, 4, 5, 8, 33, 100]
    knots = np.concatenate([np.r_[-5, np.sort(rng.uniform(-5, 5, size - 2)), 5] for size in sizes])
    values, starts = rng.uniform(0.01, 0.99, len(knots)), np.cumsum([0, *sizes])
    x = rng.uniform(-5, 5, (300, len(sizes)))
    x[:100, -1] = knots[-100:]
    np.testing.assert_allclose(lookup(x, starts, knots, values), twins.lookup(x, starts, knots, values), atol=1e-12)


def test_knots_a_denormal_apart_give_no_infinite_slope():
    x = np.array([[-1], [0], [1e-318], [2e-318], [1]])
    p = lookup(x, np.array([0, 2]), np.array([0, 2e-318]), np.array([0.2, 0.6]))[:, 0]
    np.testing.assert_allclose(p, [0.199, 0.2, 0.4, 0.6, 0.602], atol=1e-5)


def test_partial_log_loss_is_that_of_the_possible_classes(rng):
    z, possible = rng.normal(0, 3, (200, 4)), (rng.uniform(size=(200, 4)) < 0.4) | np.eye(4, dtype=bool)[0]
    p, (losses, gradient) = softmax(z, axis=1), partial_log_loss(z, possible)
    mass = (p * possible).sum(axis=1, keepdims=True)
    np.testing.assert_allclose(np.c_[losses, gradient], np.c_[-np.log(mass), p - p * possible / mass], atol=1e-12)


def test_binned_sums_match_bincount(rng):
    p, y, w = rng.uniform(size=500), rng.integers(2, size=500).astype(float), rng.uniform(size=500)
    terms = [None, w, w * w, w * p, w * y, w * w * p * (1 - p)]
    expected = [np.bincount((p * 10).astype(int), term) for term in terms]
    np.testing.assert_allclose(binned_sums(p, y, w, np.arange(1, 10) / 10), expected)


def test_least_cost_is_the_argmin_of_expected_cost(rng):
    p, costs = rng.dirichlet(np.ones(4), 300), rng.uniform(0, 9, (3, 4))
    assert (least_cost(p, costs) == (p @ costs.T).argmin(axis=1)).all()


def test_a_probability_exactly_at_the_threshold_is_flagged():
    p = np.array([0.1, 0.0999999])
    assert least_cost(np.column_stack([1 - p, p]), np.array([[1.0, 0], [0, 9]])).tolist() == [0, 1]


def test_draw_inverts_the_cumulative_distribution(rng):
    p, u = rng.dirichlet(np.ones(4), 300), rng.uniform(size=300)
    assert (draw(p, u) == (u[:, None] >= p.cumsum(axis=1)).sum(axis=1)).all()


@pytest.mark.parametrize("stake", [1.0, 0.3])
@pytest.mark.parametrize("error", [-0.25, 0, 0.25])
def test_evidence_has_expectation_at_most_one_within_the_tolerance(stake, error):
    p = expit(np.linspace(-15, 15, 301))
    truth, stakes = expit(logit(p) + error)[:, None], np.full(len(p), stake)
    yes, no = (np.exp(log_evidence(p, np.full(len(p), y), stakes)) for y in (1.0, 0.0))
    assert (truth * yes + (1 - truth) * no <= 1 + 1e-9).all()


def test_the_alarm_follows_the_shiryaev_roberts_recursion(rng):
    z = rng.normal(0, 2, 2000)
    y = (rng.uniform(size=2000) < expit(z + 1)).astype(float)
    q = np.maximum(expit(z[:, None] * RIVAL_SLOPES + RIVAL_SHIFTS), RIVAL_FLOORS)
    null = np.clip(q, expit(z - 0.25)[:, None] - 0.005, expit(z + 0.25)[:, None] + 0.005)
    r, means = np.zeros(9), []
    for e in np.where(y[:, None], q / null, (1 - q) / (1 - null)):
        r = (r + 1) * e
        means.append(r.mean())
    found = first_alarm(log_evidence(expit(z), y, np.ones(2000)), np.full(9, -np.inf), 1e6)
    assert 0 < found == np.argmax(np.array(means) >= 1e6)


def test_packing_keeps_each_text_whole_and_apart_and_pooling_reads_it_back():
    rng = np.random.default_rng(0)
    lengths = rng.integers(1, 33, 200)
    texts = [rng.integers(1, 50, n).astype(np.int32) for n in lengths]
    packs, masks, starts, firsts = pack(np.concatenate(texts), lengths, 32, 3)
    assert (masks == (packs > 0)).all() and firsts[-1] == 200
    table, weight, bias = (rng.normal(size=shape).astype(np.float32) for shape in ((50, 4), (6, 8), 6))
    for ids, own in zip(packs, map(slice, firsts, firsts[1:]), strict=True):
        assert (np.diff(starts[own]) == lengths[own][:-1] + 3).all()
        pooled = np.array([np.r_[table[text].mean(axis=0), table[text].max(axis=0)] for text in texts[own]])
        found = pooled_layer(table[ids], starts[own], lengths[own], weight, bias)
        np.testing.assert_allclose(found, np.maximum(pooled @ weight.T + bias, 0), atol=1e-5)


def test_keys_hash_as_kafkas_clients_hash_them():
    keys = [np.random.default_rng(n).bytes(n % 23) for n in range(500)]
    found = murmur2(np.frombuffer(b"".join(keys), np.uint8), np.cumsum(list(map(len, keys))))
    assert found.tolist() == [partitioner.murmur2(key) & 0x7FFFFFFF for key in keys]


def test_shifted_sums_agree_with_numpy_and_skip_what_has_no_probability():
    rng = np.random.default_rng(0)
    groups, w, p = rng.integers(5, size=200), rng.normal(size=200), rng.uniform(size=(200, 3))
    p[rng.uniform(size=p.shape) < 0.2], ratios = np.nan, np.exp(rng.normal(0, 3, (6, 3, 4)))
    add_shifted_sums(groups, w, p, ratios, *(found := np.zeros((2, *ratios.shape))))
    np.testing.assert_allclose(found, twins.shifted_sums(groups, w, p, ratios), atol=1e-10)
