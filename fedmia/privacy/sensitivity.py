"""Reduces all steps of an unsampled mechanism to one Gaussian mechanism."""

import math

import numpy as np

from fedmia.core.arrays import FloatArray
from fedmia.privacy.components import BandedCorrelation
from fedmia.privacy.mechanism import Adjacency, Mechanism


def compute_gaussian_mu(mechanism: Mechanism, adjacency: Adjacency) -> float:
    """Return the L2 sensitivity of all steps over the noise's deviation, ignoring any sampling."""
    sensitivity = mechanism.sensitivity or (2 if adjacency == "replace_one" else 1)
    sensitivity *= (mechanism.rows_per_subject or 1) * compute_composed_sensitivity(mechanism)
    return sensitivity / (mechanism.noise_multiplier * math.sqrt(mechanism.unknown_noise_fraction))


def compute_composed_sensitivity(mechanism: Mechanism) -> float:
    """Return the L2 sensitivity of all steps, if each step's contribution has norm at most 1."""
    limits = mechanism.participation
    if limits is None:
        return math.sqrt(mechanism.steps)
    correlation = mechanism.correlation or BandedCorrelation(1)
    coefficients = correlation.compute_coefficients(mechanism.rounds)
    return compute_toeplitz_sensitivity(coefficients, limits.min_separation, limits.max_rounds)


def compute_toeplitz_sensitivity(
    coefficients: FloatArray, min_separation: int, max_rounds: int
) -> float:
    """Return the maximum norm of C·x over the participation patterns x that the limits allow.

    The earliest pattern attains it (Kalinin and Lampert 2024, Theorem 2).

    Args:
        coefficients: The first column of the lower-triangular Toeplitz matrix C.
        min_separation: The minimum difference between two rounds of one client.
        max_rounds: The maximum number of rounds of one client.

    Raises:
        ValueError: If `coefficients` are negative or increase, which the theorem excludes.
    """
    if (np.diff(coefficients, append=0) > 1e-12).any():
        raise ValueError("the Toeplitz coefficients must be non-negative and non-increasing")
    round_count = len(coefficients)
    # Row i of the sum holds the rounds from i · min_separation on.
    rows = np.pad(coefficients, (0, -round_count % min_separation)).reshape(-1, min_separation)
    sums = rows.cumsum(axis=0)
    sums[max_rounds:] -= sums[:-max_rounds].copy()
    return float(np.linalg.norm(sums.ravel()[:round_count]))
