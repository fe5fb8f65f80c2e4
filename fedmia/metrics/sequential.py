"""The advantage of many small, equally weighted score samples, with thresholds from the past."""

import numpy as np

from fedmia.core.arrays import FloatArray


def compute_sequential_advantages(
    member_scores: FloatArray, non_member_scores: FloatArray
) -> FloatArray:
    """Threshold each trial at the score with the highest total advantage in the earlier trials.

    Args:
        member_scores: (series, trials, rows).
        non_member_scores: The same shape. A trial without the comparison has NaN in either.

    Returns:
        The (series, trials) advantages: 0 until a threshold has an advantage, and NaN for a trial
        without the comparison.
    """
    series_count, trial_count, row_count = member_scores.shape
    trial_scores = np.concatenate([member_scores, non_member_scores], axis=2)
    is_missing = np.asarray(np.isnan(trial_scores).any(axis=2))
    scores = trial_scores.reshape(series_count, -1)
    order = np.argsort(-scores, axis=1)
    sorted_scores = np.take_along_axis(scores, order, 1)
    is_cutoff = np.ones(scores.shape, dtype=bool)
    is_cutoff[:, :-1] = sorted_scores[:, :-1] != sorted_scores[:, 1:]
    block_indices = (order // row_count).astype(np.int16)
    signs = 1 - 2 * (block_indices % 2)
    trial_indices = block_indices // 2
    totals = np.zeros(scores.shape, dtype=np.int32)
    advantages = np.empty((series_count, trial_count))
    series = np.arange(series_count)
    for trial in range(trial_count):
        increments = signs * (trial_indices == trial) * ~is_missing[:, trial, None]
        curves = increments.cumsum(axis=1, dtype=np.int32) * is_cutoff
        # The first maximum ends at a score of an earlier trial, so no later score affects it.
        cutoffs = totals.argmax(axis=1)
        advantages[:, trial] = curves[series, cutoffs] * (totals[series, cutoffs] > 0) / row_count
        totals += curves
    return np.where(is_missing, np.nan, advantages)
