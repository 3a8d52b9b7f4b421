"""Fine-tuning the encoder and its head together, with torch."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import joblib
import numpy as np
import torch
from torch.nn import functional

from calibrant_kernels.arrays import Floats, Ints
from calibrant_models.encoders.bert.in_torch import pooled, torch_bert
from calibrant_models.encoders.bert.weights import Bert, pad, rounded_up
from calibrant_models.encoders.head import Head
from calibrant_models.encoders.runtimes.openvino_backend import has_bf16
from calibrant_models.progress import Progress
from calibrant_models.schema import Schema
from calibrant_models.training.targets import Examples, Loss

AVERAGING = 8  # the average of the weights spans about the last eighth of the steps so far
BATCH_ROWS = 16
BATCHES_A_BUCKET = 32
HEAD_LEARNING_RATE = 3e-3
IMITATION = 4.0  # the weight of the squared distance from a teacher's embedding
LEAST_STEPS = 600  # small tables get more epochs, up to MOST_EPOCHS
MOST_EPOCHS = 10
WIDTH_STEP = 8
WARM_UP_SHARE = 0.04


@dataclass(frozen=True)
class Recipe:
    stage: str
    epochs: int
    learning_rate: float  # for a hidden size of 384; wider encoders get less
    loss: Loss
    seed: int
    keep_last: bool = False  # the last epoch, and not that with the least validation loss


def finetune(
    weights: Bert,
    start: Head,
    schema: Schema,
    draw_epoch: Callable[[], Examples],
    validation: Examples,
    recipe: Recipe,
    progress: Progress,
) -> tuple[Bert, Head]:
    """A running average of the encoder and head, as it was after the epoch with the least validation loss.

    The average does the work of a falling learning rate, and unlike one it is ready at the end of every epoch.
    """
    torch.manual_seed(recipe.seed)
    torch.set_num_threads(joblib.cpu_count())
    rng = np.random.default_rng(recipe.seed)
    network = _Network(weights, start, schema, recipe.loss)
    average = copy.deepcopy(network)
    train = draw_epoch()
    steps_an_epoch = math.ceil(len(train.ids) / BATCH_ROWS)
    epochs = max(recipe.epochs, min(math.ceil(LEAST_STEPS / steps_an_epoch), MOST_EPOCHS))
    steps = epochs * steps_an_epoch
    rate = recipe.learning_rate * min(1, 384 / weights.architecture.hidden_size) ** 2
    body = [parameter for parameter in network.bert.parameters() if parameter.requires_grad]
    optimiser = torch.optim.AdamW(
        [{"params": body, "lr": rate}, {"params": [network.weight, network.bias], "lr": HEAD_LEARNING_RATE}], fused=True
    )
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: min((step + 1) / (WARM_UP_SHARE * steps), 1))
    best, least = (weights, start), math.inf
    for epoch in range(epochs):
        train = draw_epoch() if epoch else train
        for step, rows in enumerate(_batches(train, rng)[:steps_an_epoch], start=epoch * steps_an_epoch + 1):
            torch.autograd.backward(network.loss(train, rows) / BATCH_ROWS)
            torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
            optimiser.step()
            optimiser.zero_grad()
            schedule.step()
            average.approach(network, min(AVERAGING / step, 1))
            progress(recipe.stage, step, steps)
        with torch.inference_mode():
            loss = sum(average.loss(validation, rows).item() for rows in _batches(validation, rng))
        if loss <= least or (recipe.keep_last and math.isfinite(loss)):
            best, least = average.export(weights), loss
    if least == math.inf:
        raise FloatingPointError("fine-tuning diverged: the validation loss is not finite")
    return best


def _batches(examples: Examples, rng: np.random.Generator) -> list[Ints]:
    """Shuffled batches of similar length."""
    lengths, order = np.array([len(ids) for ids in examples.ids]), rng.permutation(len(examples.ids))
    batches = []
    for start in range(0, len(order), BATCH_ROWS * BATCHES_A_BUCKET):
        bucket = order[start : start + BATCH_ROWS * BATCHES_A_BUCKET]
        batches += np.split(bucket[np.argsort(lengths[bucket])], range(BATCH_ROWS, len(bucket), BATCH_ROWS))
    return [batches[at] for at in rng.permutation(len(batches))]


class _Network(torch.nn.Module):
    def __init__(self, weights: Bert, head: Head, schema: Schema, loss: Loss) -> None:
        super().__init__()
        self.bert = torch_bert(weights)
        self.bert.embeddings.word_embeddings.requires_grad_(False)
        self.weight = torch.nn.Parameter(torch.tensor(head.weight))
        self.bias = torch.nn.Parameter(torch.tensor(head.bias))
        self._spans, self._loss = list(schema.spans.values()), loss
        self._positions = weights.architecture.max_position_embeddings
        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        self._bf16 = torch.cuda.is_bf16_supported() if self._device == "cuda" else has_bf16()
        self.to(self._device)

    def loss(self, examples: Examples, rows: Ints) -> torch.Tensor:
        """Summed over the rows and their known labels."""
        ids = [examples.ids[row] for row in rows]
        widths = rounded_up(np.array(list(map(len, ids))), WIDTH_STEP, self._positions)
        with torch.autocast(self._device, torch.bfloat16, enabled=self._bf16):
            embeddings = pooled(self.bert, *pad(ids, widths.max()))
        logits, targets = embeddings @ self.weight + self.bias, examples.targets[rows]
        values, known = (torch.from_numpy(part).to(self._device) for part in (targets.values, targets.known))
        losses = torch.cat([self._losses(logits[:, span], values[:, span]) for span in self._spans], dim=1)
        total = (losses * known).sum()
        if examples.embeddings is not None:
            wanted = torch.from_numpy(examples.embeddings[rows]).to(self._device)
            taught = ~wanted[:, 0].isnan()
            total = total + IMITATION * ((embeddings[taught] - wanted[taught]) ** 2).mean(dim=1).sum()
        return total

    def _losses(self, logits: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        binary = logits.shape[1] == 1
        if self._loss == "brier":
            return ((logits.sigmoid() if binary else logits.softmax(dim=1)) - values) ** 2
        if binary:
            return functional.binary_cross_entropy_with_logits(logits, values, reduction="none")
        return -values * logits.log_softmax(dim=1)

    def approach(self, other: "_Network", share: float) -> None:
        for own, others in zip(self.parameters(), other.parameters(), strict=True):
            if own.requires_grad:
                own.data.lerp_(others.data, share)

    def export(self, template: Bert) -> tuple[Bert, Head]:
        def array(tensor: torch.Tensor) -> Floats:
            return tensor.detach().cpu().numpy().copy()

        tensors = {name: array(tensor) for name, tensor in self.bert.state_dict().items()}
        return replace(template, tensors=tensors), Head(array(self.weight), array(self.bias))
