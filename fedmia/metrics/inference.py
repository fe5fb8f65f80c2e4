"""Confidence intervals and tests over trials. The records of one trial are not independent."""

import numpy as np
from scipy.special import logsumexp, stdtr, stdtrit

from fedmia.core.arrays import BoolArray, FloatArray

SIGNIFICANCE_LEVEL = 0.05
MIN_TRIALS_FOR_A_VERDICT = 5
_BET_FRACTIONS = np.array([0.1, 0.3, 0.5, 0.7, 0.9, 0.99])
# An attack can attain the shift bound in every trial, so the rounding error of a sum over millions
# of weights must not count as an excess.
_ROUNDING_TOLERANCE = 1e-9


def compute_student_t_interval(advantages: FloatArray) -> tuple[float, float]:
    """Return the 95% interval of the mean, clipped to ±1; NaN with fewer than 2 `advantages`."""
    if len(advantages) < 2:
        return np.nan, np.nan
    half_width = stdtrit(len(advantages) - 1, 1 - SIGNIFICANCE_LEVEL / 2) * _compute_standard_error(
        advantages
    )
    mean = advantages.mean()
    low, high = np.clip([mean - half_width, mean + half_width], -1, 1).tolist()
    return low, high


def compute_student_t_p_value(
    advantages: FloatArray, bound: float | FloatArray, swap_weight: float = 0.0
) -> float:
    """Return the one-sided p-value of the hypothesis that the mean is at most `bound`.

    With one bound per trial, the test is paired.

    Args:
        advantages: One per trial.
        bound: One value, or one per trial.
        swap_weight: The largest change in a trial's advantage from swapping a member and a
            non-member. Under the hypothesis, an excess can be offset by rare swaps that no trial
            sampled, so their Poisson variance is added to the sample variance.
    """
    differences = advantages - bound
    excess = float(differences.mean()) - _ROUNDING_TOLERANCE
    unsampled_variance = swap_weight * max(excess, 0) / len(differences)
    standard_error = max(
        np.hypot(_compute_standard_error(differences), np.sqrt(unsampled_variance)),
        _ROUNDING_TOLERANCE**2,
    )
    return float(stdtr(len(advantages) - 1, -excess / standard_error))


def compute_betting_p_value(advantages: FloatArray, bound: float | FloatArray) -> float:
    """Return a p-value of the hypothesis that the mean of `advantages` is at most `bound`.

    It is the inverse of a mixture of betting martingales, so it is valid under any skew.
    """
    returns = (advantages - bound) / (1 + bound)
    log_wealth = logsumexp(
        np.log1p(np.outer(_BET_FRACTIONS, returns)).sum(axis=1), b=1 / len(_BET_FRACTIONS)
    )
    return float(np.exp(-max(log_wealth, 0)))


def compute_holm_rejections(p_values: FloatArray) -> BoolArray:
    """Return which hypotheses Holm's method rejects at a family-wise error rate of 5%.

    A NaN p-value counts as a test and is never rejected.
    """
    # Not statsmodels' `multipletests`, whose full garbage collection takes 0.15 s per call.
    order = np.argsort(p_values)
    is_below_level = p_values[order] <= SIGNIFICANCE_LEVEL / np.arange(len(order), 0, -1)
    is_rejected = np.empty(len(order), dtype=bool)
    is_rejected[order] = np.logical_and.accumulate(is_below_level)
    return is_rejected


def _compute_standard_error(values: FloatArray) -> float:
    return float(values.std(ddof=1) / np.sqrt(len(values)))
