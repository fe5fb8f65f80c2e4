"""Chooses the parameters of buffered linear Toeplitz noise. It reads no data."""

from functools import cache

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, softmax

from fedmia.core.arrays import FloatArray
from fedmia.privacy.components import BltCorrelation, ParticipationLimits
from fedmia.privacy.sensitivity import compute_toeplitz_sensitivity


@cache
def optimize_blt(
    buffer_count: int, round_count: int, limits: ParticipationLimits
) -> BltCorrelation:
    """Return the correlation with a locally minimal `compute_prefix_error`."""

    def create_correlation(parameters: FloatArray) -> BltCorrelation:
        # The appended logit keeps the sum of the scales below 1.
        scales = softmax(np.append(parameters[buffer_count:], 0))[:-1]
        return BltCorrelation(tuple(expit(parameters[:buffer_count])), tuple(scales))

    optimum = minimize(
        lambda parameters: np.log(
            compute_prefix_error(create_correlation(parameters), round_count, limits)
        ),
        np.append(np.arange(buffer_count) * 1.5, -1 - np.arange(buffer_count)),
        method="L-BFGS-B",
    )
    correlation = create_correlation(optimum.x)
    # Rounding down keeps the constraints, and hides the optimizer's last digits from cache keys.
    decays, scales = np.floor(np.array([correlation.decays, correlation.scales]) * 1e4) / 1e4
    return BltCorrelation(tuple(decays.tolist()), tuple(scales.tolist()))


def compute_prefix_error(
    correlation: BltCorrelation, round_count: int, limits: ParticipationLimits
) -> float:
    """Return the RMS error of the noisy prefix sums of the updates, at add/remove μ = 1."""
    # The buffers' recurrence is similar to this symmetric matrix.
    roots = np.sqrt(correlation.scales)
    eigenvalues, eigenvectors = np.linalg.eigh(np.diag(correlation.decays) - np.outer(roots, roots))
    powers = eigenvalues ** np.arange(round_count - 1)[:, None]
    impulse_response = np.append(1, -powers @ (roots @ eigenvectors) ** 2)
    variances = np.square(impulse_response.cumsum()).cumsum()
    sensitivity = compute_toeplitz_sensitivity(
        correlation.compute_coefficients(round_count), limits.min_separation, limits.max_rounds
    )
    return float(sensitivity * np.sqrt(variances.mean()))
