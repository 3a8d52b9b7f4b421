"""The convolutions as a torch module, for serving and for training."""

from collections.abc import Callable

import torch
from torch import nn
from torch.nn import functional

from calibrant_kernels.arrays import Ints
from calibrant_models.encoders.conv.weights import EPSILON, Architecture, Conv


class Convolutions(nn.Module):
    """From the word vectors of a pack, tokens × width, to as many vectors again."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        width, self._dilations = architecture.width, architecture.dilations
        self.blocks = nn.ModuleList(
            nn.ModuleDict({"norm": nn.LayerNorm(width, EPSILON), "conv": nn.Linear(3 * width, width)})
            for _ in self._dilations
        )
        self.norm = nn.LayerNorm(width, EPSILON)

    def forward(self, x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        for block, reach in zip(self.blocks, self._dilations, strict=True):
            padded = functional.pad(block.get_submodule("norm")(x) * mask[:, None], (0, 0, reach, reach))
            neighbours = [padded[start : start + len(x)] for start in (0, reach, 2 * reach)]
            x = x + block.get_submodule("conv")(torch.cat(neighbours, dim=1)).relu()
        vectors: torch.Tensor = self.norm(x)
        return vectors


def serving_network(encoder: Conv, device: str, *, half: bool) -> Callable[[Ints, Ints], torch.Tensor]:
    network, dtype = Convolutions(encoder.architecture), torch.float16 if half else torch.float32
    network.load_state_dict({name: torch.tensor(encoder.tensors[name]) for name in network.state_dict()})
    network, words = network.to(device, dtype), torch.tensor(encoder.tensors["words"]).to(device, dtype)

    def run(ids: Ints, mask: Ints) -> torch.Tensor:
        ids_in, mask_in = (torch.from_numpy(array[0]).to(device, non_blocking=True) for array in (ids, mask))
        vectors: torch.Tensor = network(words[ids_in], mask_in.to(dtype))
        return vectors.float()

    return run
