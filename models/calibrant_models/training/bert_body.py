"""The default recipe: a pretrained transformer, fine-tuned but for its word embeddings."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from calibrant_kernels.arrays import Ints
from calibrant_models.encoders.bert.in_torch import pooled, torch_bert
from calibrant_models.encoders.bert.weights import Bert, pad, rounded_up
from calibrant_models.training.augmentation.augmenter import Edits
from calibrant_models.training.finetune import Body, Schedule, as_array, trains_in_bf16

SCHEDULE = Schedule("Fine-tuning", epochs=3, least_steps=600, most_epochs=10, batch_rows=16, learning_rate=1.5e-4)
EDITS = Edits(denied=0.18, affirmed=0.15)
WIDTH_STEP = 8


def schedule_for(pretrained: Bert) -> Schedule:
    """The learning rate suits a hidden size of 384. Wider encoders get less."""
    return replace(
        SCHEDULE, learning_rate=SCHEDULE.learning_rate * min(1, 384 / pretrained.architecture.hidden_size) ** 2
    )


class BertBody(Body):
    def __init__(self, pretrained: Bert) -> None:
        super().__init__()
        self.bert, self.hidden_size = torch_bert(pretrained), pretrained.architecture.hidden_size
        self.bert.embeddings.word_embeddings.requires_grad_(False)
        self._template, self._bf16 = replace(pretrained, tensors={}), trains_in_bf16()

    def forward(self, ids: Sequence[Ints]) -> torch.Tensor:
        widths = rounded_up(
            np.array(list(map(len, ids))), WIDTH_STEP, self._template.architecture.max_position_embeddings
        )
        with torch.autocast(self.bert.device.type, torch.bfloat16, enabled=self._bf16):
            return pooled(self.bert, *pad(ids, widths.max()))

    def export(self) -> Bert:
        return replace(self._template, tensors={name: as_array(each) for name, each in self.bert.state_dict().items()})
