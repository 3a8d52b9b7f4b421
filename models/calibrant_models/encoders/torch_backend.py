"""The torch backend: FP16 on CUDA, and the float32 reference on the CPU."""

import threading
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import torch
from transformers import BertConfig, BertModel

from calibrant_kernels.arrays import Floats, Ints
from calibrant_models.encoders.backend import BackendUnavailable
from calibrant_models.encoders.weights import EncoderWeights


def bert_from(weights: EncoderWeights) -> Any:
    config = BertConfig(
        **asdict(weights.architecture), type_vocab_size=1, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0
    )
    bert = BertModel(config, add_pooling_layer=False)
    bert.load_state_dict({name: torch.tensor(tensor) for name, tensor in weights.tensors.items()})
    return bert.eval()


def pooled(bert: Any, ids: Ints, mask: Ints) -> torch.Tensor:
    """The mean of the last layer over the real tokens, in float32."""
    ids_in, mask_in = (torch.from_numpy(array).to(bert.device, non_blocking=True).long() for array in (ids, mask))
    hidden: torch.Tensor = bert(input_ids=ids_in, attention_mask=mask_in).last_hidden_state.float()
    share = mask_in.unsqueeze(-1).float()
    return (hidden * share).sum(1) / share.sum(1)


class TorchBackend:
    max_rows = 1024
    width_step = 8

    def __init__(self, weights: EncoderWeights, *, cuda: bool) -> None:
        if cuda and not torch.cuda.is_available():
            raise BackendUnavailable("torch finds no CUDA device")
        self.precision = "FP16" if cuda else "fp32"
        self.name = f"torch ({self.precision}, {torch.cuda.get_device_name() if cuda else 'CPU'})"
        self.architecture = weights.architecture
        self.token_budget = 32_768 if cuda else 1024
        self._bert = bert_from(weights).to("cuda", torch.float16) if cuda else bert_from(weights)
        self._lock = threading.Lock()

    def run(self, batches: Sequence[tuple[Ints, Ints]]) -> list[Floats]:
        with self._lock, torch.inference_mode():
            results = [pooled(self._bert, ids, mask) for ids, mask in batches]
            return [result.cpu().numpy() for result in results]
