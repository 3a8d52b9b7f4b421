"""From a schema and a labelled table to a bundle and its test figures."""

import re
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np

from calibrant_kernels.arrays import Floats, Ints
from calibrant_models.bundle import Bundle, HeldOut, TrainingTexts
from calibrant_models.encoders.bert.weights import Bert, load_pretrained
from calibrant_models.encoders.encoder import embed
from calibrant_models.encoders.head import Extent, Head
from calibrant_models.encoders.runtimes.choice import open_backend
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
from calibrant_models.training.augmentation.augmenter import Augmenter
from calibrant_models.training.calibrate import calibrate, group_spreads
from calibrant_models.training.dataset import Dataset, read_dataset
from calibrant_models.training.linear import Fitted, fit_frozen
from calibrant_models.training.parts import Part
from calibrant_models.training.targets import Examples, Loss, Targets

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


def train(
    schema: Schema, source: TableSource, options: Options, progress: Progress = silent
) -> tuple[Bundle, Evaluation]:
    if options.mode != "frozen":
        require_extra("train", "Fine-tuning (any training without --frozen)")
    name = options.encoder or schema.text.encoder
    encoder = load_pretrained(name)
    schema = schema.model_copy(
        update={"text": schema.text.for_encoder(name, encoder.architecture.max_position_embeddings)}
    )
    reader = TextReader(encoder.tokenizer_json, schema.text)
    dataset = read_dataset(schema, source, reader, options.seed, options.by_time)
    data, parts, extent = dataset.data, dataset.parts, None
    schema = schema.model_copy(update={"columns": dataset.columns})
    fitted_on = parts.rows(Part.TRAIN, Part.VALIDATION, Part.CALIBRATION)
    if options.mode == "frozen":
        embeddings = _embed(encoder, dataset, np.flatnonzero(parts.of_row != Part.UNUSED), progress)
        fitted = fit_frozen(schema, embeddings, data.labels, parts, options.loss, progress)
        extent = Extent.learn(embeddings[fitted_on], _embed_sentences(encoder, reader, dataset, fitted_on))
    else:
        encoder, head = _tune(schema, encoder, reader, dataset, options, progress)
        embeddings = _embed(encoder, dataset, parts.rows(Part.CALIBRATION, Part.TEST), progress)
        fitted = Fitted(head, head.logits(embeddings), parts.rows(Part.CALIBRATION))
    rows, test = fitted.calibration_rows, parts.rows(Part.TEST)
    calibrations = calibrate(schema, fitted.logits[rows], data.labels[rows], data.weights[rows])
    honest = np.r_[rows, test][data.weights[np.r_[rows, test]] > 0]
    unscored = float(np.mean(dataset.tokens.status != Status.OK))
    held_out = HeldOut.sample(fitted.logits[honest], data.weights[honest], unscored)
    probes = make_probes(encoder, schema.text)
    texts = TrainingTexts(
        vocabulary=Vocabulary.learn([dataset.tokens.ids[row] for row in fitted_on], reader.language),
        extent=extent,
        fingerprints=np.unique(fingerprints([dataset.texts[row] for row in fitted_on])),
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
        "cross_fitted": len(rows) > len(parts.rows(Part.CALIBRATION)),
        "rows": {part.name.lower(): len(parts.rows(part)) for part in Part},
    }
    bundle = replace(bundle, figures={"training": training, "test": evaluation.headline()})
    return bundle, replace(evaluation, bundle=bundle.id)


def _embed(encoder: Bert, dataset: Dataset, rows: Ints, progress: Progress) -> Floats:
    """With the backend that will serve, so that the calibrators see the logits that they will be given."""
    backend = open_backend("auto", encoder)
    embeddings = np.zeros((len(dataset.tokens.ids), encoder.architecture.hidden_size), np.float32)
    embeddings[rows] = np.vstack(in_steps(partial(embed, backend), [dataset.tokens.ids[row] for row in rows], progress))
    return embeddings


def _embed_sentences(encoder: Bert, reader: TextReader, dataset: Dataset, rows: Ints) -> Floats:
    rng = np.random.default_rng(0)
    each = (SENTENCE.findall(dataset.texts[row]) for row in rng.choice(rows, min(SENTENCES_TO_TRY, 2 * len(rows))))
    ids = reader.read([sentences[rng.integers(len(sentences))] for sentences in each]).ids
    return embed(open_backend("auto", encoder), [tokens for tokens in ids if len(tokens)])


def _tune(
    schema: Schema, encoder: Bert, reader: TextReader, dataset: Dataset, options: Options, progress: Progress
) -> tuple[Bert, Head]:
    from calibrant_models.training.tuned import Tuning

    unlabelled = []
    if options.unlabelled:
        known = set(dataset.texts)  # held-out texts must stay unseen
        for reports in ReportTable(options.unlabelled, schema.columns, {}, need_time=False):
            fresh = [text for text in reports.texts if reader.normalise(text) not in known]
            unlabelled += [ids for ids in reader.read(fresh).ids if len(ids)]
    targets = Targets.of(schema, dataset.data.labels)
    training, validation = (
        Examples([dataset.tokens.ids[row] for row in rows], targets[rows])
        for rows in map(dataset.parts.rows, (Part.TRAIN, Part.VALIDATION))
    )
    texts = [dataset.texts[row] for row in dataset.parts.rows(Part.TRAIN)]
    augmenter = Augmenter(schema, reader, texts, training, options.seed)
    tuning = Tuning(schema, training, validation, augmenter, options.loss, options.seed, progress)
    tuned = tuning.full(encoder)
    return tuning.distil(*tuned, unlabelled) if options.mode == "fast" else tuned
