"""Validates the distribution of members or non-members over groups."""

import math
from collections.abc import Mapping

_SUM_TOLERANCE = 1e-6


def check_group_weights(weights: Mapping[str, float]) -> None:
    """Raise a `ValueError` unless `weights`, keyed by group name, are a distribution."""
    for name, weight in weights.items():
        if not 0 <= weight <= 1:
            raise ValueError(f"the weight of group '{name}' must be from 0 to 1, got {weight:g}")
    total = math.fsum(weights.values())
    if abs(total - 1) > _SUM_TOLERANCE * (1 + 1e-6):
        raise ValueError(f"must sum to 1, got a sum of {total:.7g}")
