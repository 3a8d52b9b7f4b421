"""Pretrained encoders, brought into one form.

BERT, DistilBERT and RoBERTa share a computation, so each is rewritten as a plain BERT when it is loaded,
and nothing downstream knows the difference.
"""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from calibrant_kernels.arrays import Floats, Ints
from calibrant_models.encoders.encoder import Backend, Encoder, Limits, Profile, Shape
from calibrant_models.encoders.hub import encoder_file, read_tensors
from calibrant_models.errors import UserError, require_extra

FAMILIES = ("bert", "distilbert", "roberta", "xlm-roberta")
MOST_PARAMETERS = 500_000_000  # an ONNX graph holds 2 GiB
PROFILE_WIDTHS = (64, 128, 256, 512)
POSITIONS = "embeddings.position_embeddings.weight"
TOKEN_TYPES = "embeddings.token_type_embeddings.weight"
WORDS = "embeddings.word_embeddings.weight"
RENAMES = (
    (r"^(bert|distilbert|roberta)\.", ""),
    (r"\.gamma$", ".weight"),
    (r"\.beta$", ".bias"),
    (r"^transformer\.", "encoder."),
    (r"attention\.q_lin", "attention.self.query"),
    (r"attention\.k_lin", "attention.self.key"),
    (r"attention\.v_lin", "attention.self.value"),
    (r"attention\.out_lin", "attention.output.dense"),
    (r"sa_layer_norm", "attention.output.LayerNorm"),
    (r"ffn\.lin1", "intermediate.dense"),
    (r"ffn\.lin2", "output.dense"),
    (r"output_layer_norm", "output.LayerNorm"),
)


@dataclass(frozen=True)
class Architecture:
    """Named as in transformers' BertConfig."""

    vocab_size: int
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    intermediate_size: int
    max_position_embeddings: int
    layer_norm_eps: float


class Bert(Encoder):
    """An embedding is the mean of the last layer. onnx and torch are imported by the runtime that needs them."""

    architecture: Architecture

    def embed(self, ids: Sequence[Ints], backend: Backend) -> Floats:
        limits, lengths = backend.limits, np.array([len(row) for row in ids], np.int64)
        widths = rounded_up(lengths, limits.width_step, self.architecture.max_position_embeddings)
        groups = by_length(widths, limits.tokens, limits.rows)
        results = backend.run(
            [pad([ids[row] for row in rows], widths[rows[0]]) for rows in groups], lambda _, pooled: pooled.copy()
        )
        return np.asarray(np.vstack(results)[np.concatenate(groups).argsort()])

    def graph(self, *, half: bool = False) -> Any:
        from calibrant_models.encoders.bert.graph import build_graph

        return build_graph(self, half=half)

    def in_torch(self, device: str, *, half: bool) -> Callable[[Ints, Ints], Any]:
        require_extra("train", "Running a transformer in torch")
        from calibrant_models.encoders.bert.in_torch import pooled, torch_bert

        bert = torch_bert(self).to(device)
        return partial(pooled, bert.half() if half else bert)

    def profiles(self, limits: Limits) -> list[Profile]:
        """No range reserves memory for many long rows, or reaches past the positions: TensorRT would only warn."""
        positions, found = self.architecture.max_position_embeddings, []
        for below, most in pairwise([0, *(width for width in PROFILE_WIDTHS if width < positions), positions]):
            usual = max(most * 3 // 4, below + 1)
            usual_rows, most_rows = (min(max(limits.tokens // width, 1), limits.rows) for width in (usual, below + 1))
            found.append(Profile((1, below + 1), (usual_rows, usual), (most_rows, most)))
        return found

    def output_shape(self, batch: Shape) -> Shape:
        return batch[0], self.architecture.hidden_size


@dataclass(frozen=True)
class Words:
    """All that `--fast` takes from a pretrained encoder."""

    vectors: Floats
    positions: int
    tokenizer_json: str


def load_words(encoder: str) -> Words:
    _, tensors = _read(encoder, (WORDS, POSITIONS), "words")
    return Words(tensors[WORDS], len(tensors[POSITIONS]), encoder_file(encoder, "tokenizer.json").read_text("utf-8"))


def load_pretrained(encoder: str) -> Bert:
    config, tensors = _read(encoder, ("embeddings.", "encoder."))
    if (parameters := sum(tensor.size for tensor in tensors.values())) > MOST_PARAMETERS:
        raise UserError(
            f"The encoder {encoder!r} has {parameters:,} parameters, and a bundle can serve {MOST_PARAMETERS:,}. "
            "Choose a smaller one, or use --fast, which takes only its word embeddings."
        )
    vocabulary, hidden = tensors[WORDS].shape
    tensors[TOKEN_TYPES] = tensors.get(TOKEN_TYPES, np.zeros((1, hidden), np.float32))[:1]
    architecture = Architecture(
        vocab_size=vocabulary,
        hidden_size=hidden,
        num_hidden_layers=config.get("num_hidden_layers") or config["n_layers"],
        num_attention_heads=config.get("num_attention_heads") or config["n_heads"],
        intermediate_size=len(tensors["encoder.layer.0.intermediate.dense.bias"]),
        max_position_embeddings=len(tensors[POSITIONS]),
        layer_norm_eps=config.get("layer_norm_eps", 1e-12),
    )
    return Bert(architecture, tensors, encoder_file(encoder, "tokenizer.json").read_text("utf-8"))


def _read(encoder: str, prefixes: tuple[str, ...], part: str | None = None) -> tuple[dict[str, Any], dict[str, Floats]]:
    """Its config, and the tensors whose names, as BERT has them, begin so."""
    config = json.loads(encoder_file(encoder, "config.json").read_bytes())
    computation = (
        config.get("hidden_act", config.get("activation")),
        config.get("position_embedding_type", "absolute"),
    )
    if config.get("model_type") not in FAMILIES or computation != ("gelu", "absolute"):
        raise UserError(
            f"The encoder {encoder!r} is a {config.get('model_type')!r} model. "
            f"Choose one of {', '.join(FAMILIES)}, with GELU and absolute positions."
        )

    def wanted(name: str) -> bool:
        return _as_in_bert(name).startswith(prefixes) and _as_in_bert(name).endswith((".weight", ".bias"))

    tensors = {_as_in_bert(name): tensor for name, tensor in read_tensors(encoder, wanted, part=part).items()}
    if "roberta" in config["model_type"]:
        tensors[POSITIONS] = tensors[POSITIONS][config["pad_token_id"] + 1 :]
    return config, tensors


def _as_in_bert(name: str) -> str:
    for pattern, replacement in RENAMES:
        name = re.sub(pattern, replacement, name)
    return name


def by_length(lengths: Ints, token_budget: int, max_rows: int) -> list[Ints]:
    """Row numbers in batches of at most `token_budget` padded tokens, the longest first.

    A row longer than the budget goes alone. A batch also ends where a row would be under 3/4 of its width.
    """
    order = np.argsort(-lengths, kind="stable")
    descending = -lengths[order]
    batches: list[Ints] = []
    start = 0
    while start < len(order):
        width = -int(descending[start])
        fit = start + min(max(token_budget // width, 1), max_rows)
        end = min(fit, int(np.searchsorted(descending, -0.75 * width, side="right")))
        batches.append(order[start:end])
        start = end
    return batches


def rounded_up(lengths: Ints, step: int, positions: int) -> Ints:
    """Widths in few sizes, because libraries compile and keep code for each shape that they meet."""
    return np.minimum(-(-lengths // step) * step, positions)


def pad(rows: Sequence[Ints], width: int) -> tuple[Ints, Ints]:
    """Token ids and their mask, as int32 matrices."""
    lengths = np.array([len(row) for row in rows])
    mask = np.arange(width) < lengths[:, None]
    ids = np.zeros(mask.shape, np.int32)
    ids[mask] = np.concatenate(rows)
    return ids, mask.astype(np.int32)
