"""The population-in kinds of subpopulations."""

from dataclasses import replace
from itertools import combinations, permutations, product

import numpy as np
import pandas as pd
import pytest

from fedmia.core.errors import InputError
from fedmia.data.settings import DataSettings
from fedmia.game.kmeans import assign_kmeans_groups, pair_clusters
from fedmia.game.population import build_population
from fedmia.game.settings import SubpopulationSettings
from tests.support import make_random_table


def load_population(path, **settings):
    data = DataSettings(path=path, label="diagnosis")
    return build_population(data, SubpopulationSettings(kind="column", **settings), 0)


def test_the_group_column_is_never_a_feature(hospitals):
    population = load_population(hospitals, column="hospital")
    assert population.group_names == ("north", "south")
    assert population.table.feature_names == (
        "age",
        "marker",
        "ward=day care",
        "ward=east",
        "ward=west",
    )


def test_values_define_selected_and_rest_groups(hospitals):
    population = load_population(hospitals, column="ward", values=["East", "west"])
    assert population.group_names == ("selected", "rest")
    assert np.array_equal(population.groups, pd.read_csv(hospitals)["ward"] == "day care")


def test_cuts_define_interval_groups(hospitals):
    population = load_population(hospitals, column="age", cuts=[40, 65])
    age = pd.read_csv(hospitals)["age"]
    assert population.group_names == ("below 40", "40 to 65", "from 65")
    assert np.array_equal(population.groups, (age >= 40).astype(int) + (age >= 65))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"column": "hospitl"}, "did you mean 'hospital'"),
        ({"column": "diagnosis"}, "cannot also give the groups"),
        ({"column": "age", "cuts": [5]}, "group 'below 5' has no rows"),
        ({"column": "ward", "cuts": [5]}, "is not numeric"),
        ({"column": "ward", "values": ["eats"]}, "did you mean 'east'"),
    ],
)
def test_invalid_groups_are_rejected(hospitals, settings, message):
    with pytest.raises(InputError, match=message):
        load_population(hospitals, **settings)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("opposed", [True, False])
def test_kmeans_follows_pairing_and_orders_groups_by_size(seed, opposed):
    table = make_random_table(200, seed=seed)
    is_shifted = np.random.default_rng(seed).random(200) < np.where(table.labels, 0.2, 0.3)
    table = replace(table, features=table.features + 10 * is_shifted[:, None])
    groups = assign_kmeans_groups(table, 2, opposed=opposed, rng=np.random.default_rng(seed))
    expected = is_shifted != table.labels if opposed else is_shifted
    assert np.array_equal(groups, expected) or np.array_equal(groups, ~expected)
    assert np.sum(groups == 0) >= np.sum(groups == 1)


@pytest.mark.parametrize(("class_count", "cluster_count"), [(2, 5), (3, 3), (6, 3)])
@pytest.mark.parametrize("opposed", [True, False])
def test_pairing_matches_exhaustive_search(class_count, cluster_count, opposed):
    rng = np.random.default_rng(0)
    centroids = rng.normal(size=(class_count, cluster_count, 4))

    def sum_distances(pairing):
        ordered_centroids = [centroids[label, list(order)] for label, order in enumerate(pairing)]
        return sum(
            np.linalg.norm(left - right, axis=1).sum()
            for left, right in combinations(ordered_centroids, 2)
        )

    orders = product(
        [range(cluster_count)], *[list(permutations(range(cluster_count)))] * (class_count - 1)
    )
    optimum = (max if opposed else min)(map(sum_distances, orders))
    assert sum_distances(pair_clusters(centroids, opposed=opposed, rng=rng)) == pytest.approx(
        optimum
    )


def test_error_names_the_class_with_too_few_rows():
    table = replace(make_random_table(20), labels=(np.arange(20) < 2).astype(int))
    with pytest.raises(InputError, match="class '1' has 2 distinct rows"):
        assign_kmeans_groups(table, 3, opposed=True, rng=np.random.default_rng(0))
