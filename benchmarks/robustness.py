"""Non-narratives, negated facts and near-certain answers. Usage: python -m benchmarks.robustness BUNDLE…"""

import sys

import numpy as np

import calibrant
from benchmarks.ciss import BINARY, SCHEMA, labelled
from benchmarks.output import show
from calibrant_models.outcomes import label_losses
from calibrant_models.progress import silent
from calibrant_models.training.targets import Targets
from tests.certainty import most_errors, near_certain
from tests.wordings import AFFIRMATIONS, DENIALS, FACTS, NON_NARRATIVES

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


def certainty(model):
    test, bundle = labelled("test"), model.bundle
    encoded, rows = model.network.encode_all(test.reports.texts, silent), []
    print(f"{(~encoded.ok).sum()} of {len(encoded.ok):,} reports of 2021 get no score.\n")
    for limited in (False, True):
        counts, losses, over = np.zeros(3), [], []
        for (name, span), y in zip(SCHEMA.spans.items(), test.labels[encoded.ok].T, strict=True):
            calibration = bundle.calibrations[name]
            calibration = calibration if limited else calibration.model_copy(update={"limits": None})
            p = calibration.apply(encoded.logits[encoded.ok, span])
            counts += (own := near_certain(p, y))
            losses.append(label_losses(p[y >= 0], y[y >= 0]).mean())
            if own[2] > most_errors(own[1]):
                over.append(f"{name} ({own[2]:.0f} for {own[1]:.1f})")
        answers, promised, wrong = counts
        figures = [
            int(answers),
            promised,
            most_errors(promised),
            int(wrong),
            np.mean(losses),
            ", ".join(over) or "none",
        ]
        rows.append(["with limits" if limited else "without", *figures])
    show(["2021", "above 0.99", "errors promised", "99% bound", "made", "mean log loss", "over their own bound"], rows)


if __name__ == "__main__":
    for path in sys.argv[1:]:
        print(f"## {path}\n")
        for section in (non_narratives, negation, certainty):
            section(calibrant.load(path))
