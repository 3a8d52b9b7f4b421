"""A notebook can do what the commands do, on whatever frame it holds."""

from dataclasses import replace

import datasets
import duckdb
import numpy as np
import polars
import pyarrow.dataset
import pytest

import calibrant
from calibrant.demo.synthetic import SCHEMA, synthetic_reports
from calibrant_models.schema import Schema
from tests.support import tiny

FRAMES = {
    "Arrow": lambda table: table,
    "a stream of batches": lambda table: table.to_reader(100),
    "pandas": lambda table: table.to_pandas().set_index("id").assign(odd=[object()] * len(table)),
    "Polars": lambda table: polars.from_arrow(table).with_columns(polars.col("collision").cast(polars.Categorical)),
    "DuckDB": duckdb.from_arrow,
    "an Arrow dataset": pyarrow.dataset.dataset,
    "Hugging Face": lambda table: (
        datasets.Dataset(table[::-1]).select(range(len(table))[::-1]).class_encode_column("collision")
    ),
    "records": lambda table: table.to_pylist(),
}
LABELLED, LATER = synthetic_reports(200, 1), synthetic_reports(400, 2, winter=True)
VARIABLES = {name: SCHEMA.variables[name] for name in ("rollover", "icy_road", "collision")}
SPEC = Schema(columns=SCHEMA.columns, variables=VARIABLES).model_dump()


@pytest.fixture(scope="module")
def from_files(encoder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    labelled, later = tiny.save(LABELLED, folder / "a.csv"), tiny.save(LATER, folder / "b.xlsx")
    trained = calibrant.train(SPEC, labelled, folder / "bundle", frozen=True, encoder=str(encoder))
    return (
        trained,
        calibrant.evaluate(folder / "bundle", later),
        calibrant.recalibrate(folder / "bundle", later, folder / "new"),
    )


@pytest.mark.parametrize("kind", FRAMES)
def test_each_kind_of_frame_gives_what_a_file_gives(kind, from_files, encoder, tmp_path):
    frame, bundle = FRAMES[kind], tmp_path / "bundle"
    trained = calibrant.train(SPEC, frame(LABELLED), bundle, frozen=True, encoder=str(encoder))
    assert trained.bundle == from_files[0].bundle and (bundle / "report.html").exists()
    assert (
        replace(calibrant.evaluate(bundle, frame(LATER)), table="b.xlsx", date=from_files[1].date).json()
        == from_files[1].json()
    )
    update = calibrant.recalibrate(bundle, frame(LATER), tmp_path / "new")
    assert update.comparisons["icy_road"].adopted and update.bundle.id == from_files[2].bundle.id
    scored = calibrant.load(tmp_path / "new").score(frame(LATER))
    assert scored.select(["id", "time", "site"]).to_pylist() == LATER.select(["id", "time", "site"]).to_pylist()


@pytest.mark.parametrize(
    ("schema", "table", "named"),
    [
        ({"variables": {"a": {"kind": "binry"}}}, LABELLED, "variables.a.kind"),
        (SPEC, [row | {"text": {"en": "a", "fr": "b"}} for row in LABELLED.to_pylist()], "'text' holds something"),
        (SPEC, np.zeros(3), "ndarray is not a table"),
        (SPEC, LABELLED.to_pandas().assign(rollover="perhaps"), "the table, row 1, column 'rollover'"),
    ],
)
def test_a_mistake_is_named(schema, table, named, encoder, tmp_path):
    with pytest.raises(calibrant.UserError, match=named):
        calibrant.train(schema, table, tmp_path / "bundle", frozen=True, encoder=str(encoder))


@pytest.mark.parametrize("given", [datasets.Dataset(LATER).to_iterable_dataset(), object(), 7])
def test_what_is_no_table_is_refused_by_name(model, given):
    with pytest.raises(calibrant.UserError, match=f"{type(given).__name__} is not a table"):
        model.score(given)
