"""Selects a trial's decision threshold from previous trials only."""

import numpy as np

from fedmia.core.arrays import FloatArray, IntArray
from fedmia.metrics.ranking import Ranking
from fedmia.metrics.roc import Roc

_KNOT_COUNT = 256
_KNOT_NUMBERS = np.arange(1.0, _KNOT_COUNT)


class ThresholdLearner:
    """Uses the threshold with the highest total advantage over the last `max_trial_count` trials.

    The scale of a score can drift between models, so with `use_quantiles` the threshold is either
    a score or a quantile of all rows' scores, whichever had the higher advantage. They tie after
    one trial; `prefers_quantiles` then selects the quantile, which is robust to drift.
    """

    def __init__(
        self, max_trial_count: int, *, use_quantiles: bool = True, prefers_quantiles: bool = False
    ) -> None:
        self._quantile_margin = -1e-9 if prefers_quantiles else 1e-9
        self._use_quantiles = use_quantiles
        self._score_sketches = _MergedSketches(max_trial_count)
        self._quantile_sketches = _MergedSketches(max_trial_count)

    def select_cutoff(self, ranking: Ranking) -> int:
        """Return the cutoff of the predicted members; 0 before the first `add_trial`."""
        threshold, score_advantage = self._score_sketches.find_best_threshold()
        quantile, quantile_advantage = self._quantile_sketches.find_best_threshold()
        if quantile_advantage > max(0, score_advantage + self._quantile_margin):
            return ranking.find_quantile_cutoff(quantile)
        return ranking.find_score_cutoff(threshold)

    def add_trial(self, roc: Roc) -> None:
        """Add a trial's curve to the history. Call it after `select_cutoff` for that trial."""
        if roc.tpr[-1] + roc.fpr[-1] == 0:
            return
        cutoffs = _select_knots(roc)
        advantages = roc.advantages[cutoffs]
        increments = advantages[1:] - advantages[:-1]
        ranking = roc.ranking
        self._score_sketches.add_trial(ranking.thresholds[cutoffs[1:] - 1], increments)
        if self._use_quantiles:
            quantiles = 1 - ranking.row_counts[cutoffs[1:]] / len(ranking.order)
            self._quantile_sketches.add_trial(quantiles, increments)


def _select_knots(roc: Roc) -> IntArray:
    """Return distinct ascending cutoffs: 0, the best one, and others at equal steps of weight."""
    cumulative_weights = roc.tpr + roc.fpr
    total_weight = cumulative_weights[-1]
    best_cutoff = int(roc.advantages[1:].argmax()) + 1
    levels = _KNOT_NUMBERS * (total_weight / (_KNOT_COUNT - 1))
    levels[-1] = total_weight
    # Include the next row with positive weight, which bounds the best threshold from below.
    next_cutoff = cumulative_weights.searchsorted(cumulative_weights[best_cutoff], side="right")
    is_knot = np.zeros(len(cumulative_weights), dtype=bool)
    is_knot[cumulative_weights.searchsorted(levels)] = True
    is_knot[[0, best_cutoff, min(next_cutoff, len(is_knot) - 1)]] = True
    return is_knot.nonzero()[0]


class _MergedSketches:
    """The downsampled advantage curves of the last `max_trial_count` trials, sorted by threshold.

    Each knot has a threshold, and the change in its trial's advantage from the next higher one.
    """

    def __init__(self, max_trial_count: int) -> None:
        self._max_trial_count = max_trial_count
        self._trial_count = 0
        self._thresholds: FloatArray = np.zeros(0)
        self._increments: FloatArray = np.zeros(0)
        self._trial_indices: IntArray = np.zeros(0, dtype=np.int32)

    def add_trial(self, thresholds: FloatArray, increments: FloatArray) -> None:
        """Merge one trial's knots, and evict the oldest trial's if the history is full."""
        new_trial_indices = np.full(len(thresholds), self._trial_count, dtype=np.int32)
        trial_indices = np.concatenate([self._trial_indices, new_trial_indices])
        thresholds = np.concatenate([self._thresholds, thresholds])
        # The stable sort merges two sorted runs in linear time.
        order = thresholds.argsort(kind="stable")
        self._trial_count += 1
        if self._trial_count > self._max_trial_count:
            is_retained = trial_indices >= self._trial_count - self._max_trial_count
            order = order[is_retained.take(order)]
        self._thresholds = thresholds.take(order)
        self._increments = np.concatenate([self._increments, increments]).take(order)
        self._trial_indices = trial_indices.take(order)

    def find_best_threshold(self) -> tuple[float, float]:
        """Return the threshold that maximizes the sum of the increments above it, and that sum.

        It lies midway between two consecutive knots, and is infinite if no sum is positive.
        """
        thresholds = self._thresholds
        if not len(thresholds):
            return np.inf, 0.0
        level_indices = np.zeros(len(thresholds), dtype=np.intp)
        level_indices[1:] = thresholds[1:] != thresholds[:-1]
        np.add.accumulate(level_indices, out=level_indices)
        advantages = np.bincount(level_indices, self._increments)[::-1].cumsum()[::-1]
        best_level = advantages.argmax()
        if advantages[best_level] <= 1e-12:
            return np.inf, 0.0
        best_index = int(level_indices.searchsorted(best_level))
        midpoint = (thresholds[best_index] + thresholds[max(best_index - 1, 0)]) / 2
        return float(midpoint), float(advantages[best_level])
