"""Means over trials with Student-t intervals, for arrays of quantities at once."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri, stdtrit

from fedmia.core.arrays import FloatArray, IntArray
from fedmia.metrics.inference import SIGNIFICANCE_LEVEL

_POWER = 0.8


class Estimates(NamedTuple):
    """Arrays of one shape. A mean needs 1 trial and a standard error 2, or else it is NaN."""

    trial_counts: IntArray
    means: FloatArray
    standard_errors: FloatArray

    def compute_half_widths(self, level: float = SIGNIFICANCE_LEVEL) -> FloatArray:
        """Return the half-widths of the two-sided intervals whose error rate is `level`."""
        return np.asarray(stdtrit(self.trial_counts - 1, 1 - level / 2) * self.standard_errors)

    def to_columns(
        self, name: str, limits: tuple[float, float] = (-math.inf, math.inf)
    ) -> dict[str, FloatArray]:
        """Return the means as `name`, and their 95% interval within `limits`."""
        half_widths = self.compute_half_widths()
        return {
            name: self.means,
            f"{name}_low": np.clip(self.means - half_widths, *limits),
            f"{name}_high": np.clip(self.means + half_widths, *limits),
        }

    def count_additional_trials(
        self, margins: FloatArray, level: float = SIGNIFICANCE_LEVEL
    ) -> FloatArray:
        """Return how many more trials resolve true distances of `margins` with 80% power.

        The count is at least 1, and infinite where the margin is 0.
        """
        z_score = ndtri(1 - level / 2) + ndtri(_POWER)
        with np.errstate(divide="ignore", invalid="ignore"):
            ratios = np.where(margins == 0, np.inf, z_score * self.standard_errors / margins)
        return np.asarray(np.maximum(np.ceil(self.trial_counts * (ratios**2 - 1)), 1))


class RunningMeans:
    """Accumulates an array of `shape` per trial. A NaN entry omits that trial for its quantity."""

    def __init__(self, shape: int | tuple[int, ...]) -> None:
        self._trial_counts = np.zeros(shape, dtype=np.int64)
        self._means = np.zeros(shape)
        self._squared_deviations = np.zeros(shape)

    def add(self, values: FloatArray) -> None:
        """Add one trial by Welford's method, under which equal values have a variance of 0."""
        is_present = ~np.isnan(values)
        self._trial_counts += is_present
        deviations = np.where(is_present, values - self._means, 0)
        increments = deviations / np.maximum(self._trial_counts, 1)
        self._means += increments
        self._squared_deviations += deviations * (deviations - increments)

    def compute_estimates(self) -> Estimates:
        """Return the estimates from the trials so far."""
        return _create_estimates(self._trial_counts, self._means, self._squared_deviations)


def estimate_means(values: FloatArray) -> Estimates:
    """Average (..., trials) `values` over their last axis, omitting NaN."""
    trial_counts = np.count_nonzero(~np.isnan(values), axis=-1)
    means = np.nansum(values, axis=-1) / np.maximum(trial_counts, 1)
    squared_deviations = np.nansum((values - np.expand_dims(means, -1)) ** 2, axis=-1)
    return _create_estimates(np.asarray(trial_counts), means, squared_deviations)


def select_on_earlier_trials(advantages: FloatArray) -> tuple[FloatArray, IntArray]:
    """Select in each trial the attack with the highest total advantage in the earlier ones.

    The maximum over attacks on the counted trials would be biased upward.

    Args:
        advantages: (attacks, ..., trials). NaN counts as 0 in the selection.

    Returns:
        The (..., trials) advantages of the selected attacks, and the (...) indices of the attacks
        that a further trial would use. With several attacks the first trial only selects, and is
        NaN.
    """
    best_indices = np.nancumsum(advantages, axis=-1).argmax(axis=0)
    selected = np.take_along_axis(advantages, np.roll(best_indices, 1, axis=-1)[None], 0)[0]
    if len(advantages) > 1:
        selected[..., 0] = np.nan
    return selected, best_indices[..., -1]


def _create_estimates(
    trial_counts: IntArray, means: FloatArray, squared_deviations: FloatArray
) -> Estimates:
    divisors = np.where(trial_counts > 1, trial_counts * (trial_counts - 1.0), np.nan)
    return Estimates(
        trial_counts, np.where(trial_counts, means, np.nan), np.sqrt(squared_deviations / divisors)
    )
