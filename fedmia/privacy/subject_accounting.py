"""Accounting of DP-SGD for a subject with several rows (Charles et al. 2024).

A subject with k rows puts Binomial(k, q) clipped gradients into a batch. The worst case of one step
is a mixture of Gaussians at 0, 1, ..., k against one at 0, −1, ..., −k under replace-one, and
against a single Gaussian under add/remove (Schuchardt et al. 2024). dp_accounting has only the
second pair, and takes seconds for it, so both are discretized here and composed by the library.
"""

import math

import numpy as np
from dp_accounting.pld.pld_pmf import DensePLDPmf
from dp_accounting.pld.privacy_loss_distribution import PrivacyLossDistribution
from scipy.special import ndtr
from scipy.stats import binom

from fedmia.core.arrays import FloatArray
from fedmia.privacy.mechanism import Adjacency, Mechanism

_OUTPUT_COUNT = 8000
# Each component of a mixture loses at most twice this mass to truncation.
_TRUNCATED_MASS = 1e-28


class SubjectAccountant:
    """The (ε, δ) curve of a mechanism with `rows_per_subject` and a sampling rate below 1."""

    def __init__(self, mechanism: Mechanism, adjacency: Adjacency) -> None:
        pairs = [(True, True)] if adjacency == "replace_one" else [(True, False), (False, True)]
        tables = [
            tabulate_step_losses(mechanism, first_has_subject=first, second_has_subject=second)
            for first, second in pairs
        ]
        losses, masses = tables[0]
        deviation = math.sqrt(masses @ (losses - masses @ losses) ** 2)
        spacing = max(deviation / 30, *(float(np.ptp(table[0])) / 10_000 for table in tables))
        infinity_mass = 2 * _TRUNCATED_MASS * ((mechanism.rows_per_subject or 1) + 1)
        pmfs = [_round_to_grid(*table, spacing, infinity_mass) for table in tables]
        self._distribution = PrivacyLossDistribution(*pmfs).self_compose(mechanism.steps)

    def get_epsilon(self, delta: float) -> float:
        """Return an upper bound on ε at `delta`."""
        return float(self._distribution.get_epsilon_for_delta(delta))

    def get_delta(self, epsilon: float) -> float:
        """Return an upper bound on δ at `epsilon`."""
        return float(self._distribution.get_delta_for_epsilon(epsilon))


def tabulate_step_losses(
    mechanism: Mechanism, *, first_has_subject: bool, second_has_subject: bool
) -> tuple[FloatArray, FloatArray]:
    """Return increasing privacy losses of one step, and their masses under the first dataset.

    The mass between two outputs is divided between their losses so that its probability under both
    datasets is preserved, which never understates δ (Doroshenko et al. 2022).
    """
    noise = mechanism.noise_multiplier
    first_means, first_weights = _create_mixture(mechanism, has_subject=first_has_subject)
    second_means, second_weights = _create_mixture(mechanism, has_subject=second_has_subject)
    margins = noise * np.sqrt(2 * np.log(first_weights / _TRUNCATED_MASS))
    outputs = np.linspace(min(first_means - margins), max(first_means + margins), _OUTPUT_COUNT)
    first_logs, first_masses = _evaluate_mixture(outputs, first_means, first_weights, noise)
    second_logs, second_masses = _evaluate_mixture(outputs, -second_means, second_weights, noise)
    losses = np.maximum.accumulate(first_logs - second_logs)
    with np.errstate(divide="ignore"):
        # An underflowed mass counts as 0, which moves the whole interval to its higher loss.
        log_masses = np.log(np.where(second_masses > 1e-300, second_masses, 0))
    excesses = first_masses - np.exp(log_masses + losses[:-1])
    upper_masses = (excesses / -np.expm1(-np.diff(losses).clip(min=1e-300))).clip(0, first_masses)
    return losses, np.append(first_masses - upper_masses, 0) + np.append(0, upper_masses)


def _create_mixture(mechanism: Mechanism, *, has_subject: bool) -> tuple[FloatArray, FloatArray]:
    """Return the possible numbers of the subject's rows in a batch, and their probabilities."""
    row_count = (mechanism.rows_per_subject or 1) if has_subject else 0
    counts = np.arange(row_count + 1.0)
    weights = binom.pmf(counts, row_count, mechanism.sampling_rate)
    return counts[weights > _TRUNCATED_MASS], weights[weights > _TRUNCATED_MASS]


def _evaluate_mixture(
    outputs: FloatArray, means: FloatArray, weights: FloatArray, noise: float
) -> tuple[FloatArray, FloatArray]:
    """Return the log density over that of N(0, noise²), and the mass between adjacent outputs."""
    exponents = (
        np.log(weights)[:, None] + means[:, None] * (outputs - means[:, None] / 2) / noise**2
    )
    z_scores = (outputs - means[:, None]) / noise
    # The smaller tail keeps the differences accurate far from the mean.
    signed_tails = np.where(z_scores > 0, -1, 1) * ndtr(-np.abs(z_scores))
    masses = np.diff(signed_tails, axis=1) + np.diff(z_scores > 0, axis=1)
    return np.asarray(np.logaddexp.reduce(exponents, axis=0)), weights @ masses


def _round_to_grid(
    losses: FloatArray, masses: FloatArray, spacing: float, infinity_mass: float
) -> DensePLDPmf:
    """Divide each mass between two multiples of `spacing`, preserving both probabilities."""
    lower_indices, remainders = np.divmod(losses, spacing)
    upper_masses = masses * np.expm1(-remainders) / math.expm1(-spacing)
    first_index = int(lower_indices[0])
    indices = np.append(lower_indices, lower_indices + 1).astype(np.int64) - first_index
    probabilities = np.bincount(indices, np.append(masses - upper_masses, upper_masses))
    return DensePLDPmf(
        spacing, first_index, probabilities, infinity_mass, pessimistic_estimate=True
    )
