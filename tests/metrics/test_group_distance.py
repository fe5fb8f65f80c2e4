"""The estimate of the distance between groups, against distributions whose distance is known."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats
from statsmodels.stats.proportion import confint_proportions_2indep

from fedmia.game.population import Population
from fedmia.metrics.group_distance import _estimate_rate_difference, estimate_group_distances
from tests.support import make_random_table


def make_population(features, groups, labels=None):
    table = make_random_table(len(groups), features.shape[1])
    labels = table.labels if labels is None else labels
    table = replace(table, features=features.astype(np.float32), labels=labels)
    return Population(table, tuple("abcdefghijklmnop"[: groups.max() + 1]), groups)


@pytest.mark.parametrize("difference", ["mean", "spread", "class", "effect"])
def test_the_estimate_is_close_to_the_true_distance(difference):
    rng = np.random.default_rng(0)
    groups = (rng.random(12_000) < 0.3).astype(int)
    features = rng.normal(size=(len(groups), 5))
    labels = rng.integers(2, size=len(groups))
    expected = 2 * stats.norm.cdf(0.5) - 1
    if difference == "mean":
        features[:, 0] += groups
    elif difference == "spread":
        features[:, 0] *= 1 + 2 * groups
        crossing = np.sqrt(9 * np.log(3) / 4)
        expected = 2 * (stats.norm.cdf(crossing) - stats.norm.cdf(crossing / 3))
    elif difference == "class":
        labels = (rng.random(len(groups)) < 0.2 + 0.4 * groups).astype(int)
        expected = 0.4
    else:
        features[:, 0] += (labels == groups) - 0.5
    [row] = estimate_group_distances(make_population(features, groups, labels))
    assert row["distance_estimate"] == pytest.approx(expected, abs=0.025)
    assert row["distance_low"] < expected < row["distance_high"]


@pytest.mark.parametrize("rows_per_subject", [1, 4])
def test_equal_distributions_rarely_get_a_positive_lower_limit(rows_per_subject):
    rng = np.random.default_rng(0)
    subjects = np.repeat(np.arange(120), rows_per_subject)
    false_positive_count = 0
    for _ in range(100):
        population = make_population(rng.normal(size=(120, 12))[subjects], subjects % 2)
        [row] = estimate_group_distances(replace(population, subjects=subjects))
        false_positive_count += row["distance_low"] > 0
    assert false_positive_count <= stats.binom.ppf(0.99, 100, 0.025)


def test_each_group_is_compared_with_the_rest_and_in_pairs():
    groups = np.repeat(np.arange(4), [500, 500, 500, 3])
    features = np.random.default_rng(0).normal(size=(len(groups), 80)) + 2 * (groups == 2)[:, None]
    rows = estimate_group_distances(make_population(features, groups))
    estimates = {row["group"] + row["other_group"]: row["distance_estimate"] for row in rows}
    expected = {"a": 0.5, "b": 0.5, "c": 1, "ab": 0, "ac": 1, "bc": 1}
    assert estimates == pytest.approx(expected, abs=0.12)
    assert estimate_group_distances(make_population(features, 0 * groups)) == []


@pytest.mark.parametrize("counts", [(56, 70, 48, 80), (0, 10, 0, 20), (10, 10, 0, 20)])
def test_the_interval_is_that_of_statsmodels(counts):
    masks = np.arange(counts[1]) < counts[0], np.arange(counts[3]) < counts[2]
    expected = confint_proportions_2indep(*counts, method="newcomb")
    assert _estimate_rate_difference(*masks)[1:] == pytest.approx(expected, abs=1e-6)
