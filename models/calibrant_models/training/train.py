"""From a schema and a labelled table to a bundle and its test figures."""

import re
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import Literal

import numpy as np

from calibrant_kernels.arrays import Floats, Ints
from calibrant_models.bundle import Bundle, HeldOut, TrainingTexts
from calibrant_models.encoders.bert.weights import Bert, Words, load_pretrained, load_words
from calibrant_models.encoders.encoder import Backend, embed
from calibrant_models.encoders.head import Extent
from calibrant_models.encoders.runtimes.choice import RUNTIME_FAILURES, open_backend, successor
from calibrant_models.encoders.text.familiarity import Vocabulary
from calibrant_models.encoders.text.reader import TextReader
from calibrant_models.errors import require_extra
from calibrant_models.evaluation.evaluate import Evaluation, EvaluationOptions, evaluate
from calibrant_models.evaluation.samples import Sample, fingerprints
from calibrant_models.probes import make_probes, settle_precision
from calibrant_models.progress import Progress, in_steps, silent
from calibrant_models.reports.reports import ReportTable
from calibrant_models.reports.source import TableSource
from calibrant_models.reports.status import Status
from calibrant_models.schema import Schema
from calibrant_models.training.calibrate import calibrate, group_spreads
from calibrant_models.training.dataset import Dataset, check_teacher, read_dataset
from calibrant_models.training.linear import Fitted, fit_frozen
from calibrant_models.training.parts import Part
from calibrant_models.training.targets import Loss

Mode = Literal["full", "frozen", "fast"]
SENTENCE = re.compile(r"\S.*?(?:[.!?](?= )|[。!?]|$)")
SENTENCES_TO_TRY = 600


@dataclass(frozen=True)
class Options:
    mode: Mode = "full"
    encoder: str | None = None
    seed: int = 0
    loss: Loss = "log"
    by_time: bool = False
    unlabelled: TableSource | None = None
    teacher: Bundle | None = None


def train(
    schema: Schema, source: TableSource, options: Options, progress: Progress = silent
) -> tuple[Bundle, Evaluation]:
    if options.mode != "frozen":
        require_extra(
            "train", "Fine-tuning (any training without --frozen)", *(["torch"] if options.mode == "fast" else [])
        )
    name, teacher = options.encoder or schema.text.encoder, options.teacher
    if options.mode == "fast" and options.unlabelled and not teacher:
        ReportTable(options.unlabelled, schema.columns, {}, need_time=False)  # a mistake in it shows before training
        teacher, _ = train(schema, source, replace(options, mode="full"), progress)
    if teacher:
        check_teacher(schema, teacher)
    start = load_words(name) if options.mode == "fast" else load_pretrained(name)
    positions = start.positions if isinstance(start, Words) else start.architecture.max_position_embeddings
    schema = schema.model_copy(update={"text": schema.text.for_encoder(name, positions)})
    reader = TextReader(start.tokenizer_json, schema.text)
    dataset = read_dataset(schema, source, reader, options.seed, options.by_time, teacher)
    data, parts, extent = dataset.data, dataset.parts, None
    schema = schema.model_copy(update={"columns": dataset.columns})
    fitted_on = parts.rows(Part.TRAIN, Part.VALIDATION, Part.CALIBRATION)
    if options.mode == "frozen" and isinstance(start, Bert):
        backend = open_backend("auto", start)
        embeddings = _embed(backend, dataset, np.flatnonzero(parts.of_row != Part.UNUSED), progress)
        fitted = fit_frozen(schema, embeddings, data.labels, parts, options.loss, progress)
        extent = Extent.learn(embeddings[fitted_on], _embed_sentences(backend, reader, dataset, fitted_on))
    else:
        from calibrant_models.training.recipes import Recipes  # it needs torch

        recipes = Recipes(schema, reader, dataset, options.loss, options.seed, progress)
        if isinstance(start, Words):
            trained, head = recipes.fast(start, teacher, _unlabelled(options.unlabelled, schema, reader, dataset))
        else:
            trained, head = recipes.fine_tune(start)
        backend = open_backend("auto", trained)
        embeddings = _embed(backend, dataset, parts.rows(Part.CALIBRATION, Part.TEST), progress)
        fitted = Fitted(head, head.logits(embeddings), parts.rows(Part.CALIBRATION))
    encoder, prints = backend.encoder, fingerprints(dataset.texts)
    rows, test = fitted.calibration_rows, parts.rows(Part.TEST)
    cross_fitted = len(rows) > len(parts.rows(Part.CALIBRATION))
    calibrations = calibrate(schema, fitted.logits[rows], data.labels[rows], data.weights[rows])
    honest = np.r_[rows, test][data.weights[np.r_[rows, test]] > 0]
    unscored = float(np.mean(dataset.tokens.status != Status.OK))
    held_out = HeldOut.sample(fitted.logits[honest], data.weights[honest], unscored)
    probes = make_probes(encoder, schema.text)
    inherited = teacher.trained_on if teacher else prints[:0]  # what it learned by heart, its student may have too
    texts = TrainingTexts(
        vocabulary=Vocabulary.learn([dataset.tokens.ids[row] for row in fitted_on], reader.language),
        extent=extent,
        fingerprints=np.union1d(prints[fitted_on], inherited),
        calibrated_on=np.setdiff1d(
            prints[[] if cross_fitted else rows], prints[parts.rows(Part.TRAIN, Part.VALIDATION)]
        ),
    )
    bundle = Bundle(schema, dataset.kept, encoder, fitted.head, calibrations, probes, held_out, {}, texts)
    spreads = group_spreads(schema, bundle.probabilities(fitted.logits[honest]), data, honest)
    bundle = replace(bundle, held_out=held_out.model_copy(update={"group_spreads": spreads}))
    bundle = settle_precision(bundle, [dataset.tokens.ids[row] for row in honest[::-1]])
    ids = data.reports.ids
    sample = Sample([ids[row] for row in test], fitted.logits[test], data.labels[test], data.weights[test])
    evaluation = evaluate(bundle, sample, EvaluationOptions(), dataset.notes)
    training = {
        "mode": options.mode,
        "loss": options.loss,
        "seed": options.seed,
        "weighted": data.weighted,
        "cross_fitted": cross_fitted,
        **({"teacher": teacher.id} if teacher else {}),
        "rows": {part.name.lower(): len(parts.rows(part)) for part in Part},
    }
    bundle = replace(bundle, figures={"training": training, "test": evaluation.headline()})
    return bundle, replace(evaluation, bundle=bundle.id)


def _embed(backend: Backend, dataset: Dataset, rows: Ints, progress: Progress) -> Floats:
    """With the backend that will serve, so that the calibrators see the logits that they will be given."""
    embeddings = np.zeros((len(dataset.tokens.ids), backend.encoder.architecture.hidden_size), np.float32)
    try:
        embeddings[rows] = np.vstack(
            in_steps(partial(embed, backend), [dataset.tokens.ids[row] for row in rows], progress)
        )
    except RUNTIME_FAILURES:
        if not (other := successor(backend)):
            raise
        return _embed(other, dataset, rows, progress)
    return embeddings


def _embed_sentences(backend: Backend, reader: TextReader, dataset: Dataset, rows: Ints) -> Floats:
    rng = np.random.default_rng(0)
    each = (SENTENCE.findall(dataset.texts[row]) for row in rng.choice(rows, min(SENTENCES_TO_TRY, 2 * len(rows))))
    ids = reader.read([sentences[rng.integers(len(sentences))] for sentences in each]).ids
    return embed(backend, [tokens for tokens in ids if len(tokens)])


def _unlabelled(source: TableSource | None, schema: Schema, reader: TextReader, dataset: Dataset) -> list[str]:
    """Without the labelled table's own texts, as the held-out ones must stay unseen."""
    pieces = ReportTable(source, schema.columns, {}, need_time=False) if source else ()
    texts = [reader.normalise(text) for reports in pieces for text in reports.texts]
    return list(compress(texts, ~np.isin(fingerprints(texts), fingerprints(dataset.texts))))
