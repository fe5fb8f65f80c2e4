"""The views through which an attack evaluates the final model at inputs of its own choice.

Their tensors are on the training device. `Attack.observe` must still return a NumPy array, for
example with `scores.cpu().numpy()`. No view contains membership.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from fedmia.attacks.context import AttackContext
from fedmia.core.arrays import FloatArray
from fedmia.tasks.classification import compute_selected_margins

if TYPE_CHECKING:
    from torch import Tensor

    from fedmia.training.frozen_model import FrozenModel


@dataclass(frozen=True, kw_only=True)
class RecordView:
    """The records to score. It is the base class of `LabelView`, `QueryView` and `NetworkView`."""

    features: Tensor
    """(records, features) float32 encoded features."""
    labels: Tensor
    """(records,) true class indices."""
    class_count: int
    """The number of classes."""
    rng: np.random.Generator
    """The generator for random queries, seeded from the study's seed and the trial."""
    context: AttackContext
    """The table, the features' ranges, auxiliary rows, and training of the attacker's models."""

    def compute_margins(self, logits: Tensor) -> FloatArray:
        """Return the (records,) NumPy array of ln(p / (1 − p)) for the true classes.

        Args:
            logits: (records, classes) logits.
        """
        return compute_selected_margins(logits.cpu().numpy(), self.labels.cpu().numpy())


@dataclass(frozen=True, kw_only=True)
class LabelView(RecordView):
    """Query access to predicted labels only, for an attack with `access = "labels"`."""

    classify: Callable[[Tensor], Tensor]
    """Maps (records, features) inputs to (records,) predicted class indices.

    The argument must have the shape of `features`, and its row i is a query about record i.
    """
    classify_auxiliary: Callable[[Tensor], Tensor]
    """Like `classify`, for any number of rows that are not queries about a record.

    Where the answer depends on the client, each row goes to a uniformly sampled client.
    """


@dataclass(frozen=True, kw_only=True)
class QueryView(RecordView):
    """Query access to logits, for an attack with `access = "queries"`.

    For the observer "service", each call passes through the output defenses, with new noise.
    """

    predict: Callable[[Tensor], Tensor]
    """Maps (records, features) inputs to (records, classes) logits.

    The argument must have the shape of `features`, and its row i is a query about record i.
    """
    predict_auxiliary: Callable[[Tensor], Tensor]
    """Like `predict`, for any number of rows that are not queries about a record.

    Where the answer depends on the client, each row goes to a uniformly sampled client.
    """


@dataclass(frozen=True, kw_only=True)
class NetworkView(RecordView):
    """The final model itself, for an attack with `access = "network"`.

    `features` holds the model's inputs, so it has passed through any input transform.
    """

    model: FrozenModel
    """Computes logits, embeddings and input gradients."""
    transform_auxiliary: Callable[[Tensor], Tensor]
    """Maps (rows, features) encoded features of other rows to the model's inputs."""
