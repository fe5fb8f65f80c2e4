"""Calibrates a mechanism's noise multiplier to a privacy budget."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache

from dp_accounting import get_sigma_gaussian

from fedmia.privacy.accounting import compute_epsilon_and_advantage
from fedmia.privacy.estimate import estimate_epsilon
from fedmia.privacy.mechanism import MIN_NOISE, Adjacency, Mechanism
from fedmia.privacy.sensitivity import compute_gaussian_mu

_RELATIVE_TOLERANCE = 0.002
_MAX_ITERATIONS = 60

# All client sizes share one budget.
_get_sigma_gaussian = lru_cache(get_sigma_gaussian)


def calibrate_noise_multiplier(
    mechanism: Mechanism, *, epsilon: float, delta: float, adjacency: Adjacency = "replace_one"
) -> Mechanism:
    """Return `mechanism` with a noise multiplier whose ε is at most `epsilon`.

    The result is normally within 0.2% of `epsilon`. The search starts from `estimate_epsilon`, so
    it usually needs one accountant call, which matters when all client sizes differ.

    Args:
        mechanism: The sampling rate and step count. Its noise multiplier is ignored.
        epsilon: The budget over all steps. `math.inf` gives a noise multiplier of 0.
        delta: The δ at which ε is computed.
        adjacency: The adjacency relation of the budget.

    Raises:
        ArithmeticError: No evaluated noise multiplier satisfies the budget.
    """
    if epsilon == math.inf:
        return replace(mechanism, noise_multiplier=0.0)
    target_epsilon = epsilon * (1 - _RELATIVE_TOLERANCE / 2)
    noise = max(MIN_NOISE, _estimate_noise_multiplier(mechanism, target_epsilon, delta, adjacency))
    if mechanism.sampling_rate < 1:
        # A narrower interval around `target_epsilon` leaves a margin for the estimate's error.
        refined_noise = _search_noise_multiplier(
            lambda candidate: estimate_epsilon(candidate, delta, adjacency),
            replace(mechanism, noise_multiplier=noise),
            epsilon * (1 - _RELATIVE_TOLERANCE / 4),
            _RELATIVE_TOLERANCE / 2,
        )
        noise = refined_noise or noise
    calibrated_noise = _search_noise_multiplier(
        lambda candidate: compute_epsilon_and_advantage(candidate, delta, adjacency)[0],
        replace(mechanism, noise_multiplier=noise),
        epsilon,
        _RELATIVE_TOLERANCE,
    )
    if calibrated_noise is None:
        raise ArithmeticError(
            f"calibration found no noise_multiplier for epsilon={epsilon:g} at delta={delta:g}. "
            f"Increase epsilon{', bits' if mechanism.discretization else ''} or delta."
        )
    return replace(mechanism, noise_multiplier=calibrated_noise)


def _search_noise_multiplier(
    compute_epsilon: Callable[[Mechanism], float],
    mechanism: Mechanism,
    epsilon: float,
    relative_tolerance: float,
) -> float | None:
    """Run a secant search in log-log space, starting at the noise multiplier of `mechanism`.

    Returns:
        The smallest evaluated noise multiplier whose ε is at most `epsilon`, or None.
    """
    target_epsilon = epsilon * (1 - relative_tolerance / 2)
    noise = mechanism.noise_multiplier
    # `lower_noise` exceeds the budget and `upper_noise` satisfies it.
    lower_noise = 0.0
    upper_noise = math.inf
    previous_point: tuple[float, float] | None = None
    for _ in range(_MAX_ITERATIONS):
        actual_epsilon = compute_epsilon(replace(mechanism, noise_multiplier=noise))
        if actual_epsilon <= epsilon:
            upper_noise = noise
        else:
            lower_noise = noise
        has_converged = epsilon * (1 - relative_tolerance) <= actual_epsilon <= epsilon
        if has_converged or upper_noise <= max(MIN_NOISE, lower_noise * (1 + 1e-6)):
            break
        point = (math.log(noise), math.log(min(max(actual_epsilon / target_epsilon, 1e-9), 1e9)))
        noise = max(MIN_NOISE, _compute_secant_step(previous_point, point))
        previous_point = point
        if not lower_noise < noise < upper_noise:
            noise = math.sqrt(lower_noise * upper_noise)
    return upper_noise if upper_noise < math.inf else None


def _estimate_noise_multiplier(
    mechanism: Mechanism, epsilon: float, delta: float, adjacency: Adjacency
) -> float:
    """Apply the CLT for subsampled Gaussians (Bu et al. 2020). Exact at sampling rate 1."""
    mu = compute_gaussian_mu(replace(mechanism, noise_multiplier=1.0), adjacency)
    unsampled_noise = mechanism.sampling_rate * mu * float(_get_sigma_gaussian(epsilon, delta))
    if mechanism.sampling_rate == 1:
        return unsampled_noise
    inverse = math.asinh if adjacency == "replace_one" else math.log1p
    return 1 / math.sqrt(inverse(unsampled_noise**-2))


def _compute_secant_step(
    previous_point: tuple[float, float] | None, point: tuple[float, float]
) -> float:
    """Return the next noise multiplier, at most a factor e from the current one.

    Each point is (log noise multiplier, log of the actual ε over the target ε).
    """
    slope = (
        -1.1
        if previous_point is None
        else (point[1] - previous_point[1]) / (point[0] - previous_point[0])
    )
    step = -point[1] / min(slope, -0.1)
    return math.exp(point[0] + min(max(step, -1), 1))
