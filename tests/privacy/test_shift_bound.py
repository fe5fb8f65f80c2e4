"""The shift bound and its inverse, against closed forms and simulated optimal attackers."""

import math

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from scipy import stats
from scipy.optimize import linprog

from fedmia import InputError, compute_bounds
from fedmia.privacy.mechanism import Mechanism
from fedmia.privacy.profile import compute_privacy_profile

DP_SGD = {"noise_multiplier": 5.3, "sampling_rate": 0.02, "steps": 5000}
WEIGHTS = [
    ([0.5, 0.5], [0.5, 0.5]),
    ([0.6, 0.4], [0.4, 0.6]),
    ([0.8, 0.2], [0.5, 0.5]),
    ([0.5, 0.3, 0.2], [0.2, 0.3, 0.5]),
    ([0.9, 0.1], [0.1, 0.9]),
]
epsilons = st.floats(1e-3, 800)
shifts = st.floats(0, 1)
distributions = (
    st.lists(st.integers(0, 20), min_size=4, max_size=4)
    .filter(any)
    .map(lambda counts: np.array(counts) / sum(counts))
)


def compute_bound(weights, **arguments):
    bounds = compute_bounds(member_weights=weights[0], non_member_weights=weights[1], **arguments)
    return bounds["bound_shift"]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"epsilon": 0.5}, [0.2449, 0.2449, 0.3092, 0.3735, 0.8]),
        ({"epsilon": 1}, [0.4621, 0.4621, 0.4621, 0.4621, 0.8]),
        (DP_SGD, [0.211, 0.266, 0.337, 0.369, 0.8]),
    ],
)
def test_known_values(arguments, expected):
    actual = [compute_bound(weights, **arguments) for weights in WEIGHTS]
    assert actual == pytest.approx(expected, abs=0.001)


@given(epsilons, st.floats(0, 0.5))
def test_the_bound_goes_from_the_tight_bound_to_one(epsilon, delta):
    bounds = compute_bounds(epsilon, delta, shift=0)
    assert bounds["bound_shift"] == pytest.approx(bounds["bound_tight"], abs=1e-12)
    assert compute_bounds(epsilon, delta, shift=1)["bound_shift"] == 1


@given(epsilons, epsilons, shifts, shifts)
@example(1.0, 1.0, 1e-11, 0.0)
def test_the_bound_is_monotone(first_epsilon, second_epsilon, first_shift, second_shift):
    low, high = (
        compute_bounds(
            select(first_epsilon, second_epsilon), shift=select(first_shift, second_shift)
        )
        for select in (min, max)
    )
    for key in ("bound_shift", "bound_shift_any_weights"):
        assert low["shift"] <= low[key] <= high[key] + 1e-12


def test_the_bound_of_dp_sgd_is_monotone_from_the_mechanism_bound_to_one():
    results = [
        [
            compute_bounds(epsilon, sampling_rate=0.25, steps=40, shift=shift)
            for shift in np.linspace(0, 1, 21)
        ]
        for epsilon in (0.1, 0.5, 2, 8)
    ]
    bounds = np.array([[result["bound_shift"] for result in row] for row in results])
    assert bounds[:, 0] == pytest.approx([row[0]["bound_mechanism"] for row in results], abs=1e-12)
    assert (bounds[:, -1] == 1).all()
    assert (np.diff(bounds, axis=0) > -1e-12).all()
    assert (np.diff(bounds, axis=1) > 0).all()


@given(distributions, distributions, st.floats(0.01, 5), st.floats(0, 0.2))
def test_the_bound_is_the_optimum_over_all_dp_tests(
    member_weights, non_member_weights, epsilon, delta
):
    """Maximize π · TPR − π' · FPR in each group, subject to the two inequalities of (ε, δ)-DP."""
    ratio = math.exp(epsilon)
    optimum = -sum(
        linprog(
            [-weight, other_weight],
            [[1, -ratio], [ratio, -1]],
            [delta, ratio - 1 + delta],
            bounds=(0, 1),
        ).fun
        for weight, other_weight in zip(member_weights, non_member_weights, strict=True)
    )
    weights = member_weights, non_member_weights
    assert compute_bound(weights, epsilon=epsilon, delta=delta) == pytest.approx(optimum, abs=1e-7)
    shift = min(1, abs(member_weights - non_member_weights).sum() / 2)
    assert optimum <= compute_bounds(epsilon, delta, shift=shift)["bound_shift_any_weights"] + 1e-7


@pytest.mark.parametrize("noise_multiplier", [0.3, 1, 4, 80])
def test_the_profile_is_just_above_the_gaussian_closed_form(noise_multiplier):
    mechanism = Mechanism(noise_multiplier=noise_multiplier, sampling_rate=1, steps_per_round=1)
    x = np.append(0, np.geomspace(1e-6, 16, 999))
    mu = 2 / noise_multiplier
    expected = stats.norm.cdf(mu / 2 - x / mu) - np.exp(x) * stats.norm.cdf(-mu / 2 - x / mu)
    excess = compute_privacy_profile(mechanism)(x) - expected
    assert excess.min() > -1e-12
    assert (excess * np.exp(-x)).max() < 2e-4


@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("mechanism", ["randomized_response", "gaussian"])
def test_the_optimal_attacker_attains_the_bound(mechanism, weights):
    """The mechanism releases whether the target (+1) or its replacement (−1) was trained on."""
    rng = np.random.default_rng(0)
    sample_count = 200_000
    prior_log_ratios = np.log(np.divide(*weights))
    rates = []
    for sign, group_weights in zip((1, -1), weights, strict=True):
        groups = rng.choice(len(group_weights), sample_count, p=group_weights)
        if mechanism == "gaussian":
            log_ratios = 2 * rng.normal(sign, 2.5, sample_count) / 2.5**2
        else:
            is_truthful = rng.random(sample_count) < 1 / (1 + math.exp(-0.7))
            log_ratios = 0.7 * np.where(is_truthful, sign, -sign)
        rates.append(np.mean(log_ratios + prior_log_ratios[groups] > 0))
    arguments = {"epsilon": 0.7, "delta": 0}
    if mechanism == "gaussian":
        arguments = {"noise_multiplier": 2.5, "sampling_rate": 1, "steps": 1}
    standard_error = math.sqrt(sum(rate * (1 - rate) for rate in rates) / sample_count)
    assert rates[0] - rates[1] == pytest.approx(
        compute_bound(weights, **arguments), abs=3.5 * standard_error
    )


@given(shifts, st.floats(0, 0.99))
def test_the_inverse_is_the_largest_epsilon_that_meets_the_target(shift, target):
    result = compute_bounds(max_advantage=target, shift=shift)
    for suffix in ("", "_any_weights"):
        epsilon = result[f"max_epsilon{suffix}"]
        key = f"bound_shift{suffix}"
        assert compute_bounds((epsilon or 0) + 1e-6, shift=shift)[key] > target
        assert epsilon is None or compute_bounds(epsilon, shift=shift)[key] <= target


def test_the_inverse_for_dp_sgd_meets_the_target():
    arguments = {"sampling_rate": 0.25, "steps": 40, "shift": 0.3}
    result = compute_bounds(max_advantage=0.4, **arguments)
    for suffix in ("", "_any_weights"):
        bounds = compute_bounds(result[f"max_epsilon{suffix}"], **arguments)
        assert 0.399 < bounds[f"bound_shift{suffix}"] <= 0.4
    assert compute_bounds(max_advantage=0.3, **arguments)["max_epsilon"] is None


def test_named_weights_are_matched_by_name():
    weights = {"a": 0.5, "b": 0.5}, {"c": 0.25, "b": 0.5, "a": 0.25}
    expected = compute_bound(([0.5, 0.5, 0], [0.25, 0.5, 0.25]), epsilon=1)
    assert compute_bound(weights, epsilon=1) == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"epsilon": None}, "exactly one of"),
        ({"max_advantage": 0.1}, "exactly one of"),
        ({"epsilon": None, "max_advantage": 0.1}, "max_advantage: requires shift"),
        ({"epsilon": None, "max_advantage": 1, "shift": 0}, "max_advantage: must be"),
        ({"epsilon": None, "noise_multiplier": 1}, "requires sampling_rate and steps"),
        ({"shift": 1.1}, "shift: must be from 0 to 1"),
        ({"shift": math.nan}, "shift: must be from 0 to 1"),
        ({"member_weights": [1]}, "set both"),
        ({"shift": 0, "member_weights": [1], "non_member_weights": [1]}, "not both"),
        ({"member_weights": [0.5, 0.6], "non_member_weights": [0, 1]}, "^member_weights: .* 1.1"),
        ({"member_weights": [0, 1], "non_member_weights": [-1, 2]}, "^non_member_weights: .* -1"),
        ({"member_weights": [1], "non_member_weights": [0, 1]}, "same length"),
        ({"member_weights": {"a": 1}, "non_member_weights": [1]}, "both or in neither"),
    ],
)
def test_invalid_arguments_are_rejected_by_name(arguments, message):
    with pytest.raises(InputError, match=message):
        compute_bounds(**{"epsilon": 1, **arguments})
