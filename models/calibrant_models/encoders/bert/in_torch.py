"""The encoder as a torch module."""

from dataclasses import asdict
from typing import Any

import torch
from transformers import BertConfig, BertModel

from calibrant_kernels.arrays import Ints
from calibrant_models.encoders.bert.weights import Bert


def torch_bert(weights: Bert) -> Any:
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
