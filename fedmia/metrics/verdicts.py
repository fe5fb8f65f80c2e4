"""Tests which advantage bounds the rows of a study's summary exceed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fedmia.core.arrays import FloatArray
from fedmia.metrics import inference
from fedmia.privacy.bounds import BOUND_NAMES


@dataclass(frozen=True)
class BoundHypothesis:
    """The hypothesis that one summary row's mean advantage is at most each of `bounds`."""

    advantages: FloatArray
    bounds: Mapping[str, float | FloatArray]
    """By name, one value or one per trial. A NaN bound is never exceeded."""
    applicable_bounds: frozenset[str]
    """The names of the bounds whose assumptions hold for this row."""
    betting_bounds: frozenset[str] = frozenset()
    """The names of the bounds to test by betting, because skew would invalidate the t-test."""
    swap_weight: float = 0.0
    """The largest member's weight plus the largest non-member's, averaged over the trials."""

    def compute_p_value(self, bound_name: str) -> float:
        """Return the one-sided p-value for one bound, or 1 with too few trials for a verdict."""
        bound = self.bounds[bound_name]
        if len(self.advantages) < inference.MIN_TRIALS_FOR_A_VERDICT or np.isnan(bound).any():
            return 1.0
        if bound_name in self.betting_bounds:
            return inference.compute_betting_p_value(self.advantages, bound)
        return inference.compute_student_t_p_value(self.advantages, bound, self.swap_weight)


@dataclass(frozen=True)
class Verdict:
    """The test result of one summary row."""

    exceeded: tuple[str, ...]
    """The names of the bounds that are significantly exceeded."""
    alarm: bool
    """Whether an applicable bound is exceeded: the mechanism leaks more than it claims."""


def evaluate_bounds(
    hypotheses: Sequence[BoundHypothesis], *, missing_row_count: int = 0
) -> list[Verdict]:
    """Test each bound over all rows with Holm's method, at a family-wise error rate of 5%.

    Args:
        hypotheses: One per summary row.
        missing_row_count: The number of planned rows without a result, which count as tests.

    Returns:
        One verdict per hypothesis.
    """
    missing_p_values = [1.0] * missing_row_count
    rejections = {}
    for name in BOUND_NAMES:
        p_values = [hypothesis.compute_p_value(name) for hypothesis in hypotheses]
        rejections[name] = inference.compute_holm_rejections(np.array(p_values + missing_p_values))
    verdicts = []
    for index, hypothesis in enumerate(hypotheses):
        exceeded = tuple(name for name in BOUND_NAMES if rejections[name][index])
        # Yeom's bound ignores δ. Wherever it is valid nonetheless, `mechanism` is tighter.
        verdicts.append(
            Verdict(exceeded, alarm=bool(hypothesis.applicable_bounds & {*exceeded} - {"yeom"}))
        )
    return verdicts
