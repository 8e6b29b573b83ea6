"""Run the layers that follow an embedder's pooling, where its graph lacks them."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ovswap.model_files.sentence_layers import Layer, read_layers
from ovswap.system.writers import refuse_unfinished
from ovswap.worker.stored_matrices import read_matrix

Values = NDArray[np.float32]

_LAYER_NORM_EPSILON, _MIN_NORM = 1e-5, 1e-12
"""torch's defaults, which sentence-transformers keeps."""


class LaterLayers:
    """They read one vector for each text, so the host runs them, in f32, whatever the device."""

    def __init__(self, folder: Path) -> None:
        self._layers = [(layer, _weights_of(layer)) for layer in read_layers(folder)]

    def apply(self, vectors: Values) -> Values:
        is_finite = np.isfinite(vectors).all(1, keepdims=True)
        vectors = np.where(is_finite, vectors, np.nan)  # A tanh would hide an infinity.
        for layer, weights in self._layers:
            vectors = _apply(layer, weights, vectors.astype(np.float32, copy=False))
        return vectors


def _weights_of(layer: Layer) -> dict[str, Values]:
    if layer.file is None:
        return {}
    refuse_unfinished([layer.file])
    return {name: read_matrix(layer.file, each) for name, each in layer.tensors.items()}


def _apply(layer: Layer, weights: dict[str, Values], vectors: Values) -> Values:
    if layer.kind == "Normalize":
        vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(_MIN_NORM)
    elif layer.kind == "LayerNorm":
        deviation = np.sqrt(vectors.var(1, keepdims=True) + _LAYER_NORM_EPSILON)
        vectors = (vectors - vectors.mean(1, keepdims=True)) / deviation * weights["weight"]
    else:
        vectors = vectors @ weights["weight"].T
    if "bias" in weights:
        vectors = vectors + weights["bias"]
    return np.tanh(vectors) if layer.has_tanh else vectors
