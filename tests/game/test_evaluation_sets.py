"""The candidate rows of an attack or a participant, and their target clients."""

import numpy as np
import pytest

from fedmia.game.evaluation_set import PARTICIPANT, EvaluationScope
from fedmia.game.split import Role
from tests.support import make_game


def create_evaluation_sets(game, scope, trial_count):
    return [
        game.create_evaluation_set(trial, game.sample_split(trial), scope)
        for trial in range(trial_count)
    ]


def test_candidates_are_the_same_in_every_trial():
    scope = EvaluationScope(candidates=100)
    first, second = create_evaluation_sets(make_game([300, 300]), scope, 2)
    assert len(set(first.row_indices)) == 100
    assert np.array_equal(first.row_indices, second.row_indices)


@pytest.mark.parametrize(
    "scope", [EvaluationScope(), EvaluationScope(60), EvaluationScope(60, participant=True)]
)
def test_target_client_is_independent_of_membership(scope):
    game = make_game([200, 200], ("dirichlet", 5, 0.3), member_groups=["0"])
    differences = []
    for evaluation_set in create_evaluation_sets(game, scope, 300):
        split = evaluation_set.split
        if not split.comparisons:
            continue
        member_weights, held_out_weights, outsider_weights = (
            np.bincount(evaluation_set.target_client_ids, split.get_role_weights(role), 5)
            for role in (Role.MEMBER, Role.HELD_OUT, Role.OUTSIDER)
        )
        np.testing.assert_allclose(member_weights, held_out_weights, atol=1e-12)
        assert not outsider_weights[member_weights == 0].any()
        differences.append((member_weights - outsider_weights)[member_weights.argmax()])
    assert abs(np.mean(differences)) < 0.015


@pytest.mark.parametrize(
    ("group_count", "member_share", "participant"),
    [(10, 0.5, False), (10, 0.5, True), (2, 0.9, True)],
)
def test_small_groups_have_equal_expected_weight_as_members_and_outsiders(
    group_count, member_share, participant
):
    game = make_game(
        [6] * 10 + [100] * 10,
        ("group", group_count),
        member_groups=group_count,
        member_share=member_share,
    )
    differences = []
    for evaluation_set in create_evaluation_sets(game, EvaluationScope(250, participant), 2500):
        split = evaluation_set.split
        if split.comparisons:
            weights = split.get_role_weights(Role.MEMBER) - split.get_role_weights(Role.OUTSIDER)
            differences.append(weights[evaluation_set.row_indices < 60].sum())
    assert abs(np.mean(differences)) < 3.5 * np.std(differences) / len(differences) ** 0.5 < 0.04


@pytest.mark.parametrize("kind", ["mixture", "biased"])
def test_participant_group_is_not_scored(kind):
    game = make_game([100, 100], ("group", 2), member_groups=2, kind=kind, bias=0.5)
    for evaluation_set in create_evaluation_sets(game, EvaluationScope(participant=True), 4):
        split = evaluation_set.split
        [participant_group] = set(split.groups[split.clients == PARTICIPANT])
        assert set(split.groups[split.weights > 0]) == {1 - participant_group}
