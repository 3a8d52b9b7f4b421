"""Labels correct groups together."""

import numpy as np
import pyarrow as pa
import pytest
from scipy.special import expit, logit

from calibrant.analysis.aggregation.aggregate import aggregate
from calibrant.analysis.scoring import score_file
from calibrant.demo.synthetic import SCHEMA, synthetic_reports
from calibrant.tables.source import FileSource
from tests.support.coverage import far_out_coverage, pooled
from tests.support.tiny import save

GROUPS = np.repeat(np.arange(30), 100)


def world(rng, mean=0.0, spread=0.3, slope=1.0):
    z = rng.normal(-1.5, 2, len(GROUPS))
    return expit(z), rng.uniform(size=len(z)) < expit(slope * z + rng.normal(mean, spread, 30)[GROUPS])


@pytest.mark.parametrize("share", [0.01, 0.05, 0.3])
@pytest.mark.parametrize("truth", [{}, {"mean": 1}, {"spread": 1}, {"slope": 0.3}], ids=str)
def test_labels_make_no_estimate_worse_on_average_and_intervals_cover(truth, share):
    rng, errors, covered = np.random.default_rng(0), [], []
    for _ in range(40):
        p, y = world(rng, **truth)
        total, low, high = pooled(GROUPS, p, y, rng.uniform(size=len(p)) < share).T
        real = np.bincount(GROUPS, y)
        errors.append([(total - real) ** 2, (np.bincount(GROUPS, p) - real) ** 2])
        covered.append((low <= real) & (real <= high))
    with_labels, alone = np.sqrt(np.mean(errors, axis=(0, 2)))
    assert with_labels < 1.01 * alone and (share < 0.3 or (with_labels < 0.8 * alone and np.mean(covered) > 0.85))


@pytest.mark.parametrize(("others", "spread"), [(0, 0.5), (15, 0.5), (15, 1.5)])
def test_thirty_labels_overrule_the_model_in_a_group_that_is_far_out(others, spread):
    assert far_out_coverage(300, others, spread=spread) >= 0.85


@pytest.mark.parametrize("sureness", [0.06, 0.001, 1e-6])
def test_one_surprising_label_counts_as_itself_and_moves_the_rest_little(sureness):
    p, y = np.r_[sureness, np.full(len(GROUPS) - 1, 0.06)], np.arange(len(GROUPS)) == 0
    total, low, high = pooled(GROUPS, p, y, y)[0]
    assert 1 + 5.5 < total < 1 + 9 and low < 6 < high


def test_sampling_weights_apply_to_labels_as_to_scores():
    rng, groups = np.random.default_rng(0), np.zeros(20_000, int)
    w, p = np.tile([1.0, 20.0], 10_000), np.full(20_000, 0.3)
    y = rng.uniform(size=len(p)) < expit(logit(p) + np.where(w > 1, -1, 1))
    [(total, low, high)] = pooled(groups, p, y, np.arange(len(p)) < 2000, w=w)
    assert low < w @ y < high and total == pytest.approx(w @ y, rel=0.1)


@pytest.mark.parametrize("every", [1, 15])
def test_classes_add_up_and_fully_labelled_groups_are_exact(model, every, tmp_path):
    reports = synthetic_reports(1500, 6, winter=True)
    sites = pa.array([None if site == 5 else site for site in reports["site"].to_pylist()])
    reports = reports.drop_columns("site").append_column("site", sites)
    score_file(model, FileSource(save(reports, tmp_path / "a.parquet")), scored := tmp_path / "scored.parquet")
    labels = FileSource(save(reports.drop_columns("speeding")[::every], tmp_path / "labels.csv"))
    rows, plain = (aggregate(FileSource(scored), ["site"], each).table.to_pylist() for each in (labels, None))
    assert [row for row in rows if row["variable"] == "speeding"] == [r for r in plain if r["variable"] == "speeding"]
    for site in (1, None):
        own = [row for row in rows if (row["site"], row["variable"]) == (site, "collision")]
        assert sum(row["rate"] for row in own) == pytest.approx(1)
        real = [report["collision"] for report in reports.to_pylist() if report["site"] == site]
        for row, name in zip(own, SCHEMA.variables["collision"].classes, strict=True):
            found = [row["count_low"], row["expected_count"], row["count_high"]]
            assert found == sorted(found) and (every > 1 or found == [real.count(name)] * 3)
