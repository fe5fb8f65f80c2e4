"""Attacks on a service that recognizes its members or randomizes its answers.

They query points next to a record, which an exact or near-duplicate match does not recognize.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from pydantic import Field

from fedmia.attacks.base import Access, Attack
from fedmia.core.arrays import FloatArray

if TYPE_CHECKING:
    from torch import Tensor

    from fedmia.attacks.query_views import QueryView


class _NeighborAttack(Attack):
    access: ClassVar[Access] = "queries"
    uses_candidate_subset: ClassVar[bool] = True

    distance: float = Field(0.01, gt=0)
    """The L2 distance from the record to each query, with each feature divided by its range. It
    must exceed the radius within which the service recognizes a member."""
    pairs: int = Field(4, ge=1, le=10_000)
    """The number of pairs of opposite queries per record."""

    def _average_neighbors(self, view: QueryView) -> Tensor:
        """Return the neighbors' mean log-probabilities, in which the linear term cancels."""
        directions = view.rng.normal(size=(self.pairs, view.features.shape[1]))
        directions *= self.distance / np.linalg.norm(directions, axis=1, keepdims=True)
        offsets = view.features.new_tensor(np.concatenate([directions, -directions]))
        offsets *= view.context.feature_spans
        return _average_predictions(view, offsets)


class NeighborMargin(_NeighborAttack):
    """The margin of the true class, averaged over queries next to the record. The queries bypass
    `ensemble_exclusion` and the swaps of `purifier`, and their mean reduces output noise."""

    kind: str = "neighbor_margin"

    def observe(self, view: Any) -> FloatArray:
        margins: FloatArray = view.compute_margins(self._average_neighbors(view))
        return margins


class NeighborDifference(_NeighborAttack):
    """The largest difference in a log-probability between the answers to the record and to queries
    next to it. A service that treats its members differently reveals them by that discontinuity."""

    kind: str = "neighbor_difference"

    def observe(self, view: Any) -> FloatArray:
        offsets = view.features.new_zeros(self.pairs, 1)
        differences = self._average_neighbors(view) - _average_predictions(view, offsets)
        return np.asarray(differences.abs().amax(dim=1).cpu().numpy())


def _average_predictions(view: QueryView, offsets: Tensor) -> Tensor:
    """Return the (records, classes) mean log-probabilities over one query per row of `offsets`."""
    total = view.features.new_zeros(len(view.features), view.class_count)
    for offset in offsets:
        total += view.predict(view.features + offset).log_softmax(dim=1)
    return total / len(offsets)
