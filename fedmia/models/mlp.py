"""The specification of a ReLU multilayer perceptron whose weights are one flat vector."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING

import numpy as np

from fedmia.core.arrays import FloatArray

if TYPE_CHECKING:  # A study is planned before torch is imported.
    from torch import Tensor

    from fedmia.models.pretrained import PretrainedSpec
    from fedmia.models.torch_module import TorchModuleSpec

MAX_PARAMETERS = 50_000_000


@dataclass(frozen=True)
class MlpSpec:
    """The layout of an MLP: each layer's matrix and then its bias, as in `nn.Sequential`."""

    widths: tuple[int, ...]
    """The input size, the width of each hidden layer, and the output size."""

    @property
    def features(self) -> int:
        """The number of input features."""
        return self.widths[0]

    @property
    def is_stacked(self) -> bool:
        """Whether the batched backend can train many models at once, without autograd."""
        return True

    @property
    def activation_count(self) -> int:
        """The number of activations per record, for memory estimates."""
        return sum(self.widths)

    @property
    def multiplication_count(self) -> int:
        """The number of multiplications in one record's forward pass, for time estimates."""
        return self.size

    @property
    def trained_size(self) -> int:
        """The number of trainable weights, which equals `size`."""
        return self.size

    @property
    def size(self) -> int:
        """The length of the flat weight vector."""
        return sum(
            (input_size + 1) * output_size for input_size, output_size in pairwise(self.widths)
        )

    def create_initial_weights(self, rng: np.random.Generator) -> FloatArray:
        """Sample (size,) float32 weights uniformly within ±1/√input_size, as `nn.Linear` does."""
        layers = [
            rng.uniform(-1, 1, (input_size + 1) * output_size) / math.sqrt(input_size)
            for input_size, output_size in pairwise(self.widths)
        ]
        return np.concatenate(layers).astype(np.float32)

    def split_layers(self, weights: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Split (models, size) `weights` into views of each layer's matrix and bias.

        Returns:
            Per layer, a (models, output_size, input_size) and a (models, 1, output_size) view.
        """
        views = []
        start = 0
        for input_size, output_size in pairwise(self.widths):
            bias_start = start + output_size * input_size
            matrix = weights[:, start:bias_start].view(-1, output_size, input_size)
            views.append((matrix, weights[:, None, bias_start : bias_start + output_size]))
            start = bias_start + output_size
        return views

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The parameter shapes, named as in `nn.Sequential(Linear, ReLU, ..., Linear)`."""
        return {
            f"{2 * index}.{name}": shape
            for index, (input_size, output_size) in enumerate(pairwise(self.widths))
            for name, shape in (("weight", (output_size, input_size)), ("bias", (output_size,)))
        }


type ModelSpec = MlpSpec | TorchModuleSpec | PretrainedSpec


def split_named_arrays(
    weights: FloatArray, shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, FloatArray]:
    """Split the flat vector `weights` into arrays with the names and shapes of `shapes`."""
    chunks = np.split(weights, list(accumulate(map(math.prod, shapes.values())))[:-1])
    return {name: chunk.reshape(shapes[name]) for name, chunk in zip(shapes, chunks, strict=True)}
