"""Tuning selects on utility, on splits of its own, and only once."""

import pandas as pd
import pytest

import fedmia
from fedmia.config.cells import expand_cells
from fedmia.config.search_space import count_federations, list_rungs
from fedmia.data.datasets import DATASETS
from fedmia.execution import worker
from tests.support import run_study

DEFENSES = ["none", {"kind": "local_dp", "epsilon": 8}]
RATES = {"training.learning_rate": [1e-6, 0.1, 1e30]}


@pytest.fixture(autouse=True)
def no_figures(monkeypatch):
    monkeypatch.setattr("fedmia.report.page._MAX_FIGURES", 0)


@pytest.fixture
def trained_trials(monkeypatch):
    """The (cell plan, trial) of every trained federation."""
    calls = []
    train_trials = worker.train_trials

    def record_call(trainer, trials, create_transport):
        calls.extend((item.cell_plan, item.trial) for item in trials)
        return train_trials(trainer, trials, create_transport)

    monkeypatch.setattr(worker, "train_trials", record_call)
    return calls


def test_a_tuned_study_equals_one_with_the_selected_values(scenario_dict, trained_trials):
    results = run_study(scenario_dict, tuning=RATES)
    tuning_splits, counted_splits = (
        {
            plan.game.sample_split(trial).roles.tobytes()
            for plan, trial in trained_trials
            if bool(plan.scored_attacks) == is_counted
        }
        for is_counted in (False, True)
    )
    assert (len(tuning_splits), len(counted_splits)) == (3, 7)
    assert tuning_splits.isdisjoint(counted_splits)
    assert results.run["cells"][0]["tuned_settings"] == {"training.learning_rate": 0.1}
    assert results.tuning["failure"].str.contains("diverged").tolist() == [False, False, True]
    expected = run_study(scenario_dict, training={"learning_rate": 0.1})
    pd.testing.assert_frame_equal(results.trials, expected.trials)


def test_a_rerun_does_not_search_again(scenario_dict, tmp_path, trained_trials):
    scenario_dict |= {"defenses": DEFENSES, "tuning": {**RATES, "defenses.clip": [0.1, 1]}}
    expected = run_study(scenario_dict, tmp_path / "out", trials=1).tuning
    assert expected.groupby("cell").size().tolist() == [3, 6]
    trained_trials.clear()
    results = run_study(scenario_dict, tmp_path / "out", trials=2, attacks=["entropy"])
    assert [trial for _, trial in trained_trials] == [1, 1]
    pd.testing.assert_frame_equal(fedmia.load(results.folder).tuning, expected, check_dtype=False)
    trained_trials.clear()
    run_study(scenario_dict, tmp_path / "out", trials=1, seed=1)
    assert any(not plan.scored_attacks for plan, _ in trained_trials)


def list_tuned_keys(scenario):
    return [sorted(cell.tuning_candidates[0]) for cell in expand_cells(scenario)]


def test_the_default_search_omits_what_the_study_compares_or_fixes(scenario_dict):
    del scenario_dict["model"]
    scenario = fedmia.Scenario(**scenario_dict, defenses=DEFENSES, tuning={})
    keys = ["data.scaling", "defenses.clip", "model.hidden", "training.learning_rate"]
    assert list_tuned_keys(scenario) == [[keys[0], *keys[2:]], keys]
    assert list_tuned_keys(fedmia.Scenario(**scenario.to_json())) == list_tuned_keys(scenario)
    overrides = {"model.hidden": [4], "defenses.1.clip": [1, 2], "sweep.data.scaling": ["none"]}
    assert list_tuned_keys(scenario.replace(overrides)) == 3 * [keys[-1:]]
    for cell in expand_cells(scenario):
        assert count_federations(list_rungs(len(cell.tuning_candidates))) <= 2 * 22


def test_an_override_replaces_a_tuned_key(scenario_dict):
    scenario = fedmia.Scenario(**scenario_dict, tuning=RATES)
    assert scenario.replace({"training.learning_rate": 0.5}).tuning is None
    assert scenario.replace({"tuning": False}).tuning is None
    assert scenario.replace({"tuning.training.batch_size": [8]}).tuning.keys() > RATES.keys()


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"tuning": {"defenses.epsilon": [1, 8]}}, "would select the weakest guarantee"),
        ({"tuning": {"game.members": [10, 20]}}, "game.members: cannot be tuned"),
        ({"tuning": {"training.learning_rat": [1, 2]}}, "did you mean 'learning_rate'"),
        ({"tuning": {"training.batch_size": [8, 0]}}, "tuning: training.batch_size"),
        (
            {"tuning": {"training.batch_size": 8}},
            "tuning.training.batch_size: should be a valid list",
        ),
        ({"tuning": {"defenses.rate": [0.1, 0.2]}}, "no defense has this setting"),
        ({"tuning": RATES, "sweep": RATES}, "also compares values of this key"),
        ({"tuning": {"training.batch_size": list(range(1, 2000))}}, "over the limit of 1,000"),
        ({"tuning": {}, "game": {"member_share": 1}}, "requires held-out records"),
        (
            {
                "tuning": {"federation.rounds": [1, 9]},
                "defenses": [{"kind": "local_dp", "noise_multiplier": 1}],
            },
            "changes ε at a fixed noise_multiplier",
        ),
        ({"sweep": {"recommendation.max_advantage": [0.1]}}, "cannot be swept"),
    ],
)
def test_invalid_tuning_is_refused_before_training(
    scenario_dict, sections, message, trained_trials
):
    with pytest.raises(fedmia.InputError, match=message):
        run_study({**scenario_dict, "defenses": DEFENSES}, **sections)
    assert not trained_trials


@pytest.mark.skipif(bool(DATASETS["ist"].missing_files), reason="ist is not available")
def test_default_tuning_makes_dp_useful_on_the_stroke_hospitals():
    scenario = {
        "trials": 10,
        "data": {"name": "ist"},
        "game": {"member_groups": 10},
        "federation": {"partition": "group"},
        "defenses": ["none", {"kind": "local_dp", "epsilon": 2}],
        "tuning": {},
    }
    cells = run_study(scenario).summary.drop_duplicates("cell")
    assert (cells["held_out_auroc"] >= [0.76, 0.74]).all()
    assert cells["model_learned"].all()


def test_entries_that_differ_in_more_than_the_clip_each_tune_it(scenario_dict):
    defenses = [
        {"kind": "local_dp", "epsilon": 8, "unit": "client", "clip": 0.2},
        {"kind": "local_dp", "epsilon": 8},
        {"kind": "central_dp", "epsilon": 8},
        {"kind": "central_dp", "epsilon": 8, "clip": "adaptive"},
    ]
    cells = expand_cells(fedmia.Scenario(**scenario_dict, defenses=defenses, tuning={}))
    tuned_cells = [cell.with_tuned_settings(cell.tuning_candidates[-1]) for cell in cells]
    assert ["defenses.clip" in cell.tuned_settings for cell in tuned_cells] == [True] * 3 + [False]
    assert [cell.swept_settings.get("defense.clip") for cell in tuned_cells] == [None] * 3 + [
        "adaptive"
    ]
