"""From a schema and a labelled table to a bundle and its test figures."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import Literal

import numpy as np

from calibrant_kernels.arrays import Floats, Ints
from calibrant_models.bundle import Bundle, HeldOut, TrainingTexts
from calibrant_models.encoders.bert.weights import Bert, Words, load_pretrained, load_words
from calibrant_models.encoders.encoder import Backend, Encoder, embed
from calibrant_models.encoders.head import Extent
from calibrant_models.encoders.hub import revision_of
from calibrant_models.encoders.runtimes.choice import RUNTIME_FAILURES, open_backend, successor
from calibrant_models.encoders.text.familiarity import Vocabulary
from calibrant_models.encoders.text.reader import TextReader
from calibrant_models.encoders.text.sentences import sentences
from calibrant_models.errors import require_extra
from calibrant_models.evaluation.evaluate import Evaluation, EvaluationOptions, evaluate
from calibrant_models.evaluation.samples import Sample
from calibrant_models.evaluation.teacher import TeacherFigures, side_by_side
from calibrant_models.identity import each_text_once, fingerprints
from calibrant_models.lineage import Lineage, TableRecord
from calibrant_models.outcomes import UNKNOWN
from calibrant_models.probes import make_probes, settle_precision
from calibrant_models.progress import Progress, in_steps, silent
from calibrant_models.reports.reports import ReportTable
from calibrant_models.reports.source import TableSource
from calibrant_models.reports.status import Status
from calibrant_models.schema import Schema
from calibrant_models.teachers.answers import TeacherAnswers, read_answers
from calibrant_models.training.calibrate import calibrate, cross_fit, group_spreads, scarcity_notes
from calibrant_models.training.dataset import Dataset, check_teacher, read_dataset
from calibrant_models.training.linear import Fitted, fit_frozen, is_small
from calibrant_models.training.parts import Part
from calibrant_models.training.targets import Loss
from calibrant_models.training.teaching import Teaching, plan_teaching

Mode = Literal["full", "frozen", "fast"]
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
    answers: TableSource | None = None


@dataclass(frozen=True)
class Trained:
    """An encoder and its head, before calibration."""

    encoder: Encoder
    fitted: Fitted
    extent: Extent | None
    learned_labels: list[str]  # the variables whose logits are not honest on the train and validation rows


def train(
    schema: Schema, sources: TableSource | Sequence[TableSource], options: Options, progress: Progress = silent
) -> tuple[Bundle, Evaluation]:
    sources = [sources] if isinstance(sources, TableSource) else sources
    if options.mode != "frozen":
        require_extra(
            "train", "Fine-tuning (any training without --frozen)", *(["torch"] if options.mode == "fast" else [])
        )
    name, teacher = options.encoder or schema.text.encoder, options.teacher
    if options.mode == "fast" and options.unlabelled and not teacher:
        ReportTable(options.unlabelled, schema.columns, {}, need_time=False)  # a mistake in it shows before training
        options = replace(
            options, teacher=(teacher := train(schema, sources, replace(options, mode="full"), progress)[0])
        )
    if teacher:
        check_teacher(schema, teacher)
    start = load_words(name) if options.mode == "fast" else load_pretrained(name)
    positions = start.positions if isinstance(start, Words) else start.architecture.max_position_embeddings
    schema = schema.model_copy(update={"text": schema.text.for_encoder(name, positions)})
    reader = TextReader(start.tokenizer_json, schema.text)
    dataset = read_dataset(schema, sources, reader, options.seed, options.by_time, teacher)
    answers = read_answers(schema, options.answers, reader.normalise) if options.answers else None
    schema, teaching = schema.model_copy(update={"columns": dataset.columns}), None
    if answers:
        if is_small(pooled := dataset.parts.without_test()):  # a tenth of a few labels could show nothing
            dataset = replace(dataset, parts=pooled)
        teaching = plan_teaching(schema, dataset, answers, reader, frozen=options.mode == "frozen")
    taught = teaching if teaching and teaching.taught else None
    trained = _fit(schema, start, reader, dataset, taught, options, progress)
    bundle, sample, notes = _calibrate(schema, trained, reader, dataset, taught, teacher)
    evaluation = evaluate(bundle, sample, EvaluationOptions(), [*dataset.notes, *notes])
    if answers and teaching:
        evaluation = _with_teacher(evaluation, bundle, sample, dataset, answers, teaching)
    parts = dataset.parts
    training = {
        "mode": options.mode,
        "loss": options.loss,
        "seed": options.seed,
        "weighted": dataset.data.weighted,
        "cross_fitted": len(trained.fitted.calibration_rows) > len(parts.rows(Part.CALIBRATION)),
        "rows": {part.name.lower(): len(parts.rows(part)) for part in Part},
    }
    tables = dataset.data.records("labels")
    if answers and options.answers:
        tables.append(TableRecord.of(options.answers, "answers", answers.rows))
    if options.unlabelled and options.mode == "fast":
        pieces = ReportTable(options.unlabelled, schema.columns, {}, need_time=False)
        tables.append(TableRecord.of(options.unlabelled, "unlabelled", sum(len(each.texts) for each in pieces)))
    taught_by = answers.teacher if answers else teacher.id if teacher else None
    lineage = Lineage(tables=tuple(tables), encoder_revision=revision_of(name), teacher=taught_by)
    bundle = replace(bundle, figures={"training": training, "test": evaluation.headline()}, lineage=lineage)
    return bundle, replace(evaluation, bundle=bundle.id)


def _fit(
    schema: Schema,
    start: Bert | Words,
    reader: TextReader,
    dataset: Dataset,
    teaching: Teaching | None,
    options: Options,
    progress: Progress,
) -> Trained:
    parts, labels = dataset.parts, dataset.data.labels
    used, taught = np.flatnonzero(parts.of_row != Part.UNUSED), teaching.taught if teaching else []
    if options.mode == "frozen" and isinstance(start, Bert):
        backend, fitted_on = open_backend("auto", start), parts.rows(Part.TRAIN, Part.VALIDATION, Part.CALIBRATION)
        embeddings, head = _embed_rows(backend, dataset, used, progress), None
        if teaching:
            head = teaching.linear_head(schema, _embed(backend, teaching.examples.ids, progress))
        fitted = fit_frozen(schema, embeddings, labels, parts, options.loss, progress, head, taught)
        extent = Extent.learn(embeddings[fitted_on], _embed_sentences(backend, reader, dataset, fitted_on))
        return Trained(start, fitted, extent, [])
    from calibrant_models.training.recipes import Recipes  # it needs torch

    recipes = Recipes(schema, reader, dataset, options.loss, options.seed, progress, teaching)
    if isinstance(start, Words):
        encoder, head = recipes.fast(start, options.teacher, _unlabelled(options.unlabelled, schema, reader, dataset))
    else:
        encoder, head = recipes.fine_tune(start)
    rows = used if teaching else parts.rows(Part.CALIBRATION, Part.TEST)
    embeddings = _embed_rows(open_backend("auto", encoder), dataset, rows, progress)
    if not teaching:
        return Trained(encoder, Fitted(head, head.logits(embeddings), parts.rows(Part.CALIBRATION)), None, [])
    fitted = fit_frozen(schema, embeddings, labels, parts, options.loss, progress, head, taught, teaching.from_labels)
    return Trained(encoder, fitted, None, teaching.from_labels)


def _calibrate(
    schema: Schema,
    trained: Trained,
    reader: TextReader,
    dataset: Dataset,
    teaching: Teaching | None,
    teacher: Bundle | None,
) -> tuple[Bundle, Sample, list[str]]:
    """The bundle; a sample to test it on, row for row with the dataset; and notes."""
    data, parts, logits, rows = dataset.data, dataset.parts, trained.fitted.logits, trained.fitted.calibration_rows
    test, trained_on, labels = parts.rows(Part.TEST), parts.rows(Part.TRAIN, Part.VALIDATION), data.labels.copy()
    labels[np.ix_(trained_on, np.isin(list(schema.variables), trained.learned_labels))] = UNKNOWN
    enriched = dataset.has_chosen_rows
    calibrations = calibrate(schema, logits[rows], labels[rows], data.weights[rows], enriched=enriched)
    honest = np.r_[np.setdiff1d(rows, trained_on) if trained.learned_labels else rows, test]
    honest = honest[data.weights[honest] > 0]
    held_out = HeldOut.sample(logits[honest], data.weights[honest], float(np.mean(dataset.tokens.status != Status.OK)))
    prints, fitted_on = fingerprints(dataset.texts), np.union1d(trained_on, parts.rows(Part.CALIBRATION))
    others = teacher.trained_on if teacher else prints[:0]  # what it learned by heart, its student may have too
    distinct = each_text_once(fitted_on, prints)
    ids = [*(dataset.tokens.ids[row] for row in distinct), *(teaching.examples.ids if teaching else ())]
    every_version = np.isin(parts.groups, parts.groups[fitted_on]) & (dataset.tokens.status == Status.OK)
    texts = TrainingTexts(
        vocabulary=Vocabulary.learn(ids, reader.language),
        extent=trained.extent,
        fingerprints=np.union1d(prints[every_version], fingerprints(teaching.texts) if teaching else others),
        calibrated_on=np.setdiff1d(prints[[] if np.isin(rows, trained_on).any() else rows], prints[trained_on]),
    )
    probes = make_probes(trained.encoder, schema.text)
    bundle = Bundle(
        schema, dataset.kept, trained.encoder, trained.fitted.head, calibrations, probes, held_out, {}, texts
    )
    spreads = group_spreads(schema, bundle.probabilities(logits[honest]), data, honest)
    bundle = replace(bundle, held_out=held_out.model_copy(update={"group_spreads": spreads}))
    bundle = settle_precision(bundle, [dataset.tokens.ids[row] for row in honest[::-1]])
    random = (data.weights > 0) & (parts.of_row != Part.UNUSED)
    notes = scarcity_notes(schema, labels[rows][random[rows]], data.labels[random])
    weights = data.weights * np.isin(np.arange(len(labels)), test if len(test) else rows)
    sample = Sample(data.reports.ids, logits, labels, weights, data.name)
    if not len(test):
        each = zip(schema.variables.values(), schema.spans.values(), labels.T, strict=True)
        p = [
            cross_fit(variable, logits[:, span], codes, weights, parts.groups, enriched=enriched)
            for variable, span, codes in each
        ]
        sample = replace(sample, cross_fitted=np.hstack(p))
        notes.append(
            "The figures are cross-fitted: each label is judged by a head and a map that were fitted without it."
        )
    return bundle, sample, notes


def _with_teacher(
    evaluation: Evaluation,
    bundle: Bundle,
    sample: Sample,
    dataset: Dataset,
    answers: TeacherAnswers,
    teaching: Teaching,
) -> Evaluation:
    theirs = answers.about(fingerprints(dataset.texts))
    ours = sample.probabilities(bundle)
    variables = {
        name: side_by_side(teaching.uses[name], theirs[:, span], ours[:, span], codes, sample.weights)
        for (name, span), codes in zip(bundle.schema.spans.items(), sample.labels.T, strict=True)
    }
    notes = list(evaluation.notes)
    if not any(each.n for each in variables.values()):
        notes.append("The teacher answered none of the tested reports. To see its own figures, have it read them too.")
    return replace(evaluation, teacher=TeacherFigures(answers.teacher, variables), notes=notes)


def _embed_rows(backend: Backend, dataset: Dataset, rows: Ints, progress: Progress) -> Floats:
    embeddings = np.zeros((len(dataset.tokens.ids), backend.encoder.architecture.hidden_size), np.float32)
    embeddings[rows] = _embed(backend, [dataset.tokens.ids[row] for row in rows], progress)
    return embeddings


def _embed(backend: Backend, ids: Sequence[Ints], progress: Progress) -> Floats:
    """With the backend that will serve, so that the calibrators see the logits that they will be given."""
    try:
        return np.vstack(in_steps(partial(embed, backend), ids, progress))
    except RUNTIME_FAILURES:
        if not (other := successor(backend)):
            raise
        return _embed(other, ids, progress)


def _embed_sentences(backend: Backend, reader: TextReader, dataset: Dataset, rows: Ints) -> Floats:
    rng = np.random.default_rng(0)
    each = (sentences(dataset.texts[row]) for row in rng.choice(rows, min(SENTENCES_TO_TRY, 2 * len(rows))))
    ids = reader.read([own[rng.integers(len(own))] for own in each]).ids
    return embed(backend, [tokens for tokens in ids if len(tokens)])


def _unlabelled(source: TableSource | None, schema: Schema, reader: TextReader, dataset: Dataset) -> list[str]:
    """Without the labelled table's own texts, as the held-out ones must stay unseen."""
    pieces = ReportTable(source, schema.columns, {}, need_time=False) if source else ()
    texts = [reader.normalise(text) for reports in pieces for text in reports.texts]
    return list(compress(texts, ~np.isin(fingerprints(texts), fingerprints(dataset.texts))))
