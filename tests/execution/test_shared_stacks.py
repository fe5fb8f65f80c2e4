"""Cells that differ only in numbers train as one stack, and get the results that they get alone."""

import numpy as np
import pandas as pd
import pytest

import fedmia
from fedmia.execution.batches import create_groups
from fedmia.planning.plan import plan_study
from fedmia.simulation import batch_training
from tests.support import run_study

ATTACKS = ["loss", {"kind": "gradient_diff", "observer": "server"}]


def list_groups(scenario_dict, **sections):
    plan = plan_study(fedmia.Scenario.from_dict({**scenario_dict, **sections}), 1)
    return [[batch.cell_number for batch in group] for group in create_groups(plan)]


@pytest.mark.parametrize(
    ("defense", "optimizer", "sweep"),
    [
        ({"kind": "local_dp", "epsilon": [1, 8], "clip": [0.1, 2]}, "sgd", {}),
        ({"kind": "local_dp", "unit": "client", "epsilon": [50, 500], "clip": [0.1, 2]}, "sgd", {}),
        ({"kind": "central_dp", "epsilon": [50, 500], "clip": [0.1, 2]}, "sgd", {}),
        ("none", "sgd", {"training.learning_rate": [0.01, 0.3], "seed": [0, 1]}),
        (
            "none",
            "adam",
            {"training.learning_rate": [0.001, 0.03], "game.kind": ["mixture", "iid"]},
        ),
        ({"kind": "digestive", "surrogate_steps": 3}, "sgd", {"game.members": [40, 60, 70, 80]}),
    ],
    ids=str,
)
def test_stacked_cells_match_separate_cells(
    scenario_dict, monkeypatch, tmp_path, defense, optimizer, sweep
):
    scenario_dict |= {"trials": 2, "attacks": ATTACKS, "candidates": 150, "sweep": sweep}
    scenario_dict |= {"defenses": [defense], "training": {"optimizer": optimizer}}
    scenario_dict["subpopulations"] = {"kind": "random"}
    monkeypatch.setattr("fedmia.api._write_report", lambda *_: None)
    assert list_groups(scenario_dict) == [[0, 1, 2, 3]]
    stacked = run_study(scenario_dict, tmp_path / "stacked")
    monkeypatch.setattr("fedmia.execution.batches._MAX_CPU_GROUP_TRIALS", 1)
    assert list_groups(scenario_dict) == [[0], [1], [2], [3]]
    separate = run_study(scenario_dict, tmp_path / "separate")
    for cell in range(4):
        pd.testing.assert_frame_equal(
            stacked.scores(cell), separate.scores(cell), rtol=1e-3, atol=1e-3
        )
    pd.testing.assert_frame_equal(stacked.learning, separate.learning)
    weights = [stacked.weights(cell, 0)["0.weight"] for cell in range(4)]
    assert len(np.unique(weights, axis=0)) == 4


def test_cells_that_differ_in_more_than_numbers_train_apart(scenario_dict):
    defenses = [
        "none",
        {"kind": "local_dp", "epsilon": [1, 2, np.inf]},
        {"kind": "central_dp", "epsilon": 1},
        {"kind": "dropout", "rate": [0.1, 0.2]},
    ]
    assert list_groups(scenario_dict, defenses=defenses) == [[0], [1, 2], [3], [4], [5], [6]]
    for sweep in ({"training.batch_size": [8, 9]}, {"federation.rounds": [1, 2]}):
        assert list_groups(scenario_dict, sweep=sweep) == [[0], [1]]
    rates = {"training.learning_rate": [0.1, 0.2]}
    assert list_groups(scenario_dict, sweep=rates, defenses=["sgld"]) == [[0], [1]]


def test_a_partly_saved_stack_is_trained_again_as_a_whole(scenario_dict, tmp_path, monkeypatch):
    scenario_dict |= {"trials": 1, "defenses": [{"kind": "local_dp", "epsilon": [1, 2]}]}
    monkeypatch.setattr("fedmia.api._write_report", lambda *_: None)
    results = run_study(scenario_dict, tmp_path / "out")
    cache_directory = tmp_path / "out" / "cache"
    second_directory = cache_directory / results.run["cells"][1]["cache"]
    for path in [*second_directory.iterdir(), *cache_directory.glob("cells/*")]:
        path.unlink()
    stack_sizes = []
    train = batch_training._train_stack

    def record_size(trainer, trials, create_transport):
        stack_sizes.append(len(trials))
        return train(trainer, trials, create_transport)

    monkeypatch.setattr(batch_training, "_train_stack", record_size)
    run_study(scenario_dict, tmp_path / "out")
    assert stack_sizes == [4]


def test_only_cells_with_equal_stacks_share_cached_trials(scenario_dict):
    defenses = [
        "none",
        "rounding",
        {"kind": "local_dp", "epsilon": [1, 2]},
        {"kind": "local_dp", "epsilon": 1, "with": [{"kind": "rounding"}]},
    ]
    results = run_study(scenario_dict, defenses=defenses, sweep={"trials": [1, 2]})
    keys = [cell["cache"] for cell in results.run["cells"]]
    assert [keys.index(key) for key in keys] == [0, 0, 2, 3, 4, 5, 5, 7, 8, 9]
