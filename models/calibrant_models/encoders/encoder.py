"""The two sides of the encoder seam: a kind of encoder, and a runtime that runs any kind.

An encoder lays token ids out in batches and reads embeddings from the results. A backend only runs its network.
"""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from calibrant_kernels.arrays import Floats, Ints
from calibrant_models.errors import UserError

if TYPE_CHECKING:
    import onnx

Batch = tuple[Ints, Ints]  # token ids and their mask, as int32 matrices
Shape = tuple[int, int]
Reduce = Callable[[int, Floats], Floats]  # from a batch's number and its output, which it must not keep


class BackendUnavailable(UserError):
    """This machine lacks the backend's hardware or libraries."""


class Limits(NamedTuple):
    """The batches that suit a backend."""

    tokens: int
    rows: int
    width_step: int


class Profile(NamedTuple):
    """A range of batch shapes, for runtimes that must know them in advance."""

    least: Shape
    usual: Shape
    most: Shape


@dataclass(frozen=True)
class Encoder(ABC):
    architecture: Any  # a dataclass with at least `hidden_size`, the width of an embedding. A bundle stores it as JSON
    tensors: dict[str, Floats]
    tokenizer_json: str

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256(json.dumps(asdict(self.architecture)).encode())
        for name in sorted(self.tensors):
            digest.update(np.ascontiguousarray(self.tensors[name]).data)
        return digest.hexdigest()

    @abstractmethod
    def embed(self, ids: Sequence[Ints], backend: "Backend") -> Floats:
        """Of texts that each have some tokens."""

    @abstractmethod
    def graph(self, *, half: bool = False) -> "onnx.ModelProto":
        """From a batch to a float32 matrix. With `half` it computes in FP16."""

    @abstractmethod
    def in_torch(self, device: str, *, half: bool) -> Callable[[Ints, Ints], Any]:
        """The same computation."""

    @abstractmethod
    def profiles(self, limits: Limits) -> list[Profile]:
        """By rising width. Each batch that `embed` makes under these limits fits one."""

    @abstractmethod
    def output_shape(self, batch: Shape) -> Shape: ...


class Backend(Protocol):
    name: str
    precision: str
    encoder: Encoder
    limits: Limits

    def run(self, batches: Sequence[Batch], reduce: Reduce) -> list[Floats]:
        """Safe to call from several threads."""
        ...


def embed(backend: Backend, ids: Sequence[Ints]) -> Floats:
    """One embedding a row, in the order given; zeros for rows without tokens."""
    embeddings = np.zeros((len(ids), backend.encoder.architecture.hidden_size), np.float32)
    if present := [row for row, tokens in enumerate(ids) if len(tokens)]:
        embeddings[present] = backend.encoder.embed([ids[row] for row in present], backend)
    if not np.isfinite(embeddings).all():
        raise FloatingPointError(f"the {backend.name} backend gave an embedding that is not finite")
    return embeddings
