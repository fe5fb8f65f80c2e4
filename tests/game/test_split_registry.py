"""User-defined kinds of subpopulations."""

import numpy as np
import pytest

from fedmia.core.errors import InputError
from fedmia.core.settings import convert_validation_errors
from fedmia.data.settings import DataSettings
from fedmia.game import register_split, split_registry
from fedmia.game.population import build_population
from fedmia.game.settings import SubpopulationSettings


@pytest.fixture(autouse=True)
def isolated_registry():
    yield
    for kind in set(split_registry.list_split_kinds()) - set(split_registry.BUILTIN_SPLIT_KINDS):
        del split_registry._SPLIT_FUNCTIONS[kind]


def assign_quantiles(table, group_count, rng):
    ranks = table.features[:, 0].argsort(kind="stable").argsort()
    return ranks * group_count // len(table)


def load_population(path, assign_groups, *, seed=0, **settings):
    register_split("custom", assign_groups)
    data = DataSettings(path=path, label="diagnosis")
    return build_population(data, SubpopulationSettings(kind="custom", groups=3, **settings), seed)


def test_registered_split_defines_the_groups(hospitals):
    population = load_population(hospitals, assign_quantiles, column="hospital")
    assert population.group_names == ("0", "1", "2")
    assert population.group_sizes.tolist() == [80, 80, 80]
    assert np.array_equal(population.groups, assign_quantiles(population.table, 3, None))
    assert np.array_equal(population.get_trial_groups(0, 5), population.groups)
    assert not any(name.startswith("hospital") for name in population.table.feature_names)
    assert list(split_registry.GROUP_COUNT_SPLIT_KINDS) == ["kmeans", "random", "custom"]


def test_generator_depends_only_on_the_seed(hospitals):
    def assign_randomly(table, group_count, rng):
        return rng.integers(group_count, size=len(table))

    first, repeated, reseeded = (
        load_population(hospitals, assign_randomly, seed=seed).groups for seed in (1, 1, 2)
    )
    assert np.array_equal(first, repeated)
    assert not np.array_equal(first, reseeded)


@pytest.mark.parametrize("result", [[0, 1, 2] * 80, np.arange(240, dtype=np.uint8) % 3])
def test_integer_sequences_are_converted_to_int64(hospitals, result):
    groups = load_population(hospitals, lambda *_: result).groups
    assert groups.dtype == np.int64
    assert np.array_equal(groups, result)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (None, r"shape \(240,\), got NoneType"),
        (np.arange(3), r"shape \(240,\), got shape \(3,\)"),
        (np.zeros((240, 1), int), r"got shape \(240, 1\)"),
        ([[0, 1], [2]], "got a list that cannot be converted"),
        (np.arange(240.0) % 3, "must return integers, got dtype float64"),
        (np.arange(240) < 9, "must return integers, got dtype bool"),
        (np.arange(240) % 4, "from 0 to 2 with subpopulations.groups=3, got 3"),
        (np.arange(240) % 4 - 1, "got -1"),
        (np.arange(240) % 2, "assigned no rows to group 2"),
    ],
)
def test_invalid_result_is_rejected(hospitals, result, message):
    with pytest.raises(InputError, match=f"subpopulations.kind: split 'custom' .*{message}"):
        load_population(hospitals, lambda *_: result)


def test_exception_is_reported_with_file_and_line(hospitals):
    def raise_error(table, group_count, rng):
        raise KeyError("age")

    line_number = raise_error.__code__.co_firstlineno + 1
    with pytest.raises(InputError) as error:
        load_population(hospitals, raise_error)
    assert f"KeyError: 'age' (test_split_registry.py, line {line_number}," in str(error.value)


def test_function_cannot_modify_the_table(hospitals):
    with pytest.raises(InputError, match="read-only"):
        load_population(hospitals, lambda table, group_count, rng: table.labels.sort())
    assert load_population(hospitals, assign_quantiles).table.features.flags.writeable


@pytest.mark.parametrize(
    ("kind", "assign_groups", "message"),
    [
        *((kind, assign_quantiles, "is built in") for kind in ("column", "kmeans", "random")),
        ("", assign_quantiles, "non-empty string"),
        (assign_quantiles, "quantile", "non-empty string"),
        ("quantile", [0, 1], "must be a function"),
    ],
)
def test_invalid_registration_is_rejected(kind, assign_groups, message):
    with pytest.raises(InputError, match=message):
        register_split(kind, assign_groups)


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("quantiles", "did you mean 'quantile'"),
        ("kmean", "did you mean 'kmeans'"),
        ("xyz", "column, kmeans, random, quantile"),
    ],
)
def test_unknown_kind_gets_a_suggestion(kind, message):
    register_split("quantile", assign_quantiles)
    with (
        pytest.raises(InputError, match=f"unknown kind '{kind}'; .*{message}"),
        convert_validation_errors(),
    ):
        SubpopulationSettings(kind=kind)
