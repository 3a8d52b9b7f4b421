"""Verdicts, auto-coding, comparisons and lineage."""

import hashlib
import json
import re
import tomllib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy.special import expit, softmax
from sklearn.metrics import precision_recall_fscore_support, roc_auc_score

import calibrant
from calibrant.demo.synthetic import SCHEMA, synthetic_reports
from calibrant_models.bundle import load_bundle
from calibrant_models.calibration.reliability import reliability
from calibrant_models.evaluation.auto_coding import as_rule, auto_coding
from calibrant_models.evaluation.breakdown import by_class, by_group, confusions, natural_key
from calibrant_models.evaluation.comparison import compare_variable
from calibrant_models.evaluation.verdicts import judge
from calibrant_models.policy import Rule
from tests.support import tiny

LATER = synthetic_reports(2000, 41)


def binary(rows, centre, spread, seed=0, shift=0):
    rng = np.random.default_rng(seed)
    z = rng.normal(centre, spread, rows)
    return expit(z + shift)[:, None], (rng.logistic(size=rows) < z).astype(int), np.ones(rows)


def choice(rows, seed=0):
    rng = np.random.default_rng(seed)
    p = softmax(rng.normal(0, 3, (rows, 5)), axis=1)
    return p, (rng.random((rows, 1)) > p.cumsum(axis=1)).sum(axis=1), np.ones(rows)


@pytest.mark.parametrize(
    ("sample", "verdict"),
    [
        ((3000, -1, 3), "reliable"),
        ((3000, -20, 9), "reliable"),
        ((3000, -2, 0.5), "honest but vague"),
        ((3000, -1, 3, 0, 1), "miscalibrated"),
        ((20_000, -5, 1, 0, 1), "miscalibrated"),
        ((60, 0, 3), "too few labels to tell"),
    ],
)
def test_calibration_and_usefulness_are_judged_apart(sample, verdict):
    assert judge((), *binary(*sample)).verdict == verdict


def test_true_probabilities_are_seldom_called_miscalibrated_and_a_lesser_class_is_noticed():
    assert sum(judge((), *binary(500, -2, 0.3, seed)).verdict == "miscalibrated" for seed in range(200)) <= 3
    p, y, w = np.tile([0.6, 0.3, 0.1], (1000, 1)), np.repeat([0, 1, 2], [600, 150, 250]), np.ones(1000)
    found = judge("abc", p, y, w)
    assert (found.verdict, found.classes_off, found.commonest_accuracy) == ("miscalibrated", ["b", "c"], 0.6)


def test_a_lone_report_in_a_bin_does_not_set_the_largest_gap():
    p, hit = np.r_[np.full(900, 0.001), 0.6, np.full(60, 0.99)], np.r_[np.zeros(901), np.ones(60)]
    binned = reliability(p, hit, np.ones(961))
    assert binned.mce == 0.6 and binned.pooled().mce < 0.01 and binned.pooled().count.tolist() == [900, 61]


def test_a_threshold_holds_on_the_next_sample():
    reached = []
    for seed in range(100):
        rule, (p, y, _) = as_rule(auto_coding(*choice(1500, seed), 0.9)), choice(1500, 1000 + seed)
        reached.append((p.argmax(axis=1) == y)[rule.decide(p) == 0].mean() >= 0.9)
    assert np.mean(reached) >= 0.92


def test_easy_noes_do_not_cover_for_doubtful_yeses():
    p, y, w = binary(20_000, -4, 1.5)
    rule = as_rule(found := auto_coding(p, y, w, 0.9))
    assert found["yes"].chosen is None and found["no"].chosen.accepted > 0.9
    assert rule.decide(np.array([[0.001], [0.999]])).tolist() == [0, 1]


def test_each_class_has_its_own_count_precision_and_recall():
    p, y, w = choice(500)
    found, (precision, recall, _, count) = (
        by_class("abcde", p, y, w),
        precision_recall_fscore_support(y, p.argmax(axis=1)),
    )
    assert np.allclose(
        [(each.precision, each.recall, each.n) for each in found.values()], np.c_[precision, recall, count]
    )
    [worst, *_] = confusions("abcde", p, y)
    assert worst.n == ((y == "abcde".index(worst.label)) & (p.argmax(axis=1) == "abcde".index(worst.answer))).sum() > 5


def test_numbers_sort_as_numbers():
    names = ["-1", "2.5", "10", "site 9", "site 10"]
    assert sorted(names[2:] + names[:2], key=natural_key) == names


def test_a_written_policy_accepts_the_share_that_was_promised_or_is_declined(cli, bundle, tmp_path):
    table = tiny.save(LATER, tmp_path / "a.csv")
    done = cli(
        "evaluate",
        bundle,
        table,
        "--precision",
        0.9,
        "--write-policy",
        "auto.toml",
        "--json",
        "e.json",
        "--by",
        "month",
    )
    figures = json.loads((tmp_path / "e.json").read_text())["variables"]["collision"]
    assert re.search("No threshold reaches that precision for .*injury", done.err) and list(figures["groups"])[:2] == [
        "2025-09",
        "2025-10",
    ]
    scored = calibrant.load(bundle, "auto.toml").score(LATER)
    accepted, chosen = scored["collision_action"].to_numpy() == "accept", figures["auto_coding"]["any"]["chosen"]
    assert accepted.mean() == pytest.approx(chosen["accepted"], abs=0.02)
    assert (scored["collision_answer"].to_numpy() == LATER["collision"].to_numpy())[accepted].mean() > 0.9
    assert (
        "No threshold of any"
        in cli("evaluate", bundle, table, "--precision", 1, "--write-policy", "no.toml", status=2).err
    )
    (tmp_path / "mine.toml").write_text("[rollover]")
    assert "did not write it" in cli("evaluate", bundle, table, "--write-policy", "mine.toml", status=2).err


def test_paired_intervals_cover_and_their_auc_is_scikit_learns():
    rule, covered = Rule(false_positive_cost=1, false_negative_cost=4), []
    for seed in range(100):
        (p, y, _), rng = binary(600, -1, 2, seed), np.random.default_rng(seed + 1000)
        old, new, w = (
            *(expit(np.log(p / (1 - p)) + rng.normal(0, 0.7, p.shape)).round(2).clip(0.01, 0.99) for _ in range(2)),
            rng.uniform(1, 3, 600),
        )
        found = compare_variable(old, new, y, w, rule)
        covered.append([each.low < 0 < each.high for each in (found.log_loss, found.auc, found.cost)])
    assert (np.mean(covered, axis=0) >= 0.89).all() and np.mean(covered) < 0.99
    assert found.auc.new == pytest.approx(roc_auc_score(y, new, sample_weight=w))
    assert found.changed == pytest.approx(np.average((old[:, 0] >= 0.2) != (new[:, 0] >= 0.2), weights=w), abs=0.03)


def test_compare_tells_better_from_worse_on_reports_that_are_new_to_both(cli, bundle, encoder, tmp_path):
    backwards = SCHEMA.variables["collision"].model_copy(
        update={"classes": SCHEMA.variables["collision"].classes[::-1]}
    )
    schema = SCHEMA.model_copy(update={"variables": {"collision": backwards, "rollover": SCHEMA.variables["rollover"]}})
    small = tiny.write_bundle(
        tmp_path / "small", encoder, schema=schema.model_validate(schema.model_dump()), table=LATER[:80]
    )
    table = tiny.save(LATER, tmp_path / "a.csv")
    for pair, verdict in (((small, bundle), "better"), ((bundle, small), "worse"), ((bundle, bundle), "cannot tell")):
        found = json.loads(cli("compare", *pair, table, "--json", "-").out)["variables"]["collision"]
        assert found["verdict"] == verdict and found["changed"] < 0.5 and (found["n"] < 1930) == (small in pair)
    assert "Not compared" in cli("compare", small, bundle, table).err


def test_info_shows_where_a_bundle_came_from_and_that_is_no_part_of_its_id(cli, bundle, encoder, tmp_path):
    table = tiny.save(LATER, tmp_path / "fresh.csv")
    cli("recalibrate", bundle, table, "--out", "new")
    shown, old = cli("info", "new").out, load_bundle(bundle)
    assert f"fresh.csv (recalibration): 2,000 rows, SHA-256 {hashlib.sha256(table.read_bytes()).hexdigest()}" in shown
    assert "bundle.parquet (labels): 3,000 rows" in shown and f"parent       {old.id}" in shown and "sha256:" in shown
    assert str(bundle.parent) not in shown.replace(str(encoder), "")
    first, second = (load_bundle(tiny.write_bundle(tmp_path / name, encoder, rows=200)) for name in "ab")
    assert first.id == second.id and first.lineage.tables != second.lineage.tables


def test_init_drafts_the_named_labels_however_many_their_classes(cli, tmp_path):
    rows = np.arange(2000)
    columns = {"text": LATER["text"], "AMPM": np.where(rows % 2, "AM", "PM"), "CAUSE": [f"H{n % 300}" for n in rows]}
    table = tiny.save(
        pa.table(columns | {"type": rows % 13, "kind": [f"k{n % 46}" for n in rows]}), tmp_path / "rail.csv"
    )
    variables = tomllib.loads(cli("init", table, "--label", "cause", "--label", "type").out)["variables"]
    assert {name: len(each["classes"]) for name, each in variables.items()} == {"CAUSE": 300, "type": 13}
    plain = cli("init", table)
    assert list(tomllib.loads(plain.out)["variables"]) == ["AMPM", "kind"] and "--label: CAUSE, type" in plain.err


def test_a_sheet_suggests_three_classes_but_never_on_audit_rows(cli, bundle, model, tmp_path):
    cli("review", bundle, tiny.save(LATER, tmp_path / "a.csv"), "--budget", 40, "--suggest", "--out", "sheet.parquet")
    sheet = pq.read_table("sheet.parquet")
    for row, answer in zip(sheet.to_pylist(), model.score(sheet)["collision_answer"].to_pylist(), strict=True):
        shown = row["collision_suggested"]
        assert shown is None if row["review_weight"] else shown.startswith(answer) and shown.count(";") == 2


def test_train_ends_with_one_screen_and_leaves_doubtful_labels_to_the_report(cli, encoder, tmp_path):
    (tmp_path / "s.toml").write_text(
        "".join(f'[variables.v{n}]\nkind = "binary"\ncolumn = "rollover"\n' for n in range(25))
    )
    done = cli(
        "train", "s.toml", tiny.save(LATER[:400], tmp_path / "a.csv"), "--frozen", "--encoder", encoder, "--out", "b"
    )
    assert len(done.out.splitlines()) <= 22 and "and 9 more" in done.out and "likely to be wrong" not in done.err


def test_a_small_group_shows_a_gross_fault_and_no_counts_the_cases_that_it_misses():
    p, y, w = np.full((48, 1), 0.02), np.r_[np.zeros(24, int), np.ones(24, int)], np.ones(48)
    assert [(each.off, each.rank) for each in by_group(["a"] * 24 + ["b"] * 24, p, y, w).values()] == [
        (False, 2),
        (True, 1),
    ]
    assert auto_coding(np.full((4000, 1), 0.02), (np.arange(4000) < 80).astype(int), np.ones(4000), 0.95)[
        "no"
    ].chosen.missed == pytest.approx(1)


def test_a_written_policy_warns_with_another_bundle(cli, bundle, fast_bundle, tmp_path, caplog):
    cli("evaluate", bundle, tiny.save(LATER, tmp_path / "a.csv"), "--write-policy", "auto.toml")
    for path, warned in ((bundle, False), (fast_bundle, True)):
        calibrant.load(path, "auto.toml")
        assert ("was written for bundle" in caplog.text) == warned
