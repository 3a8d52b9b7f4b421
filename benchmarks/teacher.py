"""Which entailment model should teach, and how many labels its answers are worth.

Usage: python -m benchmarks.teacher models [NAME…]
       python -m benchmarks.teacher stated ANSWERS
       python -m benchmarks.teacher all ANSWERS

ANSWERS is what `calibrant ask --limit 1200` wrote for ciss/train.parquet and those variables.
"""

import sys
import tempfile
import time
from itertools import product
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from sklearn.metrics import roc_auc_score

import calibrant
from benchmarks.ciss import BINARY, DATA, SCHEMA, embeddings, labelled
from benchmarks.output import show
from calibrant import metrics
from calibrant_models.bundle import load_bundle
from calibrant_models.teachers.entailment import EntailmentTeacher
from calibrant_models.teachers.teacher import questions_of

MODELS = [
    "MoritzLaurer/deberta-v3-xsmall-zeroshot-v1.1-all-33",
    "cross-encoder/nli-MiniLM2-L6-H768",
    "MoritzLaurer/deberta-v3-base-zeroshot-v2.0",
    "MoritzLaurer/mDeBERTa-v3-base-mnli-xnli",
]
STATED = ["rollover", "hit_tree", "hit_pole", "intersection"]
OF_EACH_OUTCOME = 15
SIZES, DRAWS = (100, 300, 1000), 3


def model(name):
    """On training reports, as many true as false."""
    teacher, data, questions, aucs = EntailmentTeacher(name), labelled("train"), questions_of(SCHEMA), {}
    rng, began = np.random.default_rng(0), time.process_time()
    for variable in BINARY:
        codes = data.labels[:, list(SCHEMA.variables).index(variable)]
        rows = np.concatenate([rng.permutation(np.flatnonzero(codes == y))[:OF_EACH_OUTCOME] for y in (0, 1)])
        answers = [next(teacher.answer(data.reports.texts[row], [questions[variable]]))[0] for row in rows]
        aucs[variable] = roc_auc_score(codes[rows], answers)
    rate = 2 * OF_EACH_OUTCOME * len(BINARY) / (time.process_time() - began)
    return [name, np.mean([aucs[each] for each in STATED]), np.mean(list(aucs.values())), rate]


def draw(names, size, seed):
    """Random labels. A variable that has only one outcome among them cannot be trained, and is left out."""
    table = pq.read_table(DATA / "ciss" / "train.parquet")
    table = table.take(np.random.default_rng(seed).permutation(len(table))[:size])
    variables = {
        name: SCHEMA.variables[name].model_dump() for name in names if len(table[name].drop_null().unique()) > 1
    }
    return {"variables": variables}, table


def figures(names, size, seed, **recipe):
    """Each variable's log loss, ECE and total as a share of the truth, on the reports of 2021."""
    with tempfile.TemporaryDirectory() as folder:
        calibrant.train(*draw(names, size, seed), f"{folder}/bundle", seed=seed, **recipe)
        bundle = load_bundle(Path(folder) / "bundle")
    test = labelled("test")
    x = embeddings(bundle.encoder, test.reports.texts, "test" if recipe.get("frozen") else None)
    p, found = bundle.probabilities(bundle.head.logits(x)), dict.fromkeys(names, (np.nan,) * 3)
    for name, span in bundle.schema.spans.items():
        y = test.labels[:, list(SCHEMA.variables).index(name)]
        own, y = p[y >= 0, span], y[y >= 0]
        found[name] = (
            metrics.log_loss(own, y),
            metrics.ece(own, y),
            own[:, -1].sum() / (y == max(own.shape[1] - 1, 1)).sum(),
        )
    return np.array(list(found.values()))


def averaged(names, size, **recipe):
    return np.nanmean([figures(names, size, seed, **recipe) for seed in range(DRAWS)], axis=0)


def stated(answers):
    recipes = {"frozen": {"frozen": True}, "fast": {"fast": True}, "fast, taught": {"fast": True, "answers": answers}}
    for size, (name, recipe) in product((100, 300), recipes.items()):
        loss, ece, total = averaged(STATED, size, **recipe).T
        yield [size, name, loss.mean(), ece.mean(), f"{total.min():.2f} to {total.max():.2f}"]


def everything(answers):
    """The worth is how many more labels `--fast` alone would need to match the teacher with 100."""
    names = [*BINARY, "collision"]
    alone, taught = (
        np.array([averaged(names, size, fast=True, answers=each)[:, 0] for size in SIZES]).T for each in (None, answers)
    )
    for name, without, with_ in zip(names, alone, taught, strict=True):
        needed = np.exp(np.interp(-with_[0], -np.minimum.accumulate(without), np.log(SIZES), right=np.inf))
        worth = f"over {SIZES[-1] - SIZES[0]}" if np.isinf(needed) else f"{round(needed - SIZES[0], -1):.0f}"
        yield [name, *(f"{a:.3f} → {b:.3f}" for a, b in zip(without, with_, strict=True)), worth]


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["models", *names]:
            show(["teacher", "AUC, four stated facts", "all 14", "answers a core-second"], map(model, names or MODELS))
        case ["stated", answers]:
            show(["labels", "recipe", "log loss", "mean ECE", "totals, as shares of the truth"], stated(answers))
        case ["all", answers]:
            show(["log loss, alone → taught", *(f"{size:,} labels" for size in SIZES), "worth"], everything(answers))
        case _:
            sys.exit(__doc__)
