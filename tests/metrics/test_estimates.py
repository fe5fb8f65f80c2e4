"""Means over trials, selection on earlier trials, and the test of whether a model learned."""

import numpy as np
import pytest
from scipy import stats

from fedmia.metrics.estimates import RunningMeans, estimate_means, select_on_earlier_trials
from fedmia.metrics.sequential import compute_sequential_advantages
from fedmia.metrics.utility import has_learned
from fedmia.tasks.classification import Classification
from fedmia.tasks.utility import RecordsByRole, WeightedRecords


def test_batch_and_running_estimates_equal_scipy():
    values = np.random.default_rng(0).normal(1e6, 1, size=(4, 9))
    values[1, ::2] = values[2, 1:] = values[3] = np.nan
    running_means = RunningMeans(4)
    for trial_values in values.T:
        running_means.add(trial_values)
    for estimates in (estimate_means(values), running_means.compute_estimates()):
        columns = estimates.to_columns("x")
        for index in (0, 1):
            expected = stats.ttest_1samp(values[index], 0, nan_policy="omit").confidence_interval()
            actual = (columns["x_low"][index], columns["x_high"][index])
            assert actual == pytest.approx(expected, abs=1e-6)
        assert columns["x"][2] == values[2, 0]
        assert np.isnan([columns["x_low"][2], columns["x"][3]]).all()


def test_the_additional_trials_give_the_stated_power():
    rng = np.random.default_rng(0)
    pilot = estimate_means(stats.zscore(rng.normal(size=20), ddof=1) + 0.2)
    trial_count = 20 + int(pilot.count_additional_trials(pilot.means))
    p_values = stats.ttest_1samp(rng.normal(0.2, 1, size=(trial_count, 2000)), 0).pvalue
    assert np.mean(p_values < 0.05) == pytest.approx(0.8, abs=0.03)


def test_selection_on_earlier_trials_is_unbiased_and_finds_the_strongest_attack():
    advantages = np.random.default_rng(0).normal(0, 0.03, size=(8, 500, 20))
    assert advantages.mean(axis=-1).max(axis=0).mean() > 0.009
    assert abs(np.nanmean(select_on_earlier_trials(advantages)[0])) < 0.001
    advantages[5] += 0.3
    selected, indices = select_on_earlier_trials(advantages)
    assert np.nanmean(selected) == pytest.approx(0.3, abs=0.001)
    assert set(indices) == {5}


@pytest.mark.parametrize("level_count", [3, 1000])
def test_sequential_advantages_equal_a_search_over_earlier_trials(level_count):
    rng = np.random.default_rng(0)
    members, non_members = rng.integers(level_count, size=(2, 6, 5, 12)).astype(np.float32)
    non_members[:, 2] = np.nan
    expected = np.full((6, 5), np.nan)
    for series in range(6):
        for position, trial in enumerate([0, 1, 3, 4]):

            def count_wins(trials, threshold, series=series):
                sides = (members[series, trials], non_members[series, trials])
                return int((sides[0] >= threshold).sum()) - int((sides[1] >= threshold).sum())

            earlier = [0, 1, 3][:position]
            thresholds = [np.inf, *np.unique(members[series, earlier])[::-1]]
            threshold = max(thresholds, key=lambda value, t=earlier: count_wins(t, value))
            expected[series, trial] = count_wins([trial], threshold) / 12
    actual = compute_sequential_advantages(members, non_members)
    assert actual == pytest.approx(expected, nan_ok=True)


def simulate_learning(rng, signal):
    """Return the verdict and that of an interval over trials alone, for a mean classifier."""
    labels = rng.integers(2, size=200)
    features = rng.normal(size=(200, 5)) + signal * (labels[:, None] - 0.5)
    orders = rng.permuted(np.tile(np.arange(200), (20, 1)), axis=1)
    directions = np.einsum("tr,trf->tf", labels[orders[:, :100]] - 0.5, features[orders[:, :100]])
    rows = orders[:, 100:]
    margins = np.einsum("trf,tf->tr", features[rows], directions).ravel()
    logits = np.column_stack([0 * margins, margins])
    records = WeightedRecords(
        logits, labels[rows].ravel(), np.ones(2000), np.arange(20).repeat(100), 20
    )
    utility = Classification(2).measure_utility(RecordsByRole(records, records, records))
    gain = estimate_means(utility["gain"])
    return has_learned(gain, utility["gain_variance"].mean(), 0.5), has_learned(gain, 0, 0.5)


def test_random_labels_do_not_count_as_learned():
    rng = np.random.default_rng(0)
    rate, uncorrected_rate = np.mean([simulate_learning(rng, 0) for _ in range(200)], axis=0)
    assert rate <= 0.025
    assert uncorrected_rate > 0.1
    assert all(simulate_learning(rng, 0.8)[0] for _ in range(20))
