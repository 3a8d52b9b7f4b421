"""The two recipes that train an encoder, and learning from a teacher."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from calibrant_kernels.arrays import Floats, Ints
from calibrant_models.bundle import Bundle
from calibrant_models.calibration.maps import uncalibrated
from calibrant_models.encoders.bert.weights import Bert, Words
from calibrant_models.encoders.encoder import Encoder
from calibrant_models.encoders.head import Head
from calibrant_models.encoders.text.reader import TextReader
from calibrant_models.outcomes import UNKNOWN
from calibrant_models.progress import Progress
from calibrant_models.schema import Schema
from calibrant_models.scoring.network import Network
from calibrant_models.training import conv_body
from calibrant_models.training.augmentation.augmenter import Augmenter, Edits
from calibrant_models.training.dataset import Dataset, shared_variables
from calibrant_models.training.finetune import Task, finetune
from calibrant_models.training.parts import Part
from calibrant_models.training.targets import Examples, Loss, Targets
from calibrant_models.training.teaching import Teaching

MOST_REPEATS = 3
ANSWERS_TO_VALIDATE = 20  # one in so many
LABEL_SHARE = 0.5  # of a student's target; the rest is the teacher's probability


@dataclass(frozen=True)
class Recipes:
    schema: Schema
    reader: TextReader
    dataset: Dataset
    loss: Loss
    seed: int
    progress: Progress
    teaching: Teaching | None = None

    def fine_tune(self, pretrained: Bert) -> tuple[Encoder, Head]:
        from calibrant_models.training import bert_body  # `--fast` does without transformers

        task = self._task(self._examples(Part.TRAIN), bert_body.EDITS)
        return finetune(partial(bert_body.BertBody, pretrained), self._bias(), task, bert_body.schedule_for(pretrained))

    def fast(self, words: Words, teacher: Bundle | None, unlabelled: Sequence[str]) -> tuple[Encoder, Head]:
        examples, schedule = self._examples(Part.TRAIN), conv_body.SCHEDULE
        if teacher:
            examples = self._taught(examples, teacher, unlabelled)
            schedule = replace(schedule, stage="Distilling", epochs=conv_body.TAUGHT_EPOCHS)
        task = self._task(examples, conv_body.EDITS)
        return finetune(partial(conv_body.ConvBody, words, examples.ids), self._bias(), task, schedule)

    def _taught(self, labelled: Examples, teacher: Bundle, unlabelled: Sequence[str]) -> Examples:
        """The student imitates the teacher's embeddings and probabilities, and sees the labels too."""
        more = [(text, ids) for text, ids in zip(unlabelled, self.reader.read(unlabelled).ids, strict=True) if len(ids)]
        encoded = Network(teacher).encode_all([*self._texts(), *(text for text, _ in more)], self.progress)
        blank = ((0, len(more)), (0, 0))
        values, known = np.pad(labelled.targets.values, blank), np.pad(labelled.targets.known, blank)
        for name in shared_variables(self.schema, teacher):
            rows, span = encoded.ok, self.schema.spans[name]
            soft, share = (
                uncalibrated(encoded.logits[rows, teacher.schema.spans[name]]),
                LABEL_SHARE * known[rows, span],
            )
            values[rows, span], known[rows, span] = share * values[rows, span] + (1 - share) * soft, True
        embeddings = np.where(encoded.ok[:, None], encoded.embeddings, np.nan)
        embeddings = (embeddings - np.nanmean(embeddings, axis=0)) / np.sqrt(np.nanvar(embeddings, axis=0).mean())
        return Examples([*labelled.ids, *(ids for _, ids in more)], Targets(values, known), embeddings)

    def _augmenter(self) -> Augmenter:
        train = self._examples(Part.TRAIN)
        return Augmenter(
            self.schema, self.reader, self._texts(), Examples(train.ids, train.targets.hardened()), self.seed
        )

    def _task(self, examples: Examples, edits: Edits) -> Task:
        draw_epoch = partial(self._augmenter().epoch, examples, edits)
        return Task(self.schema, draw_epoch, self._examples(Part.VALIDATION), self.loss, self.seed, self.progress)

    def _examples(self, part: Part) -> Examples:
        rows, labels = self._labelled_rows(part), self.dataset.data.labels
        if self.teaching:
            labels = np.where(np.isin(list(self.schema.variables), self.teaching.from_labels), labels, UNKNOWN)
        examples = Examples([self.dataset.tokens.ids[row] for row in rows], Targets.of(self.schema, labels[rows]))
        return examples.joined(self.teaching.examples.take(self._answered_rows(part))) if self.teaching else examples

    def _texts(self) -> list[str]:
        texts = [self.dataset.texts[row] for row in self._labelled_rows(Part.TRAIN)]
        return texts + ([self.teaching.texts[row] for row in self._answered_rows(Part.TRAIN)] if self.teaching else [])

    def _labelled_rows(self, part: Part) -> Ints:
        rows = self.dataset.parts.rows(part)
        if not self.teaching:
            return rows
        # Alone, a small table would get more epochs. Its rows are repeated, so that a teacher takes none from them.
        repeats = np.clip(1 + len(self.teaching.texts) // len(rows), 1, MOST_REPEATS) if part == Part.TRAIN else 1
        return np.tile(rows, repeats if self.teaching.from_labels else 0)

    def _answered_rows(self, part: Part) -> Ints:
        rows = np.arange(len(self.teaching.texts) if self.teaching else 0)
        return np.flatnonzero((rows % ANSWERS_TO_VALIDATE == 0) == (part == Part.VALIDATION))

    def _bias(self) -> Floats:
        return self._examples(Part.TRAIN).targets.prevalence_bias(self.schema)
