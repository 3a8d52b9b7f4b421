"""Which recipe to use, by kind of report and number of labels; and the shape of the `--fast` encoder.

Usage: python -m benchmarks.recipes shapes [DATASET…]
       python -m benchmarks.recipes labels [DATASET…] [RECIPE…]
"""

import sys
import tempfile
from unittest import mock

import numpy as np
import pyarrow.parquet as pq
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import calibrant
from benchmarks.ciss import DATA, SCHEMA
from benchmarks.output import show
from calibrant_models.calibration.maps import uncalibrated
from calibrant_models.encoders.bert.weights import load_words
from calibrant_models.encoders.encoder import embed
from calibrant_models.encoders.runtimes.choice import open_backend
from calibrant_models.encoders.text.reader import TextReader
from calibrant_models.outcomes import label_losses
from calibrant_models.progress import silent
from calibrant_models.reports.frames import FrameSource
from calibrant_models.reports.labelled import read_labelled
from calibrant_models.reports.reports import ReportTable
from calibrant_models.schema import MULTILINGUAL_ENCODER, Schema
from calibrant_models.training import conv_body
from calibrant_models.training.dataset import read_dataset
from calibrant_models.training.parts import Part
from calibrant_models.training.recipes import Recipes

SHAPES = [(64, (1, 3, 9)), (128, (1, 3)), (128, (1, 3, 9)), (128, (1, 3, 9, 1)), (192, (1, 3, 9))]
RECIPES = {"TF-IDF": None, "frozen": {"frozen": True}, "fast": {"fast": True}, "default": {}}


def ciss():
    return SCHEMA, *(pq.read_table(DATA / "ciss" / f"{part}.parquet") for part in ("train", "test"))


def sgo():
    table = pq.read_table(DATA / "sgo" / "old-form.parquet")
    names = [field.name for field in table.schema if str(field.type) == "int8"]
    return Schema(variables={name: {"kind": "binary"} for name in names}), *_last_quarter_apart(table)


def mhlw():
    table = pq.read_table(DATA / "mhlw" / "injuries-ja.parquet")
    variable = {"kind": "choice", "classes": sorted(table["事故の型"].unique().drop_null().to_pylist())}
    return Schema(text={"encoder": MULTILINGUAL_ENCODER}, variables={"事故の型": variable}), *_last_quarter_apart(table)


def _last_quarter_apart(table):
    table = _shuffled(table)
    return table[: len(table) * 3 // 4], table[len(table) * 3 // 4 :]


def _shuffled(table):
    return table.take(np.random.default_rng(0).permutation(len(table)))


DATASETS = {each.__name__: each for each in (ciss, sgo, mhlw)}


def shapes(name):
    """Mean log loss before calibration, on rows held out of the training table."""
    schema, table, _ = DATASETS[name]()
    words = load_words(schema.text.encoder)
    reader = TextReader(words.tokenizer_json, schema.text)
    dataset, losses = read_dataset(schema, [FrameSource(frame=table)], reader, 0, False), []
    rows = dataset.parts.rows(Part.VALIDATION, Part.CALIBRATION, Part.TEST)
    for width, dilations in SHAPES:
        with mock.patch.multiple(conv_body, WIDTH=width, DILATIONS=dilations):
            encoder, head = Recipes(schema, reader, dataset, "log", 0, silent).fast(words, None, [])
        z = head.logits(embed(open_backend("auto", encoder), [dataset.tokens.ids[row] for row in rows]))
        each = zip(schema.spans.values(), dataset.data.labels[rows].T, strict=True)
        losses.append(np.mean([label_losses(uncalibrated(z[y >= 0, span]), y[y >= 0]).mean() for span, y in each]))
    return [name, *losses]


def labelled(schema, table):
    return read_labelled(ReportTable(FrameSource(frame=table), schema.columns), schema)


def linear_figures(schema, x, train, later_x, later, penalty=10):
    """Logistic regression on any features: macro AUC over the binary variables, and the first other's accuracy."""
    aucs, accuracies = [], []
    for variable, y, truth in zip(schema.variables.values(), train.labels.T, later.labels.T, strict=True):
        fitted, known = LogisticRegression(C=penalty, max_iter=1000).fit(x[y >= 0], y[y >= 0]), truth >= 0
        if variable.binary:
            aucs.append(roc_auc_score(truth[known], fitted.decision_function(later_x[known])))
        else:
            accuracies.append(np.mean(fitted.predict(later_x[known]) == truth[known]))
    return np.mean(aucs) if aucs else None, next(iter(accuracies), None)


def tf_idf(schema):
    """Of words, or of characters where no spaces part them."""
    by_character = {"analyzer": "char", "ngram_range": (1, 3)} if schema.text.encoder == MULTILINGUAL_ENCODER else {}
    return TfidfVectorizer(**{"ngram_range": (1, 2), "min_df": 2, "sublinear_tf": True} | by_character)


def figures(recipe, schema, table, later):
    if recipe == "TF-IDF":
        train, test, vectorizer = labelled(schema, table), labelled(schema, later), tf_idf(schema)
        x = vectorizer.fit_transform(train.reports.texts)
        return linear_figures(schema, x, train, vectorizer.transform(test.reports.texts), test)
    with tempfile.TemporaryDirectory() as folder:
        calibrant.train(schema.model_dump(), table, f"{folder}/bundle", **RECIPES[recipe])
        found = calibrant.evaluate(f"{folder}/bundle", later)
    return found.macro_auc, next((each.accuracy for each in found.variables.values() if each.kind != "binary"), None)


def labels(name, recipes):
    schema, table, later = DATASETS[name]()
    for size in (300, 1000, len(table)):
        found = (figures(recipe, schema, _shuffled(table)[:size], later) for recipe in recipes)
        cells = [" / ".join(filter(None, [auc and f"{auc:.3f}", right and f"{right:.1%}"])) for auc, right in found]
        yield [name, size, *cells]


if __name__ == "__main__":
    names = [name for name in DATASETS if name in sys.argv] or list(DATASETS)
    if sys.argv[1:2] == ["shapes"]:
        show(["log loss by width × depth", *(f"{w} × {len(d)}" for w, d in SHAPES)], map(shapes, names))
    elif sys.argv[1:2] == ["labels"]:
        recipes = [name for name in RECIPES if name in sys.argv] or list(RECIPES)
        show(["macro AUC / accuracy", "labels", *recipes], (row for name in names for row in labels(name, recipes)))
    else:
        sys.exit(__doc__)
