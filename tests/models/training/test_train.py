import numpy as np
import pyarrow as pa
import pytest

import calibrant
from calibrant.demo.synthetic import SCHEMA, synthetic_reports
from calibrant.tables.source import FileSource
from calibrant_models import errors
from calibrant_models.errors import UserError
from calibrant_models.identity import fingerprints
from calibrant_models.schema import MULTILINGUAL_ENCODER, Columns, Schema
from calibrant_models.scoring.model import Model
from calibrant_models.scoring.network import Network
from calibrant_models.training.targets import Targets
from calibrant_models.training.train import Options, train
from tests.support import tiny

FRESH = synthetic_reports(3000, 99)


@pytest.fixture
def fit(encoder, tmp_path):
    def run(rows, schema=SCHEMA, mode="frozen", **options):
        source = FileSource(tiny.save(pa.Table.from_pylist(rows), tmp_path / "table.parquet"))
        return train(schema, source, Options(mode, **{"encoder": str(encoder)} | options))

    return run


def reports(rows=1500):
    return synthetic_reports(rows, 1).to_pylist()


def mean_score(bundle, name):
    return Model(bundle, Network(bundle)).score(FRESH["text"])[f"{name}_calibrated_prob"].to_numpy().mean()


@pytest.mark.parametrize(
    ("mode", "loss"), [("frozen", "log"), ("frozen", "brier"), ("full", "log"), ("full", "brier"), ("fast", "log")]
)
def test_each_recipe_learns_and_is_calibrated(fit, mode, loss, tmp_path, brief_training):
    unlabelled = FileSource(tiny.save(synthetic_reports(200, 5).select(["text"]), tmp_path / "more.csv"))
    bundle, evaluation = fit(rows := reports(2000), mode=mode, loss=loss, unlabelled=unlabelled)
    assert evaluation.macro_auc > 0.68 and evaluation.bundle == bundle.id
    # By chance, the few hundred rows that calibrate a fine-tuned bundle can be 0.04 from the true rate of 0.25.
    calibrating = np.isin(fingerprints([row["text"] for row in rows]), bundle.training.calibrated_on)
    rate = 0.25 if mode == "frozen" else np.mean([row["speeding"] for row in rows], where=calibrating)
    assert mean_score(bundle, "speeding") == pytest.approx(rate, abs=0.04)
    assert bool(bundle.lineage.teacher) == (mode == "fast")
    assert bundle.figures["training"]["cross_fitted"] == (mode == "frozen")


def test_the_same_seed_gives_the_same_bundle(fit):
    first, second, other = (fit(reports(300), seed=seed)[0].id for seed in (1, 1, 2))
    assert first == second != other


def test_an_unknown_label_is_not_a_no(fit):
    bundle, _ = fit([row | ({"speeding": None} if at % 3 else {}) for at, row in enumerate(reports(3000))])
    assert mean_score(bundle, "speeding") == pytest.approx(0.25, abs=0.04)


def test_biases_start_at_the_prevalence():
    labels = np.column_stack([np.r_[[1] * 100, [0] * 900, [-1] * 500]] * 5)
    bias = Targets.of(SCHEMA, labels).prevalence_bias(SCHEMA)
    assert bias[[0, 3, 4]] == pytest.approx(np.log([1 / 9, 0.9, 0.1]), abs=0.01) and np.isfinite(bias).all()


def test_sampling_weights_bring_scores_back_to_the_population(fit):
    rows = [
        row | {"w": 1 if row["rollover"] else 5}
        for at, row in enumerate(reports(8000))
        if row["rollover"] or at % 5 == 0
    ]
    bundle, evaluation = fit(rows, Schema(columns=Columns(weight="w"), variables=SCHEMA.variables))
    assert mean_score(bundle, "rollover") == pytest.approx(np.mean(FRESH["rollover"].to_numpy()), abs=0.03)
    assert evaluation.variables["rollover"].observed_rate < 0.25 and "random sample" not in str(evaluation.notes)


def test_the_notes_say_what_is_odd_about_the_table(fit):
    rows = [row | {"part": "Test" if at >= 400 else "train"} for at, row in enumerate(reports(500))]
    rows[0]["text"], rows[1]["text"] = "", "road " * 600
    rows[450] |= {"text": rows[2]["text"].replace(" ", "  "), "rollover": not rows[2]["rollover"]}
    _, evaluation = fit(rows, Schema(columns=Columns(split="part"), variables=SCHEMA.variables))
    assert evaluation.rows == 99
    for words in (
        "1 empty",
        "1 reports (0.2%) are longer",
        "1-000002 and 1-000450 (rollover",
        "1 rows repeat",
        "random sample",
    ):
        assert words in " ".join(evaluation.notes)


@pytest.mark.parametrize(
    ("change", "options", "named"),
    [
        (lambda at, row: row | {"rollover": False}, {}, "rollover has only one class, 'no'"),
        (lambda at, row: row | ({} if at % 50 else {"text": "车辆侧翻"}), {}, MULTILINGUAL_ENCODER),
        (lambda at, row: {name: cell for name, cell in row.items() if name != "injury"}, {}, "no column 'injury'"),
        (lambda at, row: row | ({"time": None} if at == 4 else {}), {"by_time": True}, "row 5 has no time"),
        (
            lambda at, row: row | {"status": 1},
            {"schema": Schema(columns=Columns(keep="status"), variables=SCHEMA.variables)},
            "two columns named 'status'",
        ),
    ],
)
def test_a_table_that_cannot_be_learned_is_refused(fit, change, options, named):
    with pytest.raises(UserError, match=named):
        fit([change(at, row) for at, row in enumerate(reports(200))], **options)


def test_a_missing_extra_gives_the_command_that_installs_it(tmp_path, monkeypatch):
    monkeypatch.setitem(errors.EXTRA_MODULES, "train", ("not_installed",))
    with pytest.raises(UserError, match=r"pip install .*'torch>=[\d.]+' 'transformers>=[\d.]+'$"):
        calibrant.train(SCHEMA.model_dump(), reports(200), tmp_path / "bundle")
