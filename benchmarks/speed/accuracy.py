"""What the smaller encoder costs on the 2021 reports, beside two cheaper classifiers."""

import calibrant
from benchmarks.ciss import DATA, SCHEMA, labelled
from benchmarks.measuring import seconds
from benchmarks.output import show
from benchmarks.recipes import linear_figures, tf_idf
from benchmarks.speed.targets import at_least, at_most


def accuracy(bundles):
    default, fast = found = [calibrant.evaluate(path, DATA / "ciss" / "test.parquet") for path in bundles]
    rows = [
        [name, e.macro_auc, e.variables["collision"].accuracy, e.mean_ece, e.mean_ece_noise_floor]
        for name, e in zip(bundles._fields, found, strict=True)
    ]
    show(["bundle", "macro AUC", "collision accuracy", "mean ECE", "noise floor"], rows)
    yield at_most("fast, macro AUC below the default's", default.macro_auc - fast.macro_auc, 0.003)
    yield at_least("fast, collision accuracy", fast.variables["collision"].accuracy, 0.95)
    yield at_most("fast, mean ECE", fast.mean_ece, 0.02)


def cheaper(bundles):
    """Each with logistic regression. Their rates are of the features alone, from texts in memory."""
    from model2vec.distill import distill  # no test needs it, so it is in no extra

    train, test, model, rows = labelled("train"), labelled("test"), calibrant.load(bundles.fast), []
    static, vectorizer = distill(SCHEMA.text.encoder, pca_dims=256), tf_idf(SCHEMA).fit(train.reports.texts)
    for name, features, penalty in (("model2vec", static.encode, 100), ("TF-IDF", vectorizer.transform, 10)):
        x, rate = features(train.reports.texts), len(test.labels) / seconds(features, test.reports.texts)
        rows.append([name, rate, *linear_figures(SCHEMA, x, train, features(test.reports.texts), test, penalty)])
    rate, found = (
        len(test.labels) / seconds(model.score, test.reports.texts),
        calibrant.evaluate(bundles.fast, DATA / "ciss" / "test.parquet"),
    )
    rows.append(["--fast, to calibrated columns", rate, found.macro_auc, found.variables["collision"].accuracy])
    show(["classifier", "reports/s", "macro AUC", "collision accuracy"], rows)
    return ()
