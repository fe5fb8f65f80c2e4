"""The shift bound: a limit on advantage when members and non-members are different mixtures.

A stratum is a set of rows within which a member and a non-member are exchangeable. docs/method.md
has the derivation and its conditions.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fedmia.core.arrays import FloatArray

PrivacyProfile = Callable[[FloatArray], FloatArray]
"""Maps each x ≥ 0 to a δ for which a mechanism is (x, δ)-DP under replace-one adjacency."""

_ROUNDING_TOLERANCE = 1e-11


def compute_shift(member_weights: FloatArray, non_member_weights: FloatArray) -> float:
    """Return the total variation distance between two (strata,) distributions."""
    return clip_rate(np.abs(member_weights - non_member_weights).sum() / 2)


def compute_shift_bound(
    member_weights: FloatArray, non_member_weights: FloatArray, profile: PrivacyProfile
) -> float:
    """Return the bound for (strata,) weights π and π' that each sum to 1, under one mechanism."""
    # Not `compute_shift`, which would round a tiny shift to 0 although it lowers the overlap term.
    shift = np.abs(member_weights - non_member_weights).sum() / 2
    return clip_rate(shift + compute_overlap_term(member_weights, non_member_weights, profile))


def compute_overlap_term(
    member_weights: FloatArray, non_member_weights: FloatArray, profile: PrivacyProfile
) -> float:
    """Return Σ min(π, π') · δ(|ln(π / π')|), which the mechanism adds to the shift."""
    overlaps = np.minimum(member_weights, non_member_weights)
    has_overlap = overlaps > 0
    log_ratios = np.log(member_weights[has_overlap]) - np.log(non_member_weights[has_overlap])
    return float((overlaps[has_overlap] * profile(np.abs(log_ratios))).sum())


def create_worst_case_profile(epsilon: float, delta: float) -> PrivacyProfile:
    """Return the largest profile of an (ε, δ)-DP mechanism, that of randomized response.

    It is δ + (1 − δ) · max(0, e^ε − e^x) / (1 + e^ε), in a form that cannot overflow.
    """

    def compute_deltas(epsilons: FloatArray) -> FloatArray:
        excesses = -np.expm1(np.minimum(epsilons - epsilon, 0)) / (1 + math.exp(-epsilon))
        return np.asarray(delta + (1 - delta) * excesses)

    return compute_deltas


def clip_rate(rate: np.floating[Any] | float) -> float:
    """Remove the rounding error of a sum of weights, so that 0, 0.3 and 1 are exact."""
    if rate > 1 - _ROUNDING_TOLERANCE:
        return 1.0
    return float(f"{rate:.13g}") if rate > _ROUNDING_TOLERANCE else 0.0
