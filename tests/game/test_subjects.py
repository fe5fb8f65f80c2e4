"""Subjects with several rows."""

import numpy as np
import pandas as pd
import pytest

import fedmia
from fedmia.game.evaluation_set import EvaluationScope
from fedmia.planning.plan import plan_study
from tests.support import run_study


@pytest.fixture
def subject_scenario(scenario_dict):
    rng = np.random.default_rng(0)
    subject_ids = rng.permutation(np.repeat(np.arange(150), rng.integers(1, 7, 150)))
    frame = pd.DataFrame(
        rng.random((150, 6))[subject_ids] + 0.01 * rng.random((len(subject_ids), 6))
    )
    frame = frame.assign(
        person=subject_ids, ill=rng.integers(2, size=150)[subject_ids], hospital=subject_ids % 3
    )
    frame.loc[frame["person"].eq(np.bincount(subject_ids).argmax()).idxmax(), "hospital"] = 9
    return {**scenario_dict, "data": {"frame": frame, "label": "ill", "subject": "person"}}


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"game.kind": "iid"},
        {"federation.partition": "dirichlet"},
        {"subpopulations.kind": "random", "federation.partition": "group", "game.member_groups": 2},
        {"subpopulations.kind": "kmeans", "game.kind": "biased", "game.bias": 0.8},
    ],
)
def test_rows_of_a_subject_share_one_assignment_and_one_weight(subject_scenario, overrides):
    [cell_plan] = plan_study(fedmia.Scenario.from_dict(subject_scenario).replace(overrides), 1)
    subject_ids = subject_scenario["data"]["frame"]["person"].to_numpy()
    game = cell_plan.game
    for scope in (EvaluationScope(), EvaluationScope(200), EvaluationScope(participant=True)):
        evaluation_set = game.create_evaluation_set(3, game.sample_split(3), scope)
        split = evaluation_set.split
        row_subjects = subject_ids[evaluation_set.row_indices]
        assignments = pd.DataFrame(
            {
                "role": split.roles,
                "client": split.clients,
                "target": evaluation_set.target_client_ids,
                "group": split.groups,
            }
        )
        assert assignments.groupby(row_subjects).nunique().max(axis=None) == 1
        assert np.array_equal(
            evaluation_set.row_indices, np.flatnonzero(np.isin(subject_ids, row_subjects))
        )
        weights = np.bincount(row_subjects, split.weights * (split.roles == 0))
        assert weights.sum() == pytest.approx(1)
        client_weights = weights[row_subjects[(split.roles == 0) & (split.clients == 1)]]
        assert len(set(client_weights.round(12))) <= 1


def test_only_client_level_bounds_cover_a_subject(subject_scenario):
    defense_grid = {"kind": "local_dp", "epsilon": 1, "unit": ["record", "client"]}
    results = run_study(subject_scenario, defenses=[defense_grid])
    record_row, client_row = results.summary.query("against == 'held_out'").itertuples()
    assert (record_row.bound_applies, client_row.bound_applies) == (False, True)
    assert "a subject has several" in record_row.bound_note
    assert "1 rows are moved" in results.notes[0]


def test_subject_ids_that_repeat_across_sites_are_not_merged(scenario_dict, hospitals):
    frame = pd.read_csv(hospitals).assign(person=np.arange(240) // 4)
    scenario_dict["data"] = {"frame": frame, "label": "diagnosis", "subject": "person"}
    with pytest.raises(fedmia.InputError, match="60 subjects of 'north' also occur"):
        run_study(scenario_dict)
    scenario_dict["data"]["subjects_within"] = "site"
    population = plan_study(fedmia.Scenario.from_dict(scenario_dict), 1)[0].game.population
    assert (population.group_sizes.tolist(), population.subjects.max()) == ([120, 120], 119)
