"""Runs and trains a stack of digestive networks."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fedmia.core.arrays import IntArray
from fedmia.training.device import get_stack_capacity
from fedmia.training.optimizers import create_optimizer
from fedmia.training.settings import TrainingSettings
from fedmia.training.small_networks import create_dense_network
from fedmia.training.tiles import map_by_owner

if TYPE_CHECKING:
    from fedmia.defenses.digestive.network import DigestiveNetwork

# The scale of D's gradient varies with the model and the data, and Adam's step does not.
_OPTIMIZER_SETTINGS = TrainingSettings(optimizer="adam")


class _ForwardPass:
    """Computes D(x) on one device, and stores g's `network` and its `activations` after tanh."""

    def __init__(self, transform: DigestiveNetwork, device: torch.device) -> None:
        self.spec = transform.create_spec(len(transform.means))
        deviations = torch.tensor(transform.deviations, device=device)
        self.max_changes = transform.max_change * deviations
        self._means = torch.tensor(transform.means, device=device)
        self._input_factors = deviations.reciprocal().where(deviations > 0, 0)

    def transform_stack(self, weights: Tensor, features: Tensor) -> Tensor:
        """Transform (models, records, features) `features` by (models, size) `weights`."""
        self.network = create_dense_network(self.spec, weights)
        outputs = self.network.forward((features - self._means).mul_(self._input_factors))
        self.activations = outputs.mT.contiguous().tanh_()
        return features.addcmul(self.activations, self.max_changes)


def apply_networks(
    transform: DigestiveNetwork, weights: Tensor, owner_indices: IntArray, features: Tensor
) -> Tensor:
    """Implement `InputTransform.transform_rows` for `transform`."""
    forward_pass = _ForwardPass(transform, features.device)

    def transform_tiles(tile_owners: Tensor, row_indices: Tensor) -> Tensor:
        return forward_pass.transform_stack(weights[tile_owners], features[row_indices])

    return map_by_owner(
        transform_tiles,
        owner_indices,
        get_tile_capacity=partial(get_stack_capacity, forward_pass.spec, device=features.device),
        device=features.device,
    )


class DigestiveTrainer:
    """An `InputTransformTrainer` on the task's loss minus λ times the mean squared distance."""

    def __init__(self, transform: DigestiveNetwork, weights: Tensor) -> None:
        self._forward_pass = _ForwardPass(transform, weights.device)
        self._weights = weights
        self._gradient = torch.empty_like(weights)
        feature_count = len(transform.means)
        rates = weights.new_full(weights.shape[1:], transform.inner_learning_rate)
        rates[-feature_count:] = transform.learning_rate
        self._optimizer = create_optimizer(_OPTIMIZER_SETTINGS, weights, rates.expand_as(weights))
        # A constant feature does not change, and does not count in the mean distance.
        is_variable = self._forward_pass.max_changes > 0
        distance_factor = 2 * transform.distance_weight * transform.max_change**2
        self._distance_factors = distance_factor * is_variable / is_variable.sum().clamp(min=1)

    def transform_batch(self, features: Tensor) -> Tensor:
        return self._forward_pass.transform_stack(self._weights[: len(features)], features)

    def update_weights(self, input_gradients: Tensor, record_weights: Tensor) -> None:
        model_count = len(record_weights)
        network = self._forward_pass.network
        activations = self._forward_pass.activations
        output_gradients = input_gradients.mul_(self._forward_pass.max_changes)
        output_gradients.addcmul_(activations, self._distance_factors, value=-1)
        output_gradients.addcmul_(output_gradients, activations.square_(), value=-1)
        gradient = self._gradient[:model_count].zero_()
        network.add_gradient_sum(
            network.split_parameters(gradient),
            network.backward(output_gradients.mT),
            scale=record_weights,
        )
        self._optimizer.step(self._weights[:model_count], gradient)
