"""Bisection on a condition, for functions that can be flat and so have no root to find."""

from collections.abc import Callable


def find_max_value(holds: Callable[[float], bool], upper_bound: float, step_count: int) -> float:
    """Return the largest value below `upper_bound` at which `holds` is true, or else 0.

    The result is at most `upper_bound / 2**step_count` below that limit, and never above it.
    """
    low = 0.0
    high = upper_bound
    for _ in range(step_count):
        middle = (low + high) / 2
        if holds(middle):
            low = middle
        else:
            high = middle
    return low
