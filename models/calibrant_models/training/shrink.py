"""Cutting an encoder down, as the starting point for distillation."""

from dataclasses import replace

import numpy as np

from calibrant_models.encoders.weights import EncoderWeights


def shrink(weights: EncoderWeights, layers: int, units: int) -> EncoderWeights:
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
