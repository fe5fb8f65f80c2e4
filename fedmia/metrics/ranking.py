"""Sorts a score vector once, for all of its ROC curves and thresholds."""

import math
from itertools import pairwise
from typing import Self

import numpy as np

from fedmia.core.arrays import FloatArray, IntArray


class Ranking:
    """Rows in descending order of score.

    A cutoff k selects the rows that have one of the k highest distinct scores, so it never
    separates tied rows. It ranges from 0 (no row) to `len(thresholds)` (all rows).

    Args:
        order: The indices of the ranked rows, in descending order of score.
        sorted_scores: The scores of `order`.
    """

    def __init__(self, order: IntArray, sorted_scores: FloatArray) -> None:
        self.order = order
        self._sorted_scores = sorted_scores
        is_boundary = np.ones(len(order) + 1, dtype=bool)
        np.not_equal(sorted_scores[1:], sorted_scores[:-1], out=is_boundary[1:-1])
        self.row_counts: IntArray = is_boundary.nonzero()[0]
        """The number of selected rows, by cutoff."""
        self.thresholds: FloatArray = sorted_scores.take(self.row_counts[:-1])
        """The distinct scores, in descending order."""

    @classmethod
    def from_scores(cls, scores: FloatArray) -> Self:
        """Rank all rows of (rows,) `scores`, which must not contain NaN."""
        order = _argsort_descending(scores)
        return cls(order, scores.take(order))

    def split_by_stratum(self, strata: IntArray) -> list["Ranking"]:
        """Return one ranking per stratum, given the (rows,) stratum indices 0, 1, 2, ..."""
        ranks = strata.take(self.order).argsort(kind="stable")
        order = self.order.take(ranks)
        sorted_scores = self._sorted_scores.take(ranks)
        bounds = pairwise([0, *np.bincount(strata).cumsum().tolist()])
        return [Ranking(order[start:end], sorted_scores[start:end]) for start, end in bounds]

    def accumulate_weights(self, weights: FloatArray) -> FloatArray:
        """Return the total of (rows,) `weights` over the selected rows, by cutoff."""
        totals = np.zeros(len(self.order) + 1)
        np.add.accumulate(weights.take(self.order), out=totals[1:])
        return totals.take(self.row_counts)

    def find_score_cutoff(self, threshold: float) -> int:
        """Return the cutoff that selects the rows with `score >= threshold`."""
        # In float64, because `threshold` can lie between two adjacent float32 scores.
        return int(np.count_nonzero(self.thresholds >= np.float64(threshold)))

    def find_quantile_cutoff(self, quantile: float) -> int:
        """Return the cutoff that selects the scores above their inverted-CDF `quantile`."""
        row_count = len(self.order)
        ascending_index = max(0, math.ceil(row_count * quantile - 1))
        return int(self.row_counts.searchsorted(row_count - 1 - ascending_index, "right")) - 1


def _argsort_descending(scores: FloatArray) -> IntArray:
    if scores.dtype != np.float32:
        return np.argsort(scores)[::-1]
    # Sorting 64-bit (score, row index) pairs is several times faster than `argsort`.
    bits = scores.view(np.int32)
    # Negative floats are in the reverse order of their bit patterns.
    descending_keys = ~(bits ^ ((bits >> 31) & 0x7FFFFFFF))
    pairs = descending_keys.astype(np.int64)
    pairs <<= 32
    pairs |= np.arange(len(scores))
    pairs.sort()
    pairs &= 0xFFFFFFFF
    return pairs
