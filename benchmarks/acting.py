"""Whether auto-coding thresholds hold, and whether evidence is what the probability rests on.

Usage: python -m benchmarks.acting auto-coding BUNDLE TABLE VARIABLE
       python -m benchmarks.acting evidence CISS_BUNDLE…
"""

import sys
import time
from pathlib import Path

import numpy as np

import calibrant
from benchmarks.ciss import SCHEMA, labelled
from benchmarks.output import show
from calibrant.tables.source import FileSource
from calibrant_models.encoders.text.sentences import sentences
from calibrant_models.evaluation.auto_coding import as_rule, auto_coding
from calibrant_models.evaluation.samples import unseen_sample
from calibrant_models.progress import silent
from calibrant_models.reports.labelled import read_labelled
from calibrant_models.reports.reports import ReportTable

SPLITS, CASES = 50, 100
STATED = ("rollover", "hit_tree", "hit_pole")


def thresholds(path, table, name):
    """Each is chosen on half of the reports, and tried on the other half."""
    model = calibrant.load(path)
    schema = model.bundle.schema
    data = read_labelled(ReportTable(FileSource(Path(table)), schema.columns), schema)
    sample, _ = unseen_sample(model, data, table, silent)
    y = sample.labels[:, list(schema.variables).index(name)]
    rows = np.flatnonzero((y >= 0) & (sample.weights > 0))
    p = model.bundle.probabilities(sample.logits)[:, schema.spans[name]]
    for goal in (0.95, 0.8):
        tried = []
        for seed in range(SPLITS):
            first, second = np.array_split(np.random.default_rng(seed).permutation(rows), 2)
            if rule := as_rule(auto_coding(p[first], y[first], sample.weights[first], goal)):
                accepted = second[rule.decide(p[second]) == 0]
                tried.append(((p[accepted].argmax(axis=1) == y[accepted]).mean() >= goal, len(accepted) / len(second)))
        reached, shares = np.reshape(tried, (-1, 2)).T
        yield [
            f"{goal:.0%}",
            len(rows),
            SPLITS - len(tried),
            int(reached.sum()),
            f"{shares.mean():.0%}" if tried else "",
        ]


def evidence(path):
    """Among true cases of three sentences or more. A case without evidence counts as a miss."""
    model, test, rng, wins = calibrant.load(path), labelled("test"), np.random.default_rng(0), []
    for name in STATED:
        true = np.flatnonzero(test.labels[:, list(SCHEMA.variables).index(name)] == 1)
        texts = [text for row in rng.permutation(true) if len(sentences(text := test.reports.texts[row])) >= 3][:CASES]
        pairs = []
        for text, found in zip(texts, model.explain(texts)[f"{name}_evidence"].to_pylist(), strict=True):
            if found:
                parts = [each.strip() for each in sentences(text)]
                others = [at for at in range(len(parts)) if parts[at] != found]
                pairs += [" ".join(np.delete(parts, at)) for at in (parts.index(found), rng.choice(others))]
        p = model.score(pairs)[f"{name}_calibrated_prob"].to_numpy()
        wins.append(f"{(p[::2] < p[1::2]).sum() / len(texts):.0%} ({len(texts) - len(pairs) // 2} without)")
    seconds = []
    for score in (model.score, model.explain):
        began = time.process_time()
        score(test.reports.texts[:CASES])
        seconds.append(time.process_time() - began)
    return [model.bundle.figures["training"]["mode"], *wins, f"{seconds[1] / seconds[0]:.1f}×"]


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["auto-coding", *arguments] if len(arguments) == 3:
            show(["goal", "reports", "declined", "reached", "share accepted"], thresholds(*arguments))
        case ["evidence", *bundles] if bundles:
            show(["recipe", *STATED, "CPU time against scoring"], map(evidence, bundles))
        case _:
            sys.exit(__doc__)
