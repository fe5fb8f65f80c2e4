"""Privacy accounting with privacy loss distributions (PLDs). All results are upper bounds."""

import math
from dataclasses import replace
from functools import lru_cache
from types import SimpleNamespace
from typing import Protocol, cast, get_args
from unittest.mock import patch

import numpy as np
from dp_accounting import GaussianDpEvent, NeighboringRelation, PoissonSampledDpEvent
from dp_accounting.pld import PLDAccountant, common
from scipy import fft
from scipy.optimize import brentq

from fedmia.core.arrays import FloatArray
from fedmia.privacy.mechanism import Adjacency, Guarantee, Mechanism
from fedmia.privacy.observers import Observer
from fedmia.privacy.sensitivity import compute_gaussian_mu
from fedmia.privacy.skellam import SkellamAccountant
from fedmia.privacy.subject_accounting import SubjectAccountant

_RELATIONS = {
    "replace_one": NeighboringRelation.REPLACE_ONE,
    "add_remove": NeighboringRelation.ADD_OR_REMOVE_ONE,
}
_UNDERFLOW_EPSILON = 600
# The library's composition has a rounding error in δ of up to about 3e-16 per step, of either sign.
_MAX_LIBRARY_STEPS = 1000
_DELTA_ROUNDING_MARGIN = 1e-12
_library_self_convolve = common.self_convolve


class Accountant(Protocol):
    """The (ε, δ) curve of all steps of a mechanism, under one adjacency relation."""

    def get_epsilon(self, delta: float, /) -> float:
        """Return an upper bound on ε at `delta`."""

    def get_delta(self, epsilon: float, /) -> float:
        """Return an upper bound on δ at `epsilon`."""


def compute_guarantee(mechanism: Mechanism, delta: float) -> Guarantee:
    """Compute the guarantee of `mechanism` at `delta`, for both relations and every observer."""
    epsilon, advantage = compute_epsilon_and_advantage(mechanism, delta, "replace_one")
    add_remove_epsilon, _ = compute_epsilon_and_advantage(mechanism, delta, "add_remove")
    observers = get_args(Observer) if mechanism.shares and mechanism.observer is None else ()
    observer_guarantees = tuple(
        compute_guarantee(candidate, delta)
        for candidate in (replace(mechanism, observer=observer) for observer in observers)
        if candidate.unknown_noise_fraction > mechanism.unknown_noise_fraction
    )
    return Guarantee(mechanism, epsilon, add_remove_epsilon, delta, advantage, observer_guarantees)


@lru_cache(maxsize=4096)
def compute_epsilon_and_advantage(
    mechanism: Mechanism, delta: float, adjacency: Adjacency
) -> tuple[float, float]:
    """Compose all steps of `mechanism` under `adjacency`.

    Returns:
        ε at `delta`, and the maximum advantage, which is δ at ε = 0. `(inf, 1.0)` without noise.
    """
    if mechanism.noise_multiplier == 0:
        return math.inf, 1.0
    accountant = get_accountant(mechanism, adjacency)
    if mechanism.sampling_rate < 1:  # Unsampled steps are merged without an FFT.
        delta -= _DELTA_ROUNDING_MARGIN
    return _compute_epsilon(accountant, delta), min(1.0, float(accountant.get_delta(0)))


@lru_cache(maxsize=256)
def compute_tpr_limits(mechanism: Mechanism, fprs: tuple[float, ...]) -> FloatArray:
    """Return an upper bound on any attack's TPR at each of `fprs`, under replace-one adjacency.

    The bound is the minimum over a grid of (ε, δ(ε)) guarantees.
    """
    if mechanism.noise_multiplier == 0:
        return np.ones(len(fprs))
    accountant = get_accountant(mechanism, "replace_one")
    epsilons = np.append(0, np.geomspace(1e-3, 30, 60))
    # Given an array, `get_delta` loops over the distribution in Python, which is 6 times slower.
    deltas = np.array([accountant.get_delta(epsilon) for epsilon in epsilons])[:, None]
    exp_epsilons = np.exp(epsilons)[:, None]
    rates = np.array(fprs)
    limits = np.minimum(exp_epsilons * rates + deltas, 1 - (1 - rates - deltas) / exp_epsilons)
    return np.asarray(limits.min(axis=0).clip(max=1))


def create_accountant(mechanism: Mechanism, adjacency: Adjacency) -> Accountant:
    """Return an accountant that has composed all steps of `mechanism`, which must have noise."""
    if mechanism.discretization:
        return SkellamAccountant(mechanism, adjacency)
    # Each composition calls SciPy's `logsumexp` 40 times, whose overhead is a third of its time.
    special = SimpleNamespace(logsumexp=_compute_logsumexp)
    with patch.multiple(common, special=special, self_convolve=_compute_convolution_power):
        if mechanism.sampling_rate == 1:
            mu = compute_gaussian_mu(mechanism, adjacency)
            spacing = compute_gaussian_mu(mechanism, "replace_one") / 200
            accountant = PLDAccountant(_RELATIONS["add_remove"], spacing)
            accountant.compose(GaussianDpEvent(1 / mu))
        elif (mechanism.rows_per_subject or 1) > 1:
            return SubjectAccountant(mechanism, adjacency)
        else:
            event = GaussianDpEvent(mechanism.noise_multiplier)
            accountant = PLDAccountant(_RELATIONS[adjacency], _compute_grid_spacing(mechanism))
            accountant.compose(
                PoissonSampledDpEvent(mechanism.sampling_rate, event), mechanism.steps
            )
    return cast(Accountant, accountant)


def _compute_convolution_power(
    probabilities: FloatArray, steps: int, tail_mass: float = 0
) -> tuple[int, FloatArray]:
    """Replace `common.self_convolve`, with a rounding error that grows as √steps, not as `steps`.

    The power multiplies the error of the Fourier transform φ by `steps`. The relevant values of φ
    are close to 1, so φ − 1 is computed directly, by summation by parts around the mean.

    Returns:
        The index of the first retained entry of the convolution, and the retained entries.
    """
    if steps <= _MAX_LIBRARY_STEPS:
        first_index, entries = _library_self_convolve(probabilities, steps, tail_mass)
        return first_index, entries
    first_index, last_index = common.compute_self_convolve_bounds(probabilities, steps, tail_mass)
    entry_count = last_index - first_index + 1
    size = fft.next_fast_len(max(entry_count, len(probabilities)), real=True)
    mass_excess = math.fsum([*probabilities, -1])
    masses = np.asarray(probabilities) / (1 + mass_excess)
    center = round(masses @ np.arange(len(masses)))
    # P(X > j) for j ≥ center and −P(X ≤ j) for j < center, at the index (j − center) mod size.
    tails = np.zeros(size)
    tails[: len(masses) - center - 1] = masses[:center:-1].cumsum()[::-1]
    tails[size - center :] = -masses[:center].cumsum()
    offsets = np.expm1(-2j * np.pi * fft.rfftfreq(size)) * fft.rfft(tails)
    # NumPy's complex `log1p` is inaccurate near 0.
    with np.errstate(divide="ignore"):
        log_moduli = np.log1p((2 * offsets.real + np.abs(offsets) ** 2).clip(min=-1)) / 2
    moduli = np.exp(steps * (log_moduli + math.log1p(mass_excess)))
    entries = fft.irfft(moduli * np.exp(1j * steps * np.angle(1 + offsets)), size)
    return first_index, np.roll(entries, center * steps - first_index)[:entry_count]


def _compute_logsumexp(exponents: FloatArray, b: FloatArray) -> float:
    """Return log Σ b·e^exponents. dp_accounting's exponents lie within ±20, so none overflows."""
    return float(np.log((b * np.exp(exponents)).sum()))


@lru_cache(maxsize=64)
def get_accountant(mechanism: Mechanism, adjacency: Adjacency) -> Accountant:
    """Return a cached accountant, usually calibration's. Callers must not compose on it."""
    return create_accountant(mechanism, adjacency)


def _compute_epsilon(accountant: Accountant, delta: float) -> float:
    with np.errstate(all="ignore"):
        epsilon = float(accountant.get_epsilon(delta))
    if epsilon < _UNDERFLOW_EPSILON:
        return epsilon
    # `get_epsilon` computes e^−ε, which underflows here, so invert `get_delta` instead.
    upper_bound = float(_UNDERFLOW_EPSILON)
    while accountant.get_delta(upper_bound) > delta:
        upper_bound *= 4
        if upper_bound > 1e15:
            return math.inf
    root = brentq(lambda value: accountant.get_delta(value) - delta, 0, upper_bound, rtol=1e-7)
    return float(root) * (1 + 1e-6)


def _compute_grid_spacing(mechanism: Mechanism) -> float:
    """Return a discretization interval that resolves one sampled step's privacy loss.

    Any interval gives a valid bound, but the default is slow at large ε and loose at small ε.
    """
    sampling_rate = mechanism.sampling_rate
    noise_multiplier = mechanism.noise_multiplier
    deviation = min(
        2 * sampling_rate * math.sqrt(math.sinh(min(noise_multiplier**-2, 50))),
        2 * sampling_rate**0.5 / noise_multiplier,
    )
    exponent = 0.5 / noise_multiplier**2 + 10 / noise_multiplier
    max_loss = float(np.logaddexp(math.log1p(-sampling_rate), math.log(sampling_rate) + exponent))
    # Rounding adds a mass of up to 1e-14 / interval to each step, which composition multiplies.
    # The floor is not a power of 10, because the library rejects a grid point at −sampling_rate.
    return max(deviation / 30, max_loss / 10_000, 2**-43 * mechanism.steps)
