"""Training an encoder of any kind together with its head, with torch."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import joblib
import llvmlite.binding
import numpy as np
import torch
from torch.nn import functional

from calibrant_kernels.arrays import Floats, Ints
from calibrant_models.encoders.encoder import Encoder
from calibrant_models.encoders.head import Head
from calibrant_models.progress import Progress
from calibrant_models.schema import Schema
from calibrant_models.training.targets import Examples, Loss

AVERAGING = 8  # the average of the weights spans about the last eighth of the steps so far
BATCHES_A_BUCKET = 32
HEAD_LEARNING_RATE = 3e-3
IMITATION = 1.0  # the weight of the squared distance from a teacher's embedding
WARM_UP_SHARE = 0.04


class Body(torch.nn.Module, ABC):
    """An encoder in the form in which it is trained."""

    hidden_size: int

    @abstractmethod
    def forward(self, ids: Sequence[Ints]) -> torch.Tensor:
        """Embeddings."""

    @abstractmethod
    def export(self) -> Encoder: ...


@dataclass(frozen=True)
class Schedule:
    stage: str
    epochs: int
    least_steps: int  # a small table gets more epochs, to reach this
    most_epochs: int
    batch_rows: int
    learning_rate: float
    keep_last: bool = False  # the last epoch, and not that with the least validation loss


@dataclass(frozen=True)
class Task:
    schema: Schema
    draw_epoch: Callable[[], Examples]
    validation: Examples
    loss: Loss
    seed: int
    progress: Progress


def finetune(make_body: Callable[[], Body], bias: Floats, task: Task, schedule: Schedule) -> tuple[Encoder, Head]:
    """A running average of the encoder and head, as it was after the best epoch.

    The average does the work of a falling learning rate, and unlike one it is ready at the end of every epoch.
    """
    torch.manual_seed(task.seed)
    torch.set_num_threads(joblib.cpu_count())
    rng, train, size = np.random.default_rng(task.seed), task.draw_epoch(), schedule.batch_rows
    network = _Network(make_body(), bias, task, train.embeddings).to("cuda" if torch.cuda.is_available() else "cpu")
    average = copy.deepcopy(network, {id(buffer): buffer for buffer in network.buffers()}).eval()
    steps_an_epoch = math.ceil(len(train.ids) / size)
    epochs = max(schedule.epochs, min(math.ceil(schedule.least_steps / steps_an_epoch), schedule.most_epochs))
    steps = epochs * steps_an_epoch
    body = [parameter for parameter in network.body.parameters() if parameter.requires_grad]
    groups: list[dict[str, Any]] = [
        {"params": body, "lr": schedule.learning_rate},
        {"params": network.heads.parameters(), "lr": HEAD_LEARNING_RATE},
    ]
    optimiser = torch.optim.AdamW(groups, fused=True)
    warm_up = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: min((step + 1) / (WARM_UP_SHARE * steps), 1))
    best, least = None, math.inf
    for epoch in range(epochs):
        train = task.draw_epoch() if epoch else train
        for step, rows in enumerate(_batches(train, size, rng)[:steps_an_epoch], start=epoch * steps_an_epoch + 1):
            torch.autograd.backward(network.loss(train, rows) / size)
            torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
            optimiser.step()
            optimiser.zero_grad()
            warm_up.step()
            average.approach(network, min(AVERAGING / step, 1))
            task.progress(schedule.stage, step, steps)
        if schedule.keep_last and epoch < epochs - 1:
            continue
        with torch.inference_mode():
            loss = sum(average.loss(task.validation, rows).item() for rows in _batches(task.validation, size, rng))
            if loss < least:
                best, least = average.export(), loss
    if best is None:
        raise FloatingPointError("training diverged: the validation loss is not finite")
    return best


def as_array(tensor: torch.Tensor) -> Floats:
    return tensor.detach().cpu().numpy().copy()


def trains_in_bf16() -> bool:
    """Where it is done in hardware."""
    if torch.cuda.is_available():
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(llvmlite.binding.get_host_cpu_features().get("avx512bf16"))


def _batches(examples: Examples, size: int, rng: np.random.Generator) -> list[Ints]:
    """Shuffled batches of similar length."""
    lengths, order = np.array([len(ids) for ids in examples.ids]), rng.permutation(len(examples.ids))
    batches = []
    for start in range(0, len(order), size * BATCHES_A_BUCKET):
        bucket = order[start : start + size * BATCHES_A_BUCKET]
        batches += np.split(bucket[np.argsort(lengths[bucket])], range(size, len(bucket), size))
    return [batches[at] for at in rng.permutation(len(batches))]


class _Network(torch.nn.Module):
    def __init__(self, body: Body, bias: Floats, task: Task, taught: Floats | None) -> None:
        super().__init__()
        self.body, self._spans, self._loss = body, list(task.schema.spans.values()), task.loss
        self.head = torch.nn.Linear(body.hidden_size, len(bias))
        self.head.weight.data.zero_()
        self.head.bias.data = torch.tensor(bias)
        # The teacher's embedding is predicted from the student's, so their widths need not match.
        self.imitation = None if taught is None else torch.nn.Linear(body.hidden_size, taught.shape[1])
        self.heads = torch.nn.ModuleList(filter(None, [self.head, self.imitation]))

    def loss(self, examples: Examples, rows: Ints) -> torch.Tensor:
        """Summed over the rows and their known labels."""
        embeddings, targets = self.body([examples.ids[row] for row in rows]), examples.targets[rows]
        logits = self.head(embeddings)
        values, known = (torch.from_numpy(part).to(logits.device) for part in (targets.values, targets.known))
        losses = torch.cat([self._losses(logits[:, span], values[:, span]) for span in self._spans], dim=1)
        total = (losses * known).sum()
        if self.imitation and examples.embeddings is not None:
            wanted = torch.from_numpy(examples.embeddings[rows]).to(logits.device)
            taught = ~wanted[:, 0].isnan()
            total = total + IMITATION * ((self.imitation(embeddings[taught]) - wanted[taught]) ** 2).mean(dim=1).sum()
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

    def export(self) -> tuple[Encoder, Head]:
        return self.body.export(), Head(as_array(self.head.weight.T), as_array(self.head.bias))
