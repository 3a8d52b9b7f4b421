"""The CISS crash reports, as the benchmarks use them."""

import os
import sys
from functools import cache
from pathlib import Path

import numpy as np

from calibrant.tables.source import FileSource
from calibrant_models.bundle import load_bundle
from calibrant_models.encoders.encoder import embed
from calibrant_models.encoders.runtimes.choice import open_backend
from calibrant_models.encoders.text.reader import TextReader
from calibrant_models.files import cache_folder
from calibrant_models.reports.labelled import read_labelled
from calibrant_models.reports.reports import ReportTable
from calibrant_models.schema import read_schema
from calibrant_models.training.parts import Part, duplicate_groups, split

if not os.environ.get("CALIBRANT_DATA"):
    sys.exit("Set CALIBRANT_DATA to the folder that holds ciss/ and sgo/.")
DATA = Path(os.environ["CALIBRANT_DATA"])
SCHEMA = read_schema(DATA / "ciss" / "schema.toml")
BINARY = [name for name, variable in SCHEMA.variables.items() if variable.binary]


@cache
def labelled(part):
    source = FileSource(DATA / "ciss" / f"{part}.parquet")
    return read_labelled(ReportTable(source, SCHEMA.columns), SCHEMA, ["survey_weight"])


def embeddings(encoder, texts, name):
    """With a name they are kept in the user's cache, as several benchmarks need the same ones."""
    path = cache_folder("benchmarks") / f"{encoder.digest[:16]}-{name}.npy"
    if name and path.exists():
        return np.load(path)
    found = embed(open_backend("auto", encoder), TextReader(encoder.tokenizer_json, SCHEMA.text).read(texts).ids)
    if name:
        np.save(path, found)
    return found


def parts_of(rows, seed=0, representative=None):
    """How `train` would split these rows of the training table."""
    reports, everyone = labelled("train").reports, np.ones(len(rows), bool)
    ids, texts = reports.ids, [" ".join(text.split()) for text in reports.texts]
    groups = duplicate_groups([ids[row] for row in rows], [texts[row] for row in rows])
    return split(groups, everyone, everyone if representative is None else representative, seed)


class Trained:
    """A fine-tuned CISS bundle, with its logits and labels on the rows that it never trained on."""

    def __init__(self, path):
        self.bundle, train = load_bundle(Path(path)), labelled("train")
        parts = parts_of(range(len(train.labels)), self.bundle.figures["training"]["seed"])
        self.logits, self.labels, self.rows = (
            {},
            {},
            {"calibration": parts.rows(Part.CALIBRATION), "held out": parts.rows(Part.TEST)},
        )
        for name, source, rows in [
            *((n, train, r) for n, r in self.rows.items()),
            ("2021", labelled("test"), range(len(labelled("test").labels))),
        ]:
            texts = [source.reports.texts[row] for row in rows]
            self.logits[name] = self.bundle.head.logits(embeddings(self.bundle.encoder, texts, name))
            self.labels[name] = source.labels[rows]
