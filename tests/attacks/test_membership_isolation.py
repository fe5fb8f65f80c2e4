"""No registered attack sees the membership of the trial that it scores.

Each test replaces the last trial's membership while its trained model stays the same. An attack
that does not see the membership must return the same scores.
"""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import fedmia
from fedmia.evaluation.scoring import CellScorer
from fedmia.game.game import Game
from fedmia.planning.plan import CellPlan, plan_study
from tests.attacks.support import BUILTIN_ATTACKS, create_attack, list_compatible_kinds
from tests.pretrained_models import make_reviews, save_checkpoint

ROW_COUNT = 120
CANDIDATE_COUNT = 80
SETUP_NAMES = ("table", "regression", "hashed_words", "language_model")


@pytest.fixture(scope="module")
def scenarios(tmp_path_factory):
    """One scenario per setup. Every registered attack is in the first one that it supports."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.random((ROW_COUNT, 6))).assign(site=np.arange(ROW_COUNT) % 2)
    reviews = make_reviews(ROW_COUNT)
    checkpoint = save_checkpoint(tmp_path_factory.mktemp("checkpoint"), "gpt2")
    data_sections = [
        {"frame": frame.assign(label=rng.integers(3, size=ROW_COUNT)), "label": "label"},
        {
            "frame": frame.assign(label=rng.random(ROW_COUNT)),
            "label": "label",
            "task": "regression",
        },
        {"frame": reviews, "text": "review", "label": "label"},
        {"frame": reviews[["site", "review"]], "text": "review", "task": "language_model"},
    ]
    models = [{"hidden": [8]}] * 3 + [
        {"kind": "pretrained", "name": checkpoint, "trainable": "all"}
    ]
    remaining_kinds = set(BUILTIN_ATTACKS)
    scenarios = {}
    for name, data, model in zip(SETUP_NAMES, data_sections, models, strict=True):
        scenario = fedmia.Scenario(
            trials=1,
            warmup=2,
            candidates=CANDIDATE_COUNT,
            combine=False,
            data=data,
            model=model,
            subpopulations={"column": "site"},
            federation={"clients": 3, "rounds": 2, "local_steps": 2},
            training={"optimizer": "sgd", "learning_rate": 0.1},
        )
        [cell_plan] = plan_study(scenario, 1)
        kinds = list_compatible_kinds(cell_plan.game.population.table, cell_plan.model_spec)
        attacks = [
            create_attack(kind, observer)
            for kind in kinds
            for observer in BUILTIN_ATTACKS[kind].observers
            if kind in remaining_kinds
        ]
        # The server's view of the final model is that of "model".
        attacks = [
            attack
            for attack in attacks
            if attack.observer != "server" or attack.is_client_specific or attack.kind == "combined"
        ]
        remaining_kinds -= set(kinds)
        scenarios[name] = scenario.replace({"attacks": attacks})
    assert not remaining_kinds, "add a setup that these attacks support"
    return scenarios


def swap_within_pools(game, split, rng):
    """Permute the roles of each client's candidates, which keeps every row's target client."""
    order = np.arange(len(split.roles))
    candidate_indices = game.select_candidates(CANDIDATE_COUNT)
    for client_id in range(split.client_count):
        row_indices = candidate_indices[split.clients[candidate_indices] == client_id]
        order[row_indices] = rng.permutation(row_indices)
    return replace(split, roles=split.roles[order], weights=split.weights[order])


def swap_across_groups(game, split, rng):
    """Permute the roles and the clients of all rows, which also changes the member groups."""
    order = rng.permutation(len(split.roles))
    return replace(
        split, roles=split.roles[order], clients=split.clients[order], weights=split.weights[order]
    )


def compute_scores(scenario, swap=None):
    """Return the scores of trial 0 by attack instance, with its split replaced by `swap`.

    A trained model still trains on the original members. An untrained one gets the replaced
    members, so that an attack cannot find the original ones in the training run either.
    """
    sample_split = Game.sample_split
    create_federation = CellPlan.create_federation
    score_trial = CellScorer.score_trial
    scores = {}

    def sample_swapped_split(game, trial):
        split = sample_split(game, trial)
        return swap(game, split, np.random.default_rng(0)) if swap and trial == 0 else split

    def create_original_federation(cell_plan, trial, split):
        return create_federation(cell_plan, trial, sample_split(cell_plan.game, trial))

    def record_scores(scorer, trial_statistics):
        trial_scores = score_trial(scorer, trial_statistics)
        scores.update(trial_scores)
        return trial_scores

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(Game, "sample_split", sample_swapped_split)
        monkeypatch.setattr(CellScorer, "score_trial", record_scores)
        if scenario.training.learning_rate:
            monkeypatch.setattr(CellPlan, "create_federation", create_original_federation)
        fedmia.run(scenario, workers=1)
    assert len(scores) == len(scenario.attacks)
    return scores


def find_changed_attacks(expected_scores, scores):
    return [
        instance
        for instance in expected_scores
        if not np.array_equal(expected_scores[instance], scores[instance])
    ]


def list_uninformed_attacks(instances):
    return [item.key_columns for item in instances if not item.attack.requires_training_loss]


@pytest.mark.parametrize("name", SETUP_NAMES)
def test_scores_of_a_trained_model_are_independent_of_membership(scenarios, name):
    scenario = scenarios[name]
    expected_scores = compute_scores(scenario)
    changed = find_changed_attacks(expected_scores, compute_scores(scenario, swap_within_pools))
    assert list_uninformed_attacks(changed) == []
    # The attack that is given the members' mean loss shows that the test detects a dependence.
    assert changed or name != "table"
    changed = find_changed_attacks(expected_scores, compute_scores(scenario, swap_across_groups))
    assert list_uninformed_attacks(item for item in changed if not item.is_client_specific) == []


@pytest.mark.parametrize("name", SETUP_NAMES)
def test_scores_of_an_untrained_model_are_independent_of_the_training_rows(scenarios, name):
    scenario = scenarios[name].replace({"training.learning_rate": 0})
    changed = find_changed_attacks(
        compute_scores(scenario), compute_scores(scenario, swap_within_pools)
    )
    assert list_uninformed_attacks(changed) == []
