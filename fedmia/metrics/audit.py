"""Lower bounds on ε from guesses about canaries, each included with probability 1/2."""

from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from statistics import NormalDist
from typing import Self

import numpy as np
from scipy.special import bdtrc, expit

from fedmia.core.arrays import BoolArray, FloatArray
from fedmia.core.bisection import find_max_value
from fedmia.metrics.inference import SIGNIFICANCE_LEVEL


@dataclass(frozen=True)
class CanaryGuessCounts:
    """The result of one audit run: the numbers of canaries, guesses and correct guesses."""

    canary_count: int
    guess_count: int
    correct_count: int

    @classmethod
    def from_scores(cls, scores: FloatArray, is_included: BoolArray, guess_count: int) -> Self:
        """Guess "included" for the highest scores and "excluded" for the lowest.

        Args:
            scores: (canaries,) scores. Ties are ordered by index.
            is_included: (canaries,) ground truth.
            guess_count: The total number of guesses, half of them at either end.
        """
        order = np.argsort(scores, kind="stable")
        lowest_indices = order[: guess_count // 2]
        highest_indices = order[guess_count // 2 - guess_count :]
        correct_count = np.sum(~is_included[lowest_indices]) + np.sum(is_included[highest_indices])
        return cls(len(scores), guess_count, int(correct_count))


def compute_steinke_p_value(counts: CanaryGuessCounts, epsilon: float, delta: float) -> float:
    """Return the p-value of `counts` under (ε, δ)-DP (Steinke, Nasr and Jagielski 2023)."""
    # The probabilities of at least v, v − 1, ..., 0 correct guesses, for the observed count v.
    tail_probabilities = bdtrc(
        np.arange(counts.correct_count - 1, -2, -1), counts.guess_count, expit(epsilon)
    )
    delta_factor = np.max(
        (tail_probabilities[1:] - tail_probabilities[0]) / np.arange(1, counts.correct_count + 1),
        initial=0,
    )
    return min(1.0, float(tail_probabilities[0] + 2 * counts.canary_count * delta * delta_factor))


def compute_steinke_bound(counts: CanaryGuessCounts, delta: float) -> float:
    """Return a 95% lower confidence bound on ε at `delta`, valid for any mechanism."""
    return _find_max_refuted(
        lambda epsilon: compute_steinke_p_value(counts, epsilon, delta) < SIGNIFICANCE_LEVEL
    )


def compute_gaussian_bound(counts: CanaryGuessCounts, delta: float) -> float:
    """Return a 95% lower confidence bound on ε at `delta`, assuming a Gaussian trade-off curve.

    The method is that of Mahloujifar, Melis and Chaudhuri (2024). The assumption holds for
    Gaussian noise without subsampling, and may fail with subsampling.
    """
    normal = NormalDist()
    canary_count, guess_count, correct_count = astuple(counts)
    guess_rate = guess_count / canary_count

    def is_refuted(mu: float) -> bool:
        correct_mass = SIGNIFICANCE_LEVEL * correct_count / canary_count
        incorrect_mass = SIGNIFICANCE_LEVEL * (guess_count - correct_count) / canary_count
        for count in range(correct_count - 1, -1, -1):
            if correct_mass + incorrect_mass > guess_rate:
                break
            min_incorrect_mass = normal.cdf(normal.inv_cdf(min(correct_mass, 1 - 1e-16)) - mu)
            increment = max(0.0, min_incorrect_mass - incorrect_mass)
            correct_mass += increment * count / (guess_count - count)
            incorrect_mass += increment
        return bool(correct_mass + incorrect_mass > guess_rate)

    return compute_gaussian_epsilon(_find_max_refuted(is_refuted), delta)


def compute_gaussian_epsilon(mu: float, delta: float) -> float:
    """Return ε at `delta` of a Gaussian mechanism with sensitivity `mu` and unit variance."""
    if mu == 0:
        return 0.0
    from dp_accounting import get_epsilon_gaussian  # Slow to import, and needed only by an audit.

    # Its search for a bracket can evaluate log(0), which it handles as −∞.
    with np.errstate(divide="ignore"):
        return float(get_epsilon_gaussian(1 / mu, delta))


def compute_refutation_p_value(
    runs: Sequence[CanaryGuessCounts], epsilon: float, delta: float
) -> float:
    """Combine the p-values of independent `runs` under (ε, δ)-DP by Fisher's method."""
    from scipy.stats import combine_pvalues  # Slow to import, and needed only by an audit.

    # The floor keeps the logarithm of an underflowed p-value finite.
    p_values = [max(compute_steinke_p_value(counts, epsilon, delta), 1e-300) for counts in runs]
    return float(combine_pvalues(p_values, method="fisher").pvalue)


def _find_max_refuted(is_refuted: Callable[[float], bool]) -> float:
    """Return the largest value up to 32 at which `is_refuted` holds, to within 1e-4, or 0."""
    return find_max_value(is_refuted, 32.0, step_count=19)
