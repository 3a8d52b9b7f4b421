"""The two recipes that change the encoder: fine-tuning it, and distilling the result into a smaller one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from calibrant_kernels.arrays import Ints
from calibrant_models.calibration.maps import uncalibrated
from calibrant_models.encoders.bert.weights import Bert
from calibrant_models.encoders.encoder import embed
from calibrant_models.encoders.head import Head
from calibrant_models.encoders.runtimes.choice import open_backend
from calibrant_models.progress import Progress
from calibrant_models.schema import Schema
from calibrant_models.training.augmentation.augmenter import Augmenter
from calibrant_models.training.finetune import Recipe, finetune
from calibrant_models.training.targets import Examples, Loss, Targets

TEACHER_EPOCHS, TEACHER_RATE = 3, 1.5e-4
STUDENT_EPOCHS, STUDENT_RATE = 5, 3e-4
STUDENT_EMPHASIS = 2.5  # with so few layers it needs more examples of negation
STUDENT_LAYERS, STUDENT_WIDTH = 2, 0.5  # the width is the share of feed-forward units kept
LABEL_SHARE = 0.5  # of a student's target; the rest is the teacher's probability


@dataclass(frozen=True)
class Tuning:
    schema: Schema
    train: Examples
    validation: Examples
    augmenter: Augmenter
    loss: Loss
    seed: int
    progress: Progress

    def full(self, pretrained: Bert) -> tuple[Bert, Head]:
        weight = np.zeros((pretrained.architecture.hidden_size, self.schema.width), np.float32)
        start = Head(weight, self.train.targets.prevalence_bias(self.schema))
        recipe = Recipe("Fine-tuning", TEACHER_EPOCHS, TEACHER_RATE, self.loss, self.seed)
        return self._finetune(pretrained, start, self.train, recipe)

    def distil(self, teacher: Bert, head: Head, unlabelled: Sequence[Ints]) -> tuple[Bert, Head]:
        """The student imitates the teacher's embeddings and probabilities, and sees the labels too."""
        ids, labels = [*self.train.ids, *unlabelled], self.train.targets
        embeddings = embed(open_backend("auto", teacher), ids)
        logits = head.logits(embeddings)
        soft = np.hstack([uncalibrated(logits[:, span]) for span in self.schema.spans.values()]).astype(np.float32)
        soft[: len(labels.values)] += LABEL_SHARE * labels.known * (labels.values - soft[: len(labels.values)])
        examples = Examples(ids, Targets(soft, np.ones(soft.shape, bool)), embeddings)
        student = shrink(teacher, STUDENT_LAYERS, int(STUDENT_WIDTH * teacher.architecture.intermediate_size))
        # A student overfits little, and goes on learning negation after plain reports have stopped showing any gain.
        recipe = Recipe("Distilling", STUDENT_EPOCHS, STUDENT_RATE, self.loss, self.seed, keep_last=True)
        return self._finetune(student, head, examples, recipe, STUDENT_EMPHASIS)

    def _finetune(
        self, weights: Bert, head: Head, examples: Examples, recipe: Recipe, emphasis: float = 1.0
    ) -> tuple[Bert, Head]:
        draw_epoch = partial(self.augmenter.epoch, examples, emphasis)
        return finetune(weights, head, self.schema, draw_epoch, self.validation, recipe, self.progress)


def shrink(weights: Bert, layers: int, units: int) -> Bert:
    """The first layers, each with the feed-forward units whose weights are largest."""
    layers = min(layers, weights.architecture.num_hidden_layers)
    units = min(units, weights.architecture.intermediate_size)
    tensors = {
        name: tensor
        for name, tensor in weights.tensors.items()
        if not name.startswith("encoder.") or int(name.split(".")[2]) < layers
    }
    for layer in range(layers):
        into, out_of = f"encoder.layer.{layer}.intermediate.dense", f"encoder.layer.{layer}.output.dense.weight"
        size = np.linalg.norm(tensors[f"{into}.weight"], axis=1) * np.linalg.norm(tensors[out_of], axis=0)
        kept = np.sort(np.argsort(-size)[:units])
        tensors[f"{into}.weight"] = tensors[f"{into}.weight"][kept]
        tensors[f"{into}.bias"] = tensors[f"{into}.bias"][kept]
        tensors[out_of] = np.ascontiguousarray(tensors[out_of][:, kept])
    architecture = replace(weights.architecture, num_hidden_layers=layers, intermediate_size=units)
    return replace(weights, architecture=architecture, tensors=tensors)
