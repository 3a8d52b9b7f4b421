"""Non-narratives, negated facts and near-certain answers.

Usage: python -m benchmarks.robustness BUNDLE… for CISS, and without a bundle for 20news and mhlw.
"""

import sys
import tempfile

import numpy as np

import calibrant
from benchmarks import recipes
from benchmarks.ciss import BINARY, DATA, SCHEMA, labelled
from benchmarks.output import show
from calibrant_models.calibration.estimator import SMALLEST
from calibrant_models.outcomes import label_losses
from calibrant_models.progress import silent
from calibrant_models.training.targets import Targets
from tests.support.certainty import most_errors, near_certain
from tests.support.wordings import AFFIRMATIONS, DENIALS, FACTS, NON_NARRATIVES

REPORTS_A_PHRASING = 15
EXAMPLES = {
    "V1 struck a deer.": "hit_animal",
    "V1 did not roll over": "rollover",
    "No rollover occurred. V1 struck the rear of V2.": "rollover",
    "V1 swerved, missed the tree and struck a fence.": "hit_tree",
}


def probabilities(model, texts):
    encoded = model.network.encode_all(texts, silent)
    return np.where(encoded.ok[:, None], model.bundle.probabilities(encoded.logits), np.nan)


def non_narratives(model):
    excess = (probabilities(model, NON_NARRATIVES) - Targets.of(SCHEMA, labelled("train").labels).prevalence()).max(1)
    scored = ~np.isnan(excess)
    rows = [[text, float(each)] for text, each, ok in zip(NON_NARRATIVES, excess, scored, strict=True) if ok]
    show([f"non-narratives that got scores: {scored.sum()} of {len(scored)}", "most above a prevalence"], rows)
    found = probabilities(model, list(EXAMPLES))
    show(
        ["text", "variable", "p"],
        [[t, n, float(p[BINARY.index(n)])] for (t, n), p in zip(EXAMPLES.items(), found, strict=True)],
    )


def negation(model):
    """Each phrasing is added to 2021 reports whose label is no, at the end of half and the start of the others."""
    test, rng, rows = labelled("test"), np.random.default_rng(0), []
    for name, words in FACTS.items():
        column, means = BINARY.index(name), []
        chosen = rng.choice(np.flatnonzero(test.labels[:, column] == 0), (len(DENIALS), REPORTS_A_PHRASING))
        for phrasings in (DENIALS, AFFIRMATIONS):
            texts = [
                " ".join([test.reports.texts[row], phrasing.format(**words)][:: -1 if at % 2 else 1])
                for phrasing, reports in zip(phrasings, chosen, strict=True)
                for at, row in enumerate(reports)
            ]
            means.append(np.nanmean(probabilities(model, texts)[:, column].reshape(chosen.shape), axis=1))
        rows.append([name, means[0].mean(), means[0].max(), means[1].mean(), means[1].min()])
    show(["fact", "negated", "its worst phrasing", "affirmed", "its worst phrasing"], rows)


def certainty(title, variables):
    """`variables` gives each one's calibration, logits and labels."""
    rows = []
    for limited in (False, True):
        counts, losses, over = np.zeros(3), [], []
        for name, (calibration, z, y) in variables.items():
            p = (calibration if limited else calibration.model_copy(update={"limits": None})).apply(z)
            counts += (own := near_certain(p, y))
            losses.append(label_losses(p[y >= 0], y[y >= 0]).mean())
            if own[2] > most_errors(own[1]):
                over.append(f"{name} ({own[2]:.0f} for {own[1]:.1f})")
        answers, promised, wrong = counts
        figures = [int(answers), promised, most_errors(promised), int(wrong), f"{np.mean(losses):.4f}"]
        rows.append(["with limits" if limited else "without", *figures, ", ".join(over) or "none"])
    show([title, "above 0.99", "errors promised", "99% bound", "made", "mean log loss", "over their own bound"], rows)


def later_reports(model, title, data):
    encoded, bundle = model.network.encode_all(data.reports.texts, silent), model.bundle
    print(f"{(~encoded.ok).sum()} of {len(encoded.ok):,} reports of {title} get no score.\n")
    each = zip(bundle.schema.spans.items(), data.labels[encoded.ok].T, strict=True)
    certainty(
        title, {name: (bundle.calibrations[name], encoded.logits[encoded.ok, span], y) for (name, span), y in each}
    )


def twenty_news():
    """Fitted on the even rows, and judged on the odd."""
    p, y = (np.load(DATA / "scores" / f"20news_{name}.npy") for name in ("probs", "labels"))
    z, y = np.log(p.clip(SMALLEST)), y.astype(int)
    certainty("20news", {"topic": (calibrant.Calibrator().fit(z[::2], y[::2]).calibration_, z[1::2], y[1::2])})


def work_injuries(recipe):
    """Trained on three quarters of the rows, and judged on the rest."""
    schema, table, later = recipes.mhlw()
    with tempfile.TemporaryDirectory() as folder:
        calibrant.train(schema.model_dump(), table, f"{folder}/bundle", **recipes.RECIPES[recipe])
        later_reports(calibrant.load(f"{folder}/bundle"), f"mhlw, {recipe}", recipes.labelled(schema, later))


if __name__ == "__main__":
    for path in sys.argv[1:]:
        print(f"## {path}\n")
        non_narratives(model := calibrant.load(path))
        negation(model)
        later_reports(model, "2021", labelled("test"))
    if not sys.argv[1:]:
        twenty_news()
        for recipe in ("fast", "default"):
            work_injuries(recipe)
