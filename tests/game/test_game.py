"""The sampling of members and non-members, and their weights."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedmia.core.errors import InputError
from fedmia.game.split import Role
from tests.support import make_game


def count_role(split, role):
    return int(np.sum(split.roles == role))


def compute_row_advantages(game, comparison, trial_count):
    """Return, per row, the mean advantage of predicting that only this row is a member."""
    differences = [
        split.get_role_weights(Role.MEMBER) - split.comparisons[comparison]
        for split in map(game.sample_split, range(trial_count))
        if comparison in split.comparisons
    ]
    return np.mean(differences, axis=0)


@given(
    sizes=st.lists(st.integers(12, 60), min_size=3, max_size=5),
    partition=st.sampled_from([("iid", 3), ("group", 2), ("dirichlet", 6, 0.2)]),
    kind=st.sampled_from(["mixture", "iid"]),
    member_settings=st.sampled_from([{"members": 7}, {"member_share": 0.5}, {"member_share": 0.9}]),
    reserve=st.sampled_from([0, 0.2]),
    trial=st.integers(-3, 50),
)
def test_held_out_and_member_weights_are_equal_in_every_pool(
    sizes, partition, kind, member_settings, reserve, trial
):
    game = make_game(
        sizes, partition, kind=kind, member_groups=2, reserve=reserve, **member_settings
    )
    split = game.sample_split(trial)
    is_in_pool = np.isin(split.roles, (Role.MEMBER, Role.HELD_OUT, Role.RESERVE))
    assert np.array_equal(is_in_pool, split.clients >= 0)
    assert not split.weights[np.isin(split.roles, (Role.RESERVE, Role.UNUSED))].any()
    assert count_role(split, Role.MEMBER) == member_settings.get(
        "members", count_role(split, Role.MEMBER)
    )
    for client, row_indices in enumerate(split.get_members_by_client()):
        assert np.array_equal(
            row_indices, np.flatnonzero((split.clients == client) & (split.roles == 0))
        )
    assert [weights.sum() for weights in split.comparisons.values()] == pytest.approx(
        [1] * len(split.comparisons)
    )
    if "held_out" in split.comparisons:
        member_weights, held_out_weights = (
            np.bincount(split.clients + 1, split.get_role_weights(role))[1:]
            for role in (Role.MEMBER, Role.HELD_OUT)
        )
        assert member_weights == pytest.approx(held_out_weights)


def test_fixed_groups_give_members_held_out_records_and_outsiders():
    split = make_game(
        [100, 60, 40], ("iid", 4), member_groups=["1"], members=30, reserve=0.2
    ).sample_split(0)
    assert np.array_equal(split.roles == Role.OUTSIDER, split.groups != 1)
    assert split.member_counts.tolist() == [8, 8, 7, 7]
    assert (count_role(split, Role.RESERVE), count_role(split, Role.HELD_OUT)) == (12, 18)


def test_sampled_groups_are_assigned_to_clients_uniformly():
    game = make_game([10, 20, 80, 30], ("group", 2), member_groups=2)
    assignment_counts = np.zeros((2, 4))
    for split in map(game.sample_split, range(1200)):
        for client, row_indices in enumerate(split.get_members_by_client()):
            [group] = set(split.groups[row_indices])
            assignment_counts[client, group] += 1
    assert np.abs(assignment_counts - 300).max() < 55


def test_the_iid_control_merges_members_with_as_many_outsiders():
    mixture, control = (
        make_game([100, 300], kind=kind, member_groups=["0"], members=40).sample_split(3)
        for kind in ("mixture", "iid")
    )
    assert list(control.comparisons) == ["held_out"]
    assert (count_role(control, Role.MEMBER), count_role(control, Role.HELD_OUT)) == (40, 40)
    assert np.array_equal((control.clients >= 0) & (control.groups == 0), mixture.roles == 0)
    assert 10 < control.groups[control.roles == Role.MEMBER].sum() < 30


@pytest.mark.parametrize(("first_group", "expected_counts"), [("0", [32, 8]), ("1", [8, 32])])
def test_biased_game_samples_the_requested_member_fractions(first_group, expected_counts):
    split = make_game(
        [100, 70], kind="biased", bias=0.8, members=40, member_groups=[first_group]
    ).sample_split(0)
    assert np.bincount(split.groups[split.roles == Role.MEMBER]).tolist() == expected_counts
    assert np.bincount(split.groups, split.comparisons["outsiders"]) == pytest.approx([0.5, 0.5])
    assert list(split.comparisons) == ["outsiders"]


def test_random_groups_are_permuted_in_every_trial():
    game = make_game([50, 50], member_groups=["0"], reshuffled=True)
    assert 0.3 < np.mean(game.sample_split(0).groups == game.sample_split(1).groups) < 0.7
    assert np.array_equal(game.sample_split(1).roles, game.sample_split(1).roles)


@pytest.mark.parametrize("partition", [("iid", 3), ("group", 2), ("dirichlet", 8, 0.1)])
@pytest.mark.parametrize("kind", ["mixture", "iid"])
def test_blind_attack_has_no_advantage_against_held_out_records(partition, kind):
    game = make_game([12, 90, 30], partition, kind=kind, member_groups=["0", "1"], members=16)
    row_advantages = compute_row_advantages(game, "held_out", 1000)
    for categories in (game.population.groups, game.population.table.labels):
        assert np.abs(np.bincount(categories, row_advantages)).max() < 0.02


def test_blind_attack_has_no_advantage_against_outsiders_with_one_group_per_client():
    """The one-row group has no held-out records, so its weight must be 0 in both roles."""
    game = make_game([1, 6, 20, 150], ("group", 2), member_groups=2)
    row_advantages = compute_row_advantages(game, "outsiders", 4000)
    assert np.abs(np.bincount(game.population.groups, row_advantages)).max() < 0.04


def test_outsiders_are_the_only_comparison_without_held_out_records():
    split = make_game([20, 30], member_groups=["0"], member_share=1).sample_split(0)
    assert list(split.comparisons) == ["outsiders"]
    assert split.get_role_weights(Role.MEMBER)[:20] == pytest.approx([0.05] * 20)


@pytest.mark.parametrize(
    ("alpha", "min_client_count", "max_client_count"), [(0.001, 1, 6), (1e4, 40, 50)]
)
def test_extreme_label_skew_gives_a_disjoint_split(alpha, min_client_count, max_client_count):
    split = make_game([200], ("dirichlet", 50, alpha)).sample_split(0)
    member_indices = np.concatenate(split.get_members_by_client())
    assert len(member_indices) == len(set(member_indices)) == count_role(split, Role.MEMBER)
    assert (split.clients >= 0).all()
    assert min_client_count <= np.count_nonzero(split.member_counts) <= max_client_count


@pytest.mark.parametrize(
    ("partition", "settings", "message"),
    [
        (("iid", 5), {"members": 3}, "leave client 3, 4 empty"),
        (("iid", 2), {"members": 11, "member_groups": ["0"]}, "11 members .* group '0', with 10"),
        (("group", 2), {"members": 30, "member_groups": ["0", "1"]}, "15 members .* group '0',"),
        (("iid", 2), {"member_groups": 4}, "cannot sample 4 of 3"),
        (("iid", 2), {"member_groups": ["7"]}, "unknown name '7'"),
        (("iid", 2), {"member_groups": ["1", "1"]}, "twice"),
        (("iid", 2), {"kind": "biased", "bias": 1}, "requires 2 groups"),
    ],
)
def test_infeasible_game_is_rejected(partition, settings, message):
    with pytest.raises(InputError, match=message):
        make_game([10, 40, 40], partition, **settings).sample_split(0)
