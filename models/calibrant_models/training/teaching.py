"""Learning from a teacher's answers: which variables it teaches, and with what targets.

The encoder learns a taught variable from the teacher alone. That leaves every one of people's labels free to fit the
head and to calibrate, by cross-fitting.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import Ridge, RidgeCV

from calibrant_kernels.arrays import Bools, Floats, Ints
from calibrant_models.calibration.selection import FOLDS
from calibrant_models.encoders.head import Head
from calibrant_models.encoders.text.reader import TextReader
from calibrant_models.evaluation.figures import beats_chance, macro_auc
from calibrant_models.evaluation.teacher import Use
from calibrant_models.identity import fingerprints
from calibrant_models.outcomes import both_sides, indicators
from calibrant_models.schema import Schema
from calibrant_models.teachers.answers import TeacherAnswers
from calibrant_models.training.dataset import Dataset
from calibrant_models.training.parts import Part, group_folds
from calibrant_models.training.targets import Examples, Targets

LEAST_ANSWERS = 50
MOST_TO_JUDGE = 5000  # answers, and labels
SUREST = 1e-4
MOST_ENRICHED = 3  # times its prevalence, that a class may be common among the reports that a teacher read
EVEN_AT = 550  # labels. With fewer, the encoder can learn less from them than word counts do


@dataclass(frozen=True)
class Teaching:
    texts: list[str]
    examples: Examples  # known only for the taught variables
    uses: dict[str, Use]
    from_labels: list[str]  # the variables that the encoder learns from labels, as it would without a teacher

    @property
    def taught(self) -> list[str]:
        return [name for name, use in self.uses.items() if use == "taught"]

    def linear_head(self, schema: Schema, embeddings: Floats) -> Head:
        """For a frozen encoder, from the examples' embeddings: it imitates the teacher's log odds."""
        weight, bias = np.zeros((embeddings.shape[1], schema.width)), np.zeros(schema.width)
        for name in self.taught:
            span = schema.spans[name]
            rows = self.examples.targets.known[:, span.start]
            z = np.log(both_sides(self.examples.targets.values[rows, span]).clip(SUREST))
            z = z[:, 1:] - z[:, :1] if schema.variables[name].binary else z
            penalties = embeddings.var(axis=0).sum() * np.logspace(-2, 2, 9)
            fitted = RidgeCV(penalties).fit(embeddings[rows], z)
            weight[:, span], bias[span] = np.atleast_2d(fitted.coef_).T, fitted.intercept_
        return Head(weight.astype(np.float32), bias.astype(np.float32))


def plan_teaching(
    schema: Schema, dataset: Dataset, answers: TeacherAnswers, reader: TextReader, *, frozen: bool
) -> Teaching:
    """A report that may calibrate or test does not teach, or the encoder would know it better than a new one."""
    data, parts, prints = dataset.data, dataset.parts, fingerprints(dataset.texts)
    ids, held = reader.read(answers.texts).ids, prints[(parts.of_row != Part.UNUSED) & (data.weights > 0)]
    pool = np.flatnonzero(np.array([len(each) > 0 for each in ids]) & ~np.isin(answers.fingerprints, held))
    judges = np.random.default_rng(0).permutation(parts.rows(Part.TRAIN, Part.VALIDATION, Part.CALIBRATION))
    judges, sample = judges[:MOST_TO_JUDGE], pool[:MOST_TO_JUDGE]
    words = _word_counts([*(dataset.tokens.ids[row] for row in judges), *(ids[row] for row in sample)])
    values, known = np.zeros((len(pool), schema.width), np.float32), np.zeros((len(pool), schema.width), bool)
    uses: dict[str, Use] = {}
    from_labels = []
    for (name, span), codes in zip(schema.spans.items(), data.labels.T, strict=True):
        rows, y = np.flatnonzero(codes[judges] >= 0), codes[judges][codes[judges] >= 0]
        answered = ~np.isnan(answers.p[pool, span.start])
        by_labels = _out_of_fold(words[rows], indicators(y, span.stop - span.start), parts.groups[judges[rows]])
        uses[name] = "too few answers"
        if len(read := np.flatnonzero(answered[: len(sample)])) >= LEAST_ANSWERS:
            soft = _at_plausible_rates(answers.p[pool[answered], span], codes[data.weights > 0])
            imitation = _ridge(words[len(judges) + read], soft[: len(read)], words[rows])
            uses[name] = _judge(
                answers.about(prints[judges[rows]])[:, span], imitation, None if frozen else by_labels, y
            )
            if uses[name] == "taught":
                values[answered, span], known[answered, span] = soft, True
        if uses[name] != "taught" and beats_chance(by_labels, y):
            from_labels.append(name)
    kept = np.flatnonzero(known.any(axis=1))
    examples = Examples([ids[row] for row in pool[kept]], Targets(values, known)[kept])
    return Teaching([answers.texts[row] for row in pool[kept]], examples, uses, from_labels)


def _judge(direct: Floats, imitation: Floats, by_labels: Floats | None, y: Ints) -> Use:
    """A quick word-count model stands in for the encoder, taught once by the teacher and once by the labels."""
    both = ~np.isnan(direct[:, 0])
    if not beats_chance(imitation, y) and not beats_chance(direct[both], y[both]):
        return "no better than chance"
    if by_labels is None or not beats_chance(by_labels, y):
        return "taught"
    taught, labelled = (1 - (macro_auc(each, y, np.ones(len(y))) or 0) for each in (imitation, by_labels))
    return "the labels teach more" if labelled < min(len(y) / EVEN_AT, 1) * taught - 3 / len(y) else "taught"


def _at_plausible_rates(p: Floats, codes: Ints) -> Floats:
    """A teacher may rank well and still say 0.01 of every true case. Its odds are shifted to near people's rates."""
    full = both_sides(p).clip(SUREST)
    counts = np.bincount(codes[codes >= 0], minlength=full.shape[1]) + 0.5
    prevalence = counts / counts.sum()
    wanted = full.mean(axis=0).clip(prevalence, MOST_ENRICHED * prevalence)
    for _ in range(50):
        full = full * wanted / full.mean(axis=0)
        full /= full.sum(axis=1, keepdims=True)
    return full[:, -p.shape[1] :]


def _word_counts(ids: Sequence[Ints]) -> sparse.csr_array:
    def terms(tokens: Ints) -> list[int]:
        return [*tokens.tolist(), *((tokens[:-1] + 1).astype(np.int64) << 32 | tokens[1:]).tolist()]

    return sparse.csr_array(TfidfVectorizer(analyzer=terms, min_df=2, sublinear_tf=True).fit_transform(ids))


def _ridge(x: sparse.csr_array, targets: Floats, new: sparse.csr_array) -> Floats:
    """About the mean, so that folds with different rates can be pooled."""
    fitted = Ridge(alpha=1.0, solver="sparse_cg").fit(x, targets - targets.mean(axis=0))
    return np.asarray(fitted.predict(new)).reshape(new.shape[0], targets.shape[1])


def _out_of_fold(x: sparse.csr_array, hits: Bools, groups: Ints) -> Floats:
    scores, folds = np.zeros(hits.shape), group_folds(groups, FOLDS, 0)
    for held in (folds == each for each in np.unique(folds) if folds.any()):
        scores[held] = _ridge(x[~held], hits[~held].astype(np.float64), x[held])
    return scores
