import re
from collections import Counter

import numpy as np
import pytest

import calibrant
from calibrant.demo.synthetic import SCHEMA, synthetic_reports
from calibrant_models.errors import UserError
from calibrant_models.evaluation.decisions import Goals, costs, cuts
from calibrant_models.policy import Rule, read_policy

NINE_TO_ONE = {"false_positive_cost": 1, "false_negative_cost": 9}


@pytest.mark.parametrize(
    ("rule", "p", "actions"),
    [
        (Rule(**NINE_TO_ONE), [[0.09], [0.1], [0.9]], ["pass", "flag", "flag"]),
        (Rule(**NINE_TO_ONE, review_cost=0.5), [[0.05], [0.06], [0.49], [0.51]], ["pass", "review", "review", "flag"]),
        (Rule(min_probability=0.8), [[0.8, 0.1, 0.1], [0.1, 0.79, 0.11]], ["accept", "review"]),
        (
            Rule(costs={"dispatch": (5, 3, 0), "wait": (0, 2, 50)}),
            [[0.9, 0.05, 0.05], [0.85, 0.05, 0.1]],
            ["wait", "dispatch"],
        ),
    ],
)
def test_the_action_is_the_one_of_least_expected_cost(rule, p, actions):
    assert [rule.actions[at] for at in rule.decide(np.array(p))] == actions


@pytest.mark.parametrize(
    ("content", "named"),
    [
        ("[rolover]\nmin_probability = 0.5", "[rolover]"),
        ("[rollover]\nfalse_positive_cost = -1\nfalse_negative_cost = 2", "false_positive_cost = -1"),
        ("[rollover]\nfalse_positive_cost = nan\nfalse_negative_cost = 2", "= nan"),
        ("[rollover]\nfalse_positive_cost = 1", "give both"),
        ("[collision]\nfalse_positive_cost = 1\nfalse_negative_cost = 2", "not binary"),
        ("[collision]\nmin_probability = 80", "= 80"),
        ("[collision]\nthreshold = 0.5", "collision.threshold is not a known key"),
        ("[injury.costs]\na = [1, 2]\nb = [1, 2, 3]", "injury.costs.a = [1.0, 2.0]"),
        ("[rollover]\nexplore = 0.1", "binary"),
        ("[rollover", "TOML"),
    ],
)
def test_a_mistake_is_named(content, named, tmp_path):
    (path := tmp_path / "policy.toml").write_text(content)
    with pytest.raises(UserError, match=re.escape(named)):
        read_policy(path, SCHEMA)


def test_exploration_shows_each_class_with_the_chance_that_it_states():
    p, ids = np.tile([0.2, 0.5, 0.3], (40_000, 1)), list(map(str, range(40_000)))
    shown, chance = Rule(explore=0.2).show(p, "v", ids)
    assert dict(zip(shown, chance, strict=True)) == pytest.approx({0: 0.04, 1: 0.9, 2: 0.06})
    assert {k: n / len(p) for k, n in Counter(shown).items()} == pytest.approx({0: 0.04, 1: 0.9, 2: 0.06}, abs=0.005)
    assert (Rule(explore=0.2).show(p[:99], "v", ids[:99][::-1])[0][::-1] == shown[:99]).all()


def test_exploration_leaves_the_answer_alone(bundle, model, tmp_path):
    (policy := tmp_path / "policy.toml").write_text("[collision]\nexplore = 1")
    texts = synthetic_reports(200, 3)["text"]
    explored, plain = calibrant.load(bundle, policy).score(texts), model.score(texts)
    assert set(explored.column_names) - set(plain.column_names) == {"policy", "collision_shown", "collision_chance"}
    assert explored["collision_answer"] == plain["collision_answer"] != explored["collision_shown"]


def test_costs_thresholds_and_the_review_budget_on_a_worked_case():
    p, y, w = np.array([[0.95], [0.9], [0.8], [0.6], [0.3], [0.05]]), np.array([1, 1, 0, 1, 0, 1]), np.ones(6)
    found = costs(Rule(**NINE_TO_ONE), p, y, w)
    assert (found.realised_cost, found.expected_cost) == pytest.approx((11 / 6, (1.45 + 0.45) / 6))
    assert found.cost_if_always == pytest.approx({"flag": 2 / 6, "pass": 6})
    cut = cuts(None, p, y, w, Goals(recall=0.75, precision=0.9))
    assert (cut.for_recall.threshold, cut.for_precision.threshold, cut.review_budget) == (0.6, 0.9, 0.5)
    assert cut.net_benefit_flag_all[49] == pytest.approx(2 / 6)
