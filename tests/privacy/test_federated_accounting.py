"""The accountants of distributed DP, DP-FTRL, adaptive clipping and subject-level DP."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
from dp_accounting import dp_event, get_epsilon_gaussian, pld
from scipy import linalg, special, stats

from fedmia.privacy.accounting import compute_guarantee, create_accountant
from fedmia.privacy.blt_optimization import compute_prefix_error, optimize_blt
from fedmia.privacy.calibration import calibrate_noise_multiplier
from fedmia.privacy.components import (
    AdaptiveClip,
    BandedCorrelation,
    BltCorrelation,
    Discretization,
    NoiseShares,
    ParticipationLimits,
)
from fedmia.privacy.mechanism import Mechanism
from fedmia.privacy.sensitivity import compute_composed_sensitivity, compute_toeplitz_sensitivity
from fedmia.privacy.skellam import compute_skellam_divergences
from fedmia.privacy.subject_accounting import SubjectAccountant

DELTA = 1e-5
BLT = BltCorrelation((0.9, 0.4), (0.2, 0.3))


def make_cohort_mechanism(rounds, separation, noise, **components):
    return Mechanism(
        stage="aggregate",
        clip=1.0,
        noise_multiplier=noise,
        sampling_rate=1.0,
        steps_per_round=1,
        rounds=rounds,
        participation=ParticipationLimits.from_cohorts(10 * separation, 10, rounds),
        **components,
    )


def make_subject_mechanism(row_count, noise=2.0, rate=0.05, steps=200):
    return Mechanism(
        clip=1.0,
        noise_multiplier=noise,
        sampling_rate=rate,
        steps_per_round=steps,
        rows_per_subject=row_count,
    )


def create_toeplitz_matrix(correlation, round_count):
    return np.tril(linalg.toeplitz(correlation.compute_coefficients(round_count)))


def compute_dense_prefix_error(mechanism):
    noise_matrix = linalg.inv(create_toeplitz_matrix(mechanism.correlation, mechanism.rounds))
    mean_variance = np.square(noise_matrix.cumsum(axis=0)).sum() / mechanism.rounds
    return compute_composed_sensitivity(mechanism) * math.sqrt(mean_variance)


@pytest.mark.parametrize(
    ("correlation", "rounds", "separation", "sensitivity", "error"),
    [
        (BandedCorrelation(1), 100, 10, 3.1623, 22.47),
        (BandedCorrelation(10), 100, 10, 4.2324, 9.611),
        (BLT, 100, 10, 4.4442, 10.603),
        (BandedCorrelation(1), 20, 1, math.sqrt(20), 14.49),
        (BandedCorrelation(20), 20, 1, None, 21.24),
    ],
)
def test_matrix_mechanism_values(correlation, rounds, separation, sensitivity, error):
    mechanism = make_cohort_mechanism(rounds, separation, 1.0, correlation=correlation)
    if sensitivity:
        assert compute_composed_sensitivity(mechanism) == pytest.approx(sensitivity, abs=5e-5)
    assert compute_dense_prefix_error(mechanism) == pytest.approx(error, rel=3e-4)


def test_banded_epsilon():
    mechanism = make_cohort_mechanism(100, 10, 10.0, correlation=BandedCorrelation(10))
    guarantee = compute_guarantee(mechanism, DELTA)
    assert guarantee.epsilon_add_remove == pytest.approx(1.6555, abs=3e-4)
    assert guarantee.epsilon == pytest.approx(3.6129, abs=3e-4)


def test_blt_impulse_response():
    response = linalg.inv(create_toeplitz_matrix(BLT, 5))[:, 0]
    assert response == pytest.approx([1, -0.5, -0.05, -0.035, -0.0275])


@pytest.mark.parametrize("correlation", [BandedCorrelation(2), BandedCorrelation(9), BLT])
@pytest.mark.parametrize(("separation", "max_rounds"), [(1, 3), (2, 5), (3, 2), (4, 3), (12, 1)])
def test_sensitivity_is_the_maximum_over_all_allowed_patterns(correlation, separation, max_rounds):
    matrix = create_toeplitz_matrix(correlation, 9)
    expected = max(
        np.linalg.norm(matrix[:, pattern].sum(axis=1))
        for count in range(1, max_rounds + 1)
        for pattern in itertools.combinations(range(9), count)
        if (np.diff(pattern) >= separation).all()
    )
    assert compute_toeplitz_sensitivity(matrix[:, 0], separation, max_rounds) == pytest.approx(
        expected
    )


@pytest.mark.parametrize("coefficients", [[1, 0.2, 0.5], [1, -0.5]])
def test_coefficients_outside_the_theorem_are_rejected(coefficients):
    with pytest.raises(ValueError, match="non-negative and non-increasing"):
        compute_toeplitz_sensitivity(np.array(coefficients), 1, 2)


@pytest.mark.parametrize(("rounds", "separation"), [(100, 10), (20, 1), (20, 2), (1, 1)])
def test_optimized_blt_is_no_worse_than_fixed_or_independent_noise(rounds, separation):
    mechanism = make_cohort_mechanism(rounds, separation, 1.0)
    optimum = optimize_blt(3, rounds, mechanism.participation)
    errors = [
        compute_dense_prefix_error(replace(mechanism, correlation=correlation))
        for correlation in (optimum, BLT, BandedCorrelation(1))
    ]
    assert compute_prefix_error(optimum, rounds, mechanism.participation) == pytest.approx(
        errors[0]
    )
    assert errors[0] <= 1.001 * min(errors[1:])


@pytest.mark.parametrize(
    ("dropouts", "colluders", "expected"),
    [
        (0, 0, {"model": 3.8486, "server": 3.8486, "participant": 4.0892}),
        (1, 0, {"service": 4.0892, "server": 4.0892}),
        (0, 5, {"model": 3.8486, "server": 5.7595, "participant": 5.7595}),
        (1, 4, {"model": 4.0892, "server": 5.7595}),
        (0, 9, {"model": 3.8486, "server": 15.456, "participant": 15.456}),
        (9, 0, {"model": 15.456, "participant": 15.456}),
    ],
)
def test_distributed_epsilon_counts_only_unknown_shares(dropouts, colluders, expected):
    shares = NoiseShares(dropout_count=dropouts, colluder_count=colluders)
    guarantee = compute_guarantee(make_cohort_mechanism(20, 1, 5.0, shares=shares), DELTA)
    actual = {name: guarantee.select_observer(name).epsilon_add_remove for name in expected}
    assert actual == pytest.approx(expected, rel=5e-5)
    mu = 2 * math.sqrt(20) / 5 / math.sqrt(max(1, 10 - dropouts - max(1, colluders)) / 10)
    assert guarantee.epsilon == pytest.approx(get_epsilon_gaussian(1 / mu, DELTA), rel=1e-4)


def test_skellam_divergence_value():
    [divergence] = compute_skellam_divergences(np.array([8.0]), 1e4, 100, 1000)
    assert divergence == pytest.approx(4.00039, abs=5e-6)


@pytest.mark.parametrize(("variance", "shift"), [(4, 1), (20, 3), (200, 5)])
def test_skellam_bound_is_above_the_exact_divergence(variance, shift):
    values = np.arange(-150, 150)
    logs, shifted_logs = (
        np.log(special.ive(np.abs(values - offset), variance)) for offset in (0, shift)
    )
    orders = np.array([2.0, 3, 5])
    exact = [special.logsumexp(a * shifted_logs + (1 - a) * logs) / (a - 1) for a in orders]
    assert (exact <= compute_skellam_divergences(orders, variance, shift, shift)).all()


def test_discrete_epsilon_falls_towards_the_gaussian_one_with_more_bits():
    mechanism = make_cohort_mechanism(20, 1, 5.0, shares=NoiseShares())
    epsilons = [
        compute_guarantee(
            replace(mechanism, discretization=Discretization(bits=bits, dimension=4096)), DELTA
        ).epsilon
        for bits in (10, 12, 16, 32)
    ]
    gaussian_epsilon = compute_guarantee(mechanism, DELTA).epsilon
    assert epsilons == sorted(epsilons, reverse=True)
    assert gaussian_epsilon < epsilons[-1] < 1.1 * gaussian_epsilon < epsilons[0] / 2


@pytest.mark.parametrize(("noise", "minimum"), [(1, 5), (1, 0.2), (30, 0.5)])
def test_both_adaptive_queries_compose_to_the_accounted_noise(noise, minimum):
    mechanism = replace(
        make_subject_mechanism(None, noise), adaptive_clip=AdaptiveClip(min_count_deviation=minimum)
    )
    mu = math.hypot(mechanism.clip / mechanism.noise_deviation, 0.5 / mechanism.count_deviation)
    assert mu == pytest.approx(1 / noise)
    expected_ratio = 1.00504 if minimum == 5 else 1.15470
    assert mechanism.noise_deviation / noise == pytest.approx(expected_ratio, abs=5e-6)


def test_adaptive_clip_first_passes_equal_norms_in_round_47():
    adaptive_clip = AdaptiveClip(min_count_deviation=0)
    clips = [np.array(0.1)]
    while clips[-1] < 10:
        clips.append(adaptive_clip.compute_next_clips(clips[-1], np.array(-0.5 * 8), 8))
    assert len(clips) - 1 == 47


@pytest.mark.parametrize(
    ("row_count", "add_remove", "advantage", "replace_one"),
    [
        (1, 1.561, 0.148, 2.95),
        (2, 3.407, 0.289, 6.55),
        (4, 7.671, 0.539, 15.2),
        (8, 18.23, 0.854, 0),
    ],
)
def test_subject_level_values(row_count, add_remove, advantage, replace_one):
    mechanism = make_subject_mechanism(row_count)
    guarantee = compute_guarantee(mechanism, DELTA)
    assert guarantee.epsilon_add_remove == pytest.approx(add_remove, rel=1e-3)
    assert create_accountant(mechanism, "add_remove").get_delta(0) == pytest.approx(
        advantage, abs=1e-3
    )
    if replace_one:
        assert guarantee.epsilon == pytest.approx(replace_one, rel=1e-3)


@pytest.mark.parametrize("adjacency", ["replace_one", "add_remove"])
@pytest.mark.parametrize(
    ("noise", "rate", "steps"), [(0.3, 0.5, 3), (0.7, 0.01, 5000), (50, 0.9, 100), (0.05, 0.1, 1)]
)
def test_subject_accountant_matches_the_library_for_one_row(noise, rate, steps, adjacency):
    mechanism = make_subject_mechanism(1, noise, rate, steps)
    expected = create_accountant(mechanism, adjacency)
    actual = SubjectAccountant(mechanism, adjacency)
    assert actual.get_epsilon(DELTA) == pytest.approx(expected.get_epsilon(DELTA), rel=2e-3)
    assert actual.get_delta(0) == pytest.approx(expected.get_delta(0), rel=2e-3)


def test_subject_accountant_matches_the_librarys_mixture():
    weights = stats.binom.pmf(range(4), 3, 0.3).tolist()
    event = dp_event.MixtureOfGaussiansDpEvent(3.0, list(range(4)), weights)
    expected = pld.PLDAccountant(value_discretization_interval=0.02).compose(event, 10)
    actual = create_accountant(make_subject_mechanism(3, 3.0, 0.3, 10), "add_remove")
    assert actual.get_epsilon(DELTA) == pytest.approx(expected.get_epsilon(DELTA), rel=2e-3)


@pytest.mark.parametrize("seed", range(5))
def test_no_pair_of_subjects_exceeds_the_replace_one_profile(seed):
    """Integrate one step for random scalar gradients of two subjects, and for the worst case."""
    rng = np.random.default_rng(seed)
    noise, rate = rng.uniform([0.5, 0.05], [2, 0.9])
    accountant = create_accountant(make_subject_mechanism(3, noise, rate, 1), "replace_one")
    outputs, spacing = np.linspace(-25, 25, 20_001, retstep=True)
    masks = np.array(list(itertools.product([0, 1], repeat=3)))
    weights = np.where(masks, rate, 1 - rate).prod(axis=1)

    def integrate_delta(gradient_pair, epsilon):
        first, second = (
            stats.norm.pdf(outputs[:, None], masks @ gradients, noise) @ weights
            for gradients in gradient_pair
        )
        return (first - math.exp(epsilon) * second).clip(0).sum() * spacing

    for epsilon in (0, 1, 3):
        bound = accountant.get_delta(epsilon)
        assert integrate_delta(rng.uniform(-1, 1, (2, 3)), epsilon) <= bound
        assert -1e-7 <= bound - integrate_delta([[1] * 3, [-1] * 3], epsilon) <= 1e-4


@pytest.mark.parametrize(
    ("mechanism", "mu"),
    [
        (make_subject_mechanism(3, 12.0, 1.0, 4), 1.0),
        (Mechanism(noise_multiplier=20, sampling_rate=1, steps_per_round=25, sensitivity=2), 0.5),
    ],
)
def test_unsampled_mechanisms_are_one_gaussian(mechanism, mu):
    guarantee = compute_guarantee(mechanism, DELTA)
    assert guarantee.epsilon == pytest.approx(get_epsilon_gaussian(1 / mu, DELTA), rel=1e-4)
    assert guarantee.advantage == pytest.approx(2 * stats.norm.cdf(mu / 2) - 1, rel=1e-4)
    assert (guarantee.epsilon == guarantee.epsilon_add_remove) == bool(mechanism.sensitivity)


@pytest.mark.parametrize("epsilon", [0.1, 8, 1000])
@pytest.mark.parametrize(
    "mechanism",
    [
        make_subject_mechanism(7),
        make_cohort_mechanism(30, 4, 1.0, correlation=BLT),
        make_cohort_mechanism(30, 2, 1.0, shares=NoiseShares(dropout_count=2, colluder_count=3)),
        make_cohort_mechanism(
            30, 1, 1.0, shares=NoiseShares(), discretization=Discretization(bits=20, dimension=512)
        ),
    ],
)
def test_calibration_meets_the_budget_for_the_weakest_observer(mechanism, epsilon):
    calibrated = calibrate_noise_multiplier(mechanism, epsilon=epsilon, delta=DELTA)
    guarantee = compute_guarantee(calibrated, DELTA)
    assert 0.998 * epsilon <= guarantee.epsilon <= epsilon
    assert all(item.epsilon < guarantee.epsilon for item in guarantee.observer_guarantees)
