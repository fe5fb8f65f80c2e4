"""The input transform of the digestive defense. Planning uses it without importing torch."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Self

import numpy as np

from fedmia.core.arrays import FloatArray, IntArray
from fedmia.models.mlp import MlpSpec, split_named_arrays
from fedmia.training.input_transform import InputTransformTrainer
from fedmia.training.settings import TrainingSettings

if TYPE_CHECKING:
    from torch import Tensor

# Multiples of torch's default scale. He's scale keeps g(x) dependent on x at any depth, and half
# of it in the output layer keeps tanh unsaturated.
_HIDDEN_GAIN = math.sqrt(6)
_OUTPUT_GAIN = _HIDDEN_GAIN / 2


@dataclass(frozen=True, eq=False, kw_only=True)
class DigestiveNetwork:
    """The `InputTransform` D(x) = x + max_change · σ · tanh(g((x − μ) / σ)), where g is an MLP.

    μ and σ are `means` and `deviations`, which the trainer sets through `bind_scale`. The other
    attributes are the settings of `Digestive`.
    """

    hidden_widths: tuple[int, ...]
    distance_weight: float
    max_change: float
    learning_rate: float
    inner_learning_rate: float
    means: FloatArray = field(default_factory=lambda: np.zeros(0, np.float32))
    deviations: FloatArray = field(default_factory=lambda: np.zeros(0, np.float32))

    def bind_scale(self, means: FloatArray, deviations: FloatArray) -> Self:
        """Return a copy for features with the (features,) `means` and standard `deviations`."""
        return replace(self, means=means, deviations=deviations)

    def create_spec(self, feature_count: int) -> MlpSpec:
        """Return the specification of g."""
        return MlpSpec((feature_count, *self.hidden_widths, feature_count))

    def count_weights(self, feature_count: int) -> int:
        return self.create_spec(feature_count).size

    def initialize_weights(self, feature_count: int, rng: np.random.Generator) -> FloatArray:
        # The attacker would know a shared or an identity initialization, and could invert it.
        return self._sample_weights(feature_count, rng, _OUTPUT_GAIN)

    def create_identity_weights(self, feature_count: int, rng: np.random.Generator) -> FloatArray:
        """Return trainable weights with D(x) = x, which is the mean of the clients' initial D."""
        return self._sample_weights(feature_count, rng, 0)

    def transform_rows(self, weights: Tensor, owner_indices: IntArray, features: Tensor) -> Tensor:
        from fedmia.defenses.digestive.training import apply_networks

        return apply_networks(self, weights, owner_indices, features)

    def create_trainer(self, weights: Tensor, settings: TrainingSettings) -> InputTransformTrainer:
        from fedmia.defenses.digestive.training import DigestiveTrainer

        return DigestiveTrainer(self, weights)

    def _sample_weights(
        self, feature_count: int, rng: np.random.Generator, output_gain: float
    ) -> FloatArray:
        spec = self.create_spec(feature_count)
        weights = spec.create_initial_weights(rng)
        parameters = list(split_named_arrays(weights, spec.shapes).values())
        gains = [_HIDDEN_GAIN] * len(self.hidden_widths) + [output_gain]
        for matrix, bias, gain in zip(parameters[::2], parameters[1::2], gains, strict=True):
            matrix *= gain
            bias.fill(0)
        return weights
