"""The shifted game's draw, and the strata in which members and non-members are exchangeable."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedmia import InputError, Scenario
from fedmia.game.by_subject import GameBySubject
from fedmia.game.evaluation_set import EvaluationScope
from fedmia.game.split import Role
from fedmia.game.strata import compute_stratum_weights
from fedmia.planning.plan import collect_warnings, plan_study
from fedmia.privacy.shift_bound import compute_shift
from tests.support import make_game

WEIGHTS = {
    "member_weights": {"north": 0.8, "south": 0.2},
    "non_member_weights": {"north": 0.5, "south": 0.5},
}


def sum_by_group(split, role):
    return np.bincount(split.groups, split.get_role_weights(role))


def compute_trial_shift(game, evaluation_set, comparison, is_client_specific):
    weights = compute_stratum_weights(
        game, evaluation_set, comparison, is_client_specific=is_client_specific
    )
    assert [weights.member_weights.sum(), weights.non_member_weights.sum()] == pytest.approx([1, 1])
    return compute_shift(weights.member_weights, weights.non_member_weights)


@given(st.floats(0, 1), st.integers(1, 3), st.sampled_from(["iid", "group", "dirichlet"]))
def test_the_weights_interpolate_between_iid_and_disjoint_groups(shift, group_count, partition):
    names = ["3", "0", "2"][:group_count]
    game = make_game(
        [900, 500, 700, 600], (partition, 4), kind="shifted", shift=shift, member_groups=names
    )
    split = game.sample_split(0)
    is_named = np.isin(["0", "1", "2", "3"], names)
    for role, mask in ((Role.MEMBER, is_named), (Role.OUTSIDER, ~is_named)):
        expected = (1 - shift) / 4 + shift * mask / mask.sum()
        assert sum_by_group(split, role) == pytest.approx(expected, abs=1 / 250)
    assert split.member_counts.sum() == 250 * min(group_count, 4 - group_count)
    assert list(split.comparisons) == ["outsiders"]
    if partition == "group":
        assert set(split.groups[split.clients == 0]) == {3}


@pytest.mark.parametrize("partition", ["iid", "group", "dirichlet"])
def test_the_biased_game_is_a_special_case(partition):
    biased, shifted = (
        make_game([90, 70], (partition, 2), members=50, **settings).sample_split(3)
        for settings in (
            {"kind": "biased", "bias": 0.8},
            {
                "kind": "shifted",
                "member_weights": {1: 0.2, 0: 0.8},
                "non_member_weights": {0: 0.5, 1: 0.5},
            },
        )
    )
    np.testing.assert_array_equal(shifted.roles, biased.roles)
    np.testing.assert_array_equal(shifted.clients, biased.clients)


def test_member_groups_are_sampled_and_the_control_merges_both_sides():
    game = make_game([100] * 3, kind="shifted", shift=0.7)
    splits = [game.sample_split(trial) for trial in range(20)]
    assert {sum_by_group(split, Role.MEMBER).argmax() for split in splits} == {0, 1, 2}
    control = make_game([100] * 3, kind="iid", shift=0.7).sample_split(0)
    assert list(control.comparisons) == ["held_out"]
    assert (control.clients[splits[0].roles == Role.MEMBER] >= 0).all()


@pytest.mark.parametrize(
    ("partition", "is_client_specific", "needs_finer_strata"),
    [(("iid", 2), True, False), (("group", 2), True, True), (("dirichlet", 2, 0.01), False, True)],
)
def test_an_attacker_without_a_model_stays_below_the_shift(
    partition, is_client_specific, needs_finer_strata
):
    """It knows the row, the client sizes and any target client, and learns from earlier trials."""
    game = make_game([4, 4], partition, kind="shifted", shift=0, members=4, member_groups=["0"])
    table = replace(game.population.table, labels=np.array([0, 0, 0, 1] * 2))
    game = replace(game, population=replace(game.population, table=table))
    evidence = Counter()
    advantages = []
    shifts = []
    for trial in range(600):
        evaluation_set = game.get_evaluation_set(trial, EvaluationScope())
        split = evaluation_set.split
        targets = evaluation_set.target_client_ids * is_client_specific
        keys = [(row, target, *split.member_counts) for row, target in enumerate(targets)]
        gains = split.get_role_weights(Role.MEMBER) - split.comparisons["outsiders"]
        advantages.append(gains @ [evidence[key] > 0 for key in keys])
        shifts.append(compute_trial_shift(game, evaluation_set, "outsiders", is_client_specific))
        evidence.update(dict(zip(keys, gains, strict=True)))
    margin = 3 * np.std(advantages) / np.sqrt(len(advantages))
    assert np.mean(advantages) < np.mean(shifts) + margin
    # Strata of groups alone would claim a shift of 0.
    assert (np.mean(advantages) > margin) == needs_finer_strata


@pytest.mark.parametrize("has_subjects", [False, True])
@pytest.mark.parametrize("is_client_specific", [False, True])
@pytest.mark.parametrize("scope", [EvaluationScope(), EvaluationScope(300, participant=True)])
@pytest.mark.parametrize("partition", [("iid", 3), ("group", 3), ("dirichlet", 900)])
def test_the_shift_is_that_of_the_scored_rows(partition, scope, is_client_specific, has_subjects):
    game = make_game([400, 200, 300], partition, kind="shifted", shift=0.3, classes=3)
    labels = game.population.table.labels
    if has_subjects:
        population = replace(game.population, subjects=np.arange(900) // 2)
        game = GameBySubject(population, game.settings, game.partition, game.seed)
        labels = labels[::2].repeat(2)
    evaluation_set = game.get_evaluation_set(0, scope)
    split = evaluation_set.split
    gains = pd.Series(split.get_role_weights(Role.MEMBER) - split.comparisons["outsiders"])
    keys = [
        split.groups,
        labels[evaluation_set.row_indices] * (partition[0] == "dirichlet"),
        evaluation_set.target_client_ids * is_client_specific,
    ]
    expected = gains.groupby(keys).sum().abs().sum() / 2
    actual = compute_trial_shift(game, evaluation_set, "outsiders", is_client_specific)
    assert actual == pytest.approx(expected)


@pytest.mark.parametrize("partition", [("iid", 3), ("group", 2), ("dirichlet", 9, 0.1)])
def test_the_mixture_game_has_equal_pool_weights_and_disjoint_outsiders(partition):
    game = make_game([40, 90, 60], partition, member_groups=2, reserve=0.2)
    evaluation_set = game.get_evaluation_set(0, EvaluationScope(100))
    split = evaluation_set.split
    gains = pd.Series(split.get_role_weights(Role.MEMBER) - split.comparisons["held_out"])
    assert gains.groupby(split.clients).sum().abs().max() < 1e-12
    assert not (sum_by_group(split, Role.MEMBER) * sum_by_group(split, Role.OUTSIDER)).any()
    shifts = [compute_trial_shift(game, evaluation_set, name, True) for name in split.comparisons]
    assert shifts == [0, 1]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            {"game.member_weights.north": 0.7},
            "game.member_weights: must sum to 1, got .* 0.9",
        ),
        ({"game.non_member_weights": {}}, "game.non_member_weights: must sum to 1"),
        ({"game.member_weights": {"north": 2, "south": -1}}, "group 'north' must be from 0 to 1"),
        ({"game.member_weights": {"nort": 1}}, "game.member_weights: unknown name 'nort'"),
        ({"game.non_member_weights": {"west": 1}}, "game.non_member_weights: unknown name 'west'"),
        ({"game.member_weights": {"north": 0.5, "North": 0.5}}, "'north' is listed twice"),
        ({"game.members": 160}, "group 'north' has 120 rows, too few for 128 of the 160 members"),
        ({"game.members": 150}, "too few for 120 of the 150 members .* and 1 non-member"),
        ({"game.non_member_weights": None}, "set both member_weights and non_member_weights"),
        ({"game": {"kind": "shifted", "shift": 0.5, **WEIGHTS}}, "not both"),
        ({"game.reserve": 0.1}, "reserve must be 0 in the shifted game"),
        ({"game": {"kind": "shifted"}}, "the shifted game needs shift"),
        ({"game": {"shift": 0.5}}, "game.shift: has no effect unless game.kind is shifted"),
        ({"game": {"kind": "shifted", "shift": 1, "member_groups": 2}}, "at least 1 other group"),
        (
            {
                "game": {"kind": "shifted", "shift": 0.5},
                "federation": {"partition": "group"},
            },
            "Set federation.clients = 2",
        ),
    ],
)
def test_invalid_weights_are_rejected_by_name_before_training(scenario_dict, overrides, message):
    scenario = Scenario.from_dict({**scenario_dict, "game": {"kind": "shifted", **WEIGHTS}})
    with pytest.raises(InputError, match=message):
        plan_study(scenario.replace(overrides), 1)


@pytest.mark.parametrize(("member_count", "has_warning"), [(100, False), (3, True)])
def test_weights_that_rows_cannot_represent_give_a_warning(
    scenario_dict, member_count, has_warning
):
    game = {"kind": "shifted", "members": member_count, **WEIGHTS}
    warnings = collect_warnings(plan_study(Scenario.from_dict({**scenario_dict, "game": game}), 1))
    assert any("too few members to match" in warning for warning in warnings) == has_warning


def test_overriding_the_shift_or_the_weights_removes_the_other(scenario_dict):
    scenario = Scenario.from_dict({**scenario_dict, "game": {"kind": "shifted", **WEIGHTS}})
    shifted = scenario.replace({"game.shift": 0.5})
    assert (shifted.game.shift, shifted.game.member_weights) == (0.5, None)
    assert shifted.replace({f"game.{key}": value for key, value in WEIGHTS.items()}) == scenario
