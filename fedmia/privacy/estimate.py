"""A fast approximation of ε that starts calibration. It is not a bound, and is never reported."""

import math

import numpy as np

from fedmia.core.arrays import FloatArray
from fedmia.privacy.mechanism import Adjacency, Mechanism
from fedmia.privacy.subject_accounting import tabulate_step_losses

_OUTPUT_COUNT = 2000
_OUTPUT_RANGE_DEVIATIONS = 8
_WINDOW_DEVIATIONS = 8
_BINS_PER_DEVIATION = 30
_MAX_BIN_COUNT = 2**16


def estimate_epsilon(mechanism: Mechanism, delta: float, adjacency: Adjacency) -> float:
    """Approximate ε at `delta` with one FFT, for a noisy mechanism with a sampling rate below 1."""
    losses, masses = _compute_step_losses(mechanism, adjacency)
    mean = (masses * losses).sum()
    deviation = math.sqrt((masses * (losses - mean) ** 2).sum())
    # The window is centered on the mean, and contains the largest loss of a single step.
    half_width = _WINDOW_DEVIATIONS * deviation * math.sqrt(mechanism.steps) + losses.max() - mean
    bin_count = 2 ** math.ceil(math.log2(2 * half_width / deviation * _BINS_PER_DEVIATION))
    bin_count = min(bin_count, _MAX_BIN_COUNT)
    spacing = 2 * half_width / bin_count
    # Dividing each mass between two bins preserves the mean. The FFT makes the bins circular.
    lower_bins, fractions = np.divmod((losses - mean) / spacing, 1)
    bins = np.append(lower_bins, lower_bins + 1).astype(np.int64) % bin_count
    weights = np.append(masses * (1 - fractions), masses * fractions)
    spectrum = np.fft.rfft(np.bincount(bins, weights, bin_count))
    total_masses = np.fft.fftshift(np.fft.irfft(spectrum**mechanism.steps))
    total_losses = mechanism.steps * mean + spacing * (np.arange(bin_count) - bin_count // 2)
    is_positive = total_losses > 0
    return _compute_epsilon(total_losses[is_positive][::-1], total_masses[is_positive][::-1], delta)


def _compute_step_losses(
    mechanism: Mechanism, adjacency: Adjacency
) -> tuple[FloatArray, FloatArray]:
    """Return the privacy loss and the probability of each output of one step, on a grid."""
    if (mechanism.rows_per_subject or 1) > 1:
        return tabulate_step_losses(
            mechanism, first_has_subject=True, second_has_subject=adjacency == "replace_one"
        )
    rate = mechanism.sampling_rate
    noise = mechanism.noise_multiplier
    margin = _OUTPUT_RANGE_DEVIATIONS * noise
    outputs = np.linspace(-margin, 1 + margin, _OUTPUT_COUNT)

    def compute_log_ratios(contribution: int) -> FloatArray:
        exponents = math.log(rate) + (contribution * outputs - 0.5) / noise**2
        return np.asarray(np.logaddexp(math.log1p(-rate), exponents))

    log_ratios = compute_log_ratios(1)
    densities = np.exp(log_ratios - 0.5 * (outputs / noise) ** 2)
    losses = log_ratios - compute_log_ratios(-1) if adjacency == "replace_one" else log_ratios
    return losses, densities / densities.sum()


def _compute_epsilon(losses: FloatArray, masses: FloatArray, delta: float) -> float:
    """Solve δ = Σ mass · (1 − e^(ε − loss))₊ for ε. `losses` must be in decreasing order."""
    masses = masses.clip(min=1e-300)
    excesses = (masses.cumsum() - delta).clip(min=1e-300)
    # The sum is the maximum over its prefixes, so ε is the maximum of their solutions.
    log_neighbor_masses = np.logaddexp.accumulate(np.log(masses) - losses)
    epsilons = np.log(excesses) - log_neighbor_masses
    return float(epsilons[excesses > 1e-300].max(initial=0))
