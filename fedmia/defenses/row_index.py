"""Recognizes queries that equal, or are close to, stored rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from fedmia.core.arrays import IntArray
from fedmia.defenses.service_context import ServiceContext

if TYPE_CHECKING:
    from torch import Tensor

_MAX_VALUES_PER_CHUNK = 2**22


class RowIndex:
    """Groups of table rows, and a test of which groups contain a query.

    Args:
        context: The table.
        groups: The table row indices of each group.
        radius: The maximum L2 distance of a match, with each feature divided by its range. At 0
            the index compares hashes, whose cost does not grow with the groups.
    """

    def __init__(self, context: ServiceContext, groups: Sequence[IntArray], radius: float) -> None:
        self._radius = radius
        self._spans = context.feature_spans
        coefficients = np.random.default_rng(0).integers(2**62, size=len(self._spans))
        self._coefficients = context.labels.new_tensor(2 * coefficients + 1)
        self._keys = [self._compute_keys(context.features[row_indices]) for row_indices in groups]

    def find_matches(self, features: Tensor) -> Tensor:
        """Return a (groups, rows) mask of the groups that match each row of `features`."""
        import torch

        is_matched = self._is_within_radius if self._radius else torch.isin
        width = max(features.shape[1], *(len(keys) for keys in self._keys if self._radius), 1)
        chunks = torch.split(features, max(1, _MAX_VALUES_PER_CHUNK // width))
        matches = [
            torch.stack([is_matched(query_keys, keys) for keys in self._keys])
            for query_keys in map(self._compute_keys, chunks)
        ]
        return torch.cat(matches, dim=1)

    def _compute_keys(self, features: Tensor) -> Tensor:
        import torch

        if self._radius:
            return features / self._spans
        # Integer sums do not depend on their order, unlike a floating-point projection. Adding 0
        # replaces −0, and the shift moves the exponent into the low bits, which round values lack.
        bits = (features + 0.0).view(torch.int32)
        return ((bits ^ (bits >> 16)) * self._coefficients).sum(dim=1)

    def _is_within_radius(self, queries: Tensor, rows: Tensor) -> Tensor:
        import torch

        if not len(rows):
            return queries.new_zeros(len(queries), dtype=torch.bool)
        nearest_indices = torch.cdist(queries, rows).argmin(dim=1)
        # `cdist` expands the square, which is inexact for small distances.
        distances: Tensor = torch.linalg.vector_norm(queries - rows[nearest_indices], dim=1)
        return distances <= self._radius
