"""Weighted statistics of a model's predictions, for many strata at once."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fedmia.core.arrays import BoolArray, FloatArray, IntArray


@dataclass(frozen=True)
class WeightedRecords:
    """A model's outputs on the records of one role. There may be no records."""

    outputs: FloatArray
    """(records, output_size)."""
    labels: IntArray
    weights: FloatArray
    """(records,) positive weights, on any scale."""
    strata: IntArray
    """(records,) stratum indices."""
    stratum_count: int

    def compute_means(self, values: FloatArray | BoolArray) -> FloatArray:
        """Return the (strata,) weighted means of (records,) `values`; NaN for an empty stratum."""
        return divide_or_nan(self._sum_by_stratum(self.weights * values), self._total_weights)

    def compute_mean_variances(self, values: FloatArray) -> FloatArray:
        """Return the (strata,) sampling variances of `compute_means(values)`."""
        residuals = self.weights * (values - self.compute_means(values)[self.strata])
        return divide_or_nan(self._sum_by_stratum(residuals**2), self._total_weights**2)

    def sum_by_class(self, values: FloatArray, class_count: int) -> FloatArray:
        """Return the (strata, classes) totals of (records,) `values`."""
        bins = self.strata.astype(np.intp) * class_count + self.labels
        return np.bincount(bins, values, self.stratum_count * class_count).reshape(-1, class_count)

    def compute_aurocs(self, scores: FloatArray, classes: IntArray) -> FloatArray:
        """Return the (len(classes), strata) areas under the one-against-rest ROC curves.

        Args:
            scores: (len(classes), records) scores for each of `classes`.
            classes: Class indices.

        Returns:
            The areas, which are NaN where a stratum has only that class or lacks it.
        """
        bin_count = len(classes) * self.stratum_count
        if not len(self.labels):
            return np.full((len(classes), self.stratum_count), np.nan)
        order = scores.argsort(axis=1)
        if self.stratum_count > 1:
            # The stable sort of 8-bit and 16-bit integers is a radix sort.
            strata = self.strata.astype(np.min_scalar_type(self.stratum_count))
            order = np.take_along_axis(order, strata[order].argsort(axis=1, kind="stable"), 1)
        sorted_scores = np.take_along_axis(scores, order, 1).ravel()
        bins = (self.strata[order] + self.stratum_count * np.arange(len(classes))[:, None]).ravel()
        weights = self.weights[order].ravel()
        positives = weights * (self.labels[order] == classes[:, None]).ravel()
        negatives = weights - positives
        is_distinct = (sorted_scores[1:] != sorted_scores[:-1]) | (bins[1:] != bins[:-1])
        if not is_distinct.all():
            starts = np.flatnonzero(np.append(True, is_distinct))
            positives = np.add.reduceat(positives, starts)
            negatives = np.add.reduceat(negatives, starts)
            bins = bins[starts]
        negative_totals = np.bincount(bins, negatives, bin_count)
        bin_offsets = negative_totals.cumsum() - negative_totals
        lower_negatives = negatives.cumsum() - negatives / 2 - bin_offsets[bins]
        areas = divide_or_nan(
            np.bincount(bins, positives * lower_negatives, bin_count),
            np.bincount(bins, positives, bin_count) * negative_totals,
        )
        return areas.clip(0, 1).reshape(len(classes), -1)

    @cached_property
    def _total_weights(self) -> FloatArray:
        return self._sum_by_stratum(self.weights)

    def _sum_by_stratum(self, values: FloatArray) -> FloatArray:
        return np.bincount(self.strata, values, self.stratum_count)


class RecordsByRole(NamedTuple):
    """The argument of `Task.measure_utility`. The three roles have the same strata."""

    member: WeightedRecords
    held_out: WeightedRecords
    outsider: WeightedRecords


def divide_or_nan(numerators: FloatArray, denominators: FloatArray | IntArray) -> FloatArray:
    """Divide elementwise, with NaN where the denominator is 0."""
    return np.asarray(numerators / np.where(denominators == 0, np.nan, denominators))
