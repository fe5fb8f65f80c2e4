"""The interface of a trainable function that each client applies before the shared model."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol, runtime_checkable

import numpy as np

from fedmia.core.arrays import FloatArray, IntArray
from fedmia.training.settings import TrainingSettings

if TYPE_CHECKING:
    from torch import Tensor

TRANSFORM_STATE = "input_transform"
"""The name of the client state that holds a transform's weights."""


class InputTransformTrainer(Protocol):
    """Trains a stack of transforms in place for one round.

    Each local step calls `transform_batch` and then `update_weights`, with autograd disabled.
    Clients with fewer steps leave the stack, so a call applies to `weights[: len(features)]`.
    """

    def transform_batch(self, features: Tensor) -> Tensor:
        """Run the forward pass, and store what `update_weights` needs.

        Args:
            features: (models, records, features), including padding, after any `change_batch`.

        Returns:
            The shared model's inputs, in the shape of `features`.
        """

    def update_weights(self, input_gradients: Tensor, record_weights: Tensor) -> None:
        """Take one optimizer step, in place, on the last batch.

        Args:
            input_gradients: The gradient of each record's loss with respect to the result of
                `transform_batch`, as (models, records, features). It may be overwritten.
            record_weights: The (models, records) factors on the losses: 1 / expected batch size
                for a record, and 0 for padding.
        """


class InputTransform(Protocol):
    """A trainable function that each client applies to its features before the shared model.

    `Defense.front` returns one. Its flat weights are client state: they persist across rounds and
    are never sent. The object itself is shared by all clients and must hold no state.

    Record-level DP rejects it. Under client-level DP it runs on one client at a time, and its
    attributes, globals and closures must be the same after a round as before it.

    A transform that depends on the scale of the features may also define `bind_scale(means,
    deviations)`. It receives the table's (features,) float32 means and standard deviations, which
    do not depend on membership, and returns the transform to use.
    """

    def count_weights(self, feature_count: int) -> int:
        """Return the length of one client's weight vector, for `feature_count` encoded features."""

    def initialize_weights(self, feature_count: int, rng: np.random.Generator) -> FloatArray:
        """Create one client's weights. Called before the client's first round.

        Args:
            feature_count: The number of encoded features.
            rng: The client's generator; use no other source of random numbers.

        Returns:
            A float32 NumPy vector of length `count_weights(feature_count)`.
        """

    def transform_rows(self, weights: Tensor, owner_indices: IntArray, features: Tensor) -> Tensor:
        """Transform each row with its client's weights. Called for evaluation and attacks.

        Args:
            weights: (clients, size). Do not modify it.
            owner_indices: A (rows,) NumPy array of indices into `weights`.
            features: (rows, features). Do not modify it.

        Returns:
            The shared model's inputs, in the shape of `features`.
        """

    def create_trainer(self, weights: Tensor, settings: TrainingSettings) -> InputTransformTrainer:
        """Create the trainer for one stack of clients. Called at the start of each round.

        Args:
            weights: The (models, size) stack that the trainer must update in place.
            settings: The optimizer, learning rate and batch size.
        """


@runtime_checkable
class _ScaleDependentTransform(Protocol):
    def bind_scale(self, means: FloatArray, deviations: FloatArray) -> InputTransform: ...


def bind_feature_scale(
    transform: InputTransform | None, features: FloatArray
) -> InputTransform | None:
    """Call any `bind_scale` of `transform` for the table's (rows, features) `features`."""
    if not isinstance(transform, _ScaleDependentTransform):
        return transform
    return transform.bind_scale(*compute_feature_moments(features))


def compute_feature_moments(features: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return each column's float32 mean and standard deviation, which is exactly 0 if constant."""
    means = features.mean(axis=0, dtype=np.float64).astype(np.float32)
    residuals = features - means
    variances = np.einsum("ij,ij->j", residuals, residuals, dtype=np.float64) / len(features)
    return means, np.sqrt(variances).astype(np.float32)


def transform_all_rows(transform: InputTransform, weights: Tensor, features: Tensor) -> Tensor:
    """Transform (rows, features) `features` by one (size,) weight vector."""
    return transform.transform_rows(weights[None], np.zeros(len(features), np.int64), features)
