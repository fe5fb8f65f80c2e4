"""Accounting and calibration match closed forms, Opacus and simulation."""

import math

import numpy as np
import pytest
import scipy.special
import scipy.stats
from opacus.accountants import PRVAccountant
from scipy.optimize import brentq
from scipy.stats import norm

from fedmia.privacy import accounting, bounds
from fedmia.privacy.accounting import (
    compute_epsilon_and_advantage,
    compute_guarantee,
    create_accountant,
)
from fedmia.privacy.calibration import calibrate_noise_multiplier
from fedmia.privacy.estimate import estimate_epsilon
from fedmia.privacy.mechanism import Mechanism


def create_mechanism(noise, rate, steps, rounds=1):
    return Mechanism(
        clip=1, noise_multiplier=noise, sampling_rate=rate, steps_per_round=steps, rounds=rounds
    )


def compute_exact_epsilon(mu, delta):
    """The closed form for two unit Gaussians that lie `mu` apart."""

    def compute_excess_delta(epsilon):
        return (
            norm.cdf(mu / 2 - epsilon / mu)
            - math.exp(epsilon + norm.logcdf(-mu / 2 - epsilon / mu))
            - delta
        )

    return brentq(compute_excess_delta, 0, 1e6)


@pytest.mark.parametrize(
    ("noise", "rate", "steps", "add_remove", "replace_one", "advantage"),
    [
        (1.0, 0.02, 500, 2.7735, 4.2137, 0.3627),
        (5.3, 0.02, 5000, 1.0098, 2.1432, 0.2104),
        (4.0, 1, 20, 4.9833, 11.4800, 0.7364),
    ],
)
def test_known_values(noise, rate, steps, add_remove, replace_one, advantage):
    guarantee = compute_guarantee(create_mechanism(noise, rate, steps), 1e-5)
    assert guarantee.epsilon_add_remove == pytest.approx(add_remove, abs=1e-3)
    assert guarantee.epsilon == pytest.approx(replace_one, abs=1e-3)
    assert guarantee.advantage == pytest.approx(advantage, abs=1e-4)


def test_epsilon_composes_over_rounds():
    guarantee = compute_guarantee(create_mechanism(5, 1, steps=1, rounds=25), 1e-5)
    assert guarantee.epsilon_add_remove == pytest.approx(4.377, abs=1e-3)


@pytest.mark.parametrize("mu", [0.002, 0.1, 1, 10, 33, 34, 34.5, 35, 45, 130])
def test_full_batches_match_the_closed_form(mu):
    """From 33 to 35, ε passes the point where e^−ε underflows."""
    guarantee = compute_guarantee(create_mechanism(2 * math.sqrt(9) / mu, 1, 9), 1e-5)
    expected = compute_exact_epsilon(mu, 1e-5)
    assert expected * (1 - 1e-9) <= guarantee.epsilon <= expected * 1.001
    assert guarantee.advantage == pytest.approx(2 * norm.cdf(mu / 2) - 1, rel=1e-4)


def test_add_remove_matches_opacus():
    oracle = PRVAccountant()
    oracle.history = [(1.3, 0.07, 300)]
    actual = compute_guarantee(create_mechanism(1.3, 0.07, 30, rounds=10), 1e-5).epsilon_add_remove
    assert actual == pytest.approx(oracle.get_epsilon(1e-5), abs=0.02)


def test_mechanism_bound_equals_the_optimal_attack_advantage():
    """Simulates the likelihood-ratio test between a record with gradient +1 and one with −1."""
    noise = 1.5
    rate = 0.2
    steps = 10
    rng = np.random.default_rng(0)
    sums = (rng.random((200_000, steps)) < rate) + noise * rng.normal(size=(200_000, steps))

    def compute_log_likelihood(sign):
        return np.log((1 - rate) + rate * np.exp((2 * sign * sums - 1) / (2 * noise**2))).sum(1)

    advantage = 2 * np.mean(compute_log_likelihood(1) > compute_log_likelihood(-1)) - 1
    assert compute_guarantee(create_mechanism(noise, rate, steps), 1e-5).advantage == pytest.approx(
        advantage, abs=0.007
    )


@pytest.mark.parametrize(("epsilon", "advantage"), [(0.1, 0.013), (1, 0.107)])
def test_mechanism_bound_at_a_budget(epsilon, advantage):
    guarantee = compute_guarantee(
        calibrate_noise_multiplier(create_mechanism(0, 0.02, 5000), epsilon=epsilon, delta=1e-5),
        1e-5,
    )
    assert guarantee.advantage == pytest.approx(advantage, abs=1e-3)


@pytest.mark.parametrize("epsilon", [0.001, 0.01, 1, 50, 1000, 10_000])
@pytest.mark.parametrize(("rate", "steps"), [(0.02, 5000), (0.25, 40), (1, 1), (0.003, 200)])
def test_calibrated_epsilon_is_within_one_percent_below_the_budget(epsilon, rate, steps):
    guarantee = compute_guarantee(
        calibrate_noise_multiplier(create_mechanism(0, rate, steps), epsilon=epsilon, delta=1e-5),
        1e-5,
    )
    assert 0.99 * epsilon <= guarantee.epsilon <= epsilon
    assert guarantee.advantage <= bounds.compute_tight_bound(guarantee.epsilon, 1e-5) + 1e-9


@pytest.mark.parametrize("delta", [1e-10, 0.01, 0.9])
def test_calibration_at_any_delta(delta):
    guarantee = compute_guarantee(
        calibrate_noise_multiplier(create_mechanism(0, 0.1, 100), epsilon=1, delta=delta), delta
    )
    assert 0.99 <= guarantee.epsilon <= 1


def test_calibration_to_an_add_remove_budget():
    calibrated = calibrate_noise_multiplier(
        create_mechanism(0, 0.02, 500), epsilon=2.7735, delta=1e-5, adjacency="add_remove"
    )
    assert calibrated.noise_multiplier == pytest.approx(1, abs=0.002)


def test_an_infinite_budget_clips_without_noise():
    calibrated = calibrate_noise_multiplier(
        create_mechanism(3, 0.1, 10), epsilon=math.inf, delta=1e-5
    )
    assert (calibrated.clip, calibrated.noise_multiplier) == (1, 0)
    assert compute_guarantee(calibrated, 1e-5).epsilon == math.inf


@pytest.mark.parametrize("adjacency", ["replace_one", "add_remove"])
@pytest.mark.parametrize(
    ("noise", "rate", "steps"), [(0.8, 0.01, 200), (8, 0.15, 200), (2, 0.5, 3)]
)
def test_the_estimate_of_epsilon_matches_the_accountant(noise, rate, steps, adjacency):
    mechanism = create_mechanism(noise, rate, steps)
    expected, _ = compute_epsilon_and_advantage(mechanism, 1e-5, adjacency)
    assert estimate_epsilon(mechanism, 1e-5, adjacency) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("member_count", [40, 300, 2000])
def test_calibration_calls_the_accountant_once(member_count):
    compute_epsilon_and_advantage.cache_clear()
    base_mechanism = create_mechanism(0, 32 / member_count, 200)
    mechanism = calibrate_noise_multiplier(base_mechanism, epsilon=2, delta=1e-5)
    assert compute_epsilon_and_advantage.cache_info().misses == 1
    assert 0.998 * 2 <= compute_guarantee(mechanism, 1e-5).epsilon <= 2


@pytest.mark.parametrize("estimate", [0.0, 0.5, math.inf])
def test_a_wrong_estimate_does_not_change_the_calibrated_epsilon(estimate, monkeypatch):
    monkeypatch.setattr("fedmia.privacy.calibration.estimate_epsilon", lambda *_: estimate)
    mechanism = calibrate_noise_multiplier(create_mechanism(0, 0.5, 4), epsilon=2, delta=1e-5)
    assert 0.998 * 2 <= compute_guarantee(mechanism, 1e-5).epsilon <= 2


@pytest.mark.parametrize("adjacency", ["replace_one", "add_remove"])
@pytest.mark.parametrize(
    ("noise", "rate", "steps"), [(0.05, 0.2, 30), (1, 0.02, 500), (900, 0.5, 9)]
)
def test_the_accountant_is_identical_with_scipys_logsumexp(
    noise, rate, steps, adjacency, monkeypatch
):
    mechanism = create_mechanism(noise, rate, steps)
    actual = create_accountant(mechanism, adjacency)
    monkeypatch.setattr(accounting, "_compute_logsumexp", scipy.special.logsumexp)
    expected = create_accountant(mechanism, adjacency)
    for epsilon in (0, 0.01, 3, 1000):
        assert actual.get_delta(epsilon) == expected.get_delta(epsilon)


@pytest.mark.parametrize("noise", [60.18, 60.3, 60.54, 61])
def test_rounding_over_many_steps_does_not_understate_epsilon(noise):
    """Each step's loss is small and symmetric, so the composition is nearly Gaussian."""
    steps = 10**5
    mechanism = create_mechanism(noise, 10 / math.sqrt(steps), steps)
    epsilon, _ = compute_epsilon_and_advantage(mechanism, 1e-10, "replace_one")
    assert 1 <= epsilon / compute_exact_epsilon(20 / noise, 1e-10) <= 1.001


@pytest.mark.parametrize("steps", [1001, 10**6])
@pytest.mark.parametrize("probability", [1 / 1024, 1 / 2, 1023 / 1024])
def test_the_convolution_power_has_binomial_tails(probability, steps):
    first_index, entries = accounting._compute_convolution_power(
        np.array([1 - probability, probability]), steps, 1e-15
    )
    threshold = int(scipy.stats.binom.isf(1e-10, steps, probability))
    assert entries[threshold - first_index :].sum() == pytest.approx(
        scipy.stats.binom.sf(threshold - 1, steps, probability), rel=1e-12, abs=1e-13
    )


@pytest.mark.parametrize(("noise", "rate"), [(30, 1e-9), (1e6, 1e-6), (1e6, 1e-9)])
def test_a_loss_near_the_rounding_error_gives_a_small_upper_bound(noise, rate):
    guarantee = compute_guarantee(create_mechanism(noise, rate, 10**4), 1e-5)
    assert math.erf(200 * rate / noise / math.sqrt(8)) <= guarantee.advantage <= 1e-7
    assert guarantee.epsilon == 0
