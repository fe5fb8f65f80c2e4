"""A finished cell is not scored again, and a cached cell is never stale."""

import os
import subprocess
import sys

import pandas as pd
import pytest
import tomlkit

import fedmia
from fedmia.evaluation.scoring import CellScorer
from fedmia.execution.worker import BatchWorker
from fedmia.storage.results import TABLES
from tests.support import run_study

DEFENSES = ["none", {"kind": "local_dp", "epsilon": 2}]


@pytest.fixture
def scored_trials(monkeypatch):
    """The trials that have been scored in this process."""
    monkeypatch.setattr("fedmia.api._write_report", lambda *_: None)
    trials = []
    score_trial = CellScorer.score_trial

    def record_trial(scorer, statistics):
        trials.append(statistics.trial)
        return score_trial(scorer, statistics)

    monkeypatch.setattr(CellScorer, "score_trial", record_trial)
    return trials


def read_outputs(directory):
    paths = {*directory.glob("*.csv"), *directory.glob("*/*.parquet")} - {directory / "cost.csv"}
    return {path.relative_to(directory): path.read_bytes() for path in paths}


def test_only_changed_cells_are_scored(scenario_dict, tmp_path, scored_trials):
    scenario_dict |= {"trials": 2, "defenses": DEFENSES, "audit": {"canaries": 20, "runs": 1}}
    for index, (change, expected_count) in enumerate(
        [
            ({}, 6),
            ({}, 0),
            ({"defenses": ["dropout", *DEFENSES], "audit": {"canaries": 20, "runs": 1}}, 3),
            ({"defenses": [{"kind": "rounding"}, {"kind": "local_dp", "epsilon": 2}]}, 3),
            ({"history": 1}, 6),
            ({"attacks": ["entropy"], "audit": None}, 6),
            ({"seed": 1}, 6),
            ({"trials": 3, "seed": 2}, 8),
        ]
    ):
        scenario_dict |= change
        scored_trials.clear()
        cached = run_study(scenario_dict, tmp_path / "out")
        assert len(scored_trials) == expected_count, change
        fresh = run_study(scenario_dict, tmp_path / str(index))
        assert read_outputs(cached.folder) == read_outputs(fresh.folder), change
        for name in {*TABLES} - {"cost"}:
            pd.testing.assert_frame_equal(getattr(cached, name), getattr(fresh, name))
    assert set(run_study(scenario_dict, tmp_path / "out", trials=4).summary["trials"]) == {4}
    assert len(list(tmp_path.glob("out/cache/cells/*"))) == 6


@pytest.mark.parametrize("pattern", ["scores/*", "cache/cells/*"])
def test_an_edited_file_is_not_reused(scenario_dict, tmp_path, scored_trials, pattern):
    directory = run_study(scenario_dict, tmp_path / "out").folder
    expected = read_outputs(directory)
    for path in directory.glob(pattern):
        path.write_bytes(path.read_bytes()[:-1] + b"?")
    run_study(scenario_dict, directory)
    assert len(scored_trials) == 14
    assert read_outputs(directory) == expected


def test_files_are_copied_where_links_are_not_supported(
    scenario_dict, tmp_path, scored_trials, monkeypatch
):
    def reject_link(*_):
        raise PermissionError

    monkeypatch.setattr(os, "link", reject_link)
    expected = read_outputs(run_study(scenario_dict, tmp_path / "out").folder)
    assert read_outputs(run_study(scenario_dict, tmp_path / "out").folder) == expected
    assert len(scored_trials) == 7
    assert {path.stat().st_mode & 0o777 for path in tmp_path.glob("out/scores/*")} == {0o600}


class FileScaled(fedmia.Attack):
    kind: str = "test_file_scaled"
    path: str = ""

    def observe(self, view):
        with open(self.path) as file:  # noqa: PTH123
            return float(file.read()) * view.label_margins


def test_a_users_attack_runs_again(scenario_dict, tmp_path, scored_trials):
    scenario_dict["attacks"] = [{"kind": "test_file_scaled", "path": str(tmp_path / "sign")}]
    aucs = []
    for sign in ("1", "-1"):
        (tmp_path / "sign").write_text(sign)
        aucs.append(run_study(scenario_dict, tmp_path / "out", 2).summary["auc"][0])
    assert sum(aucs) == pytest.approx(1)
    assert len(scored_trials) == 14


def test_a_resumed_study_scores_only_its_unfinished_cells(
    scenario_dict, tmp_path, scored_trials, monkeypatch
):
    scenario_dict["defenses"] = DEFENSES
    simulate = BatchWorker._simulate_group

    def interrupt_second_cell(worker, group, *arguments):
        if group[0].cell_number == 1:
            raise KeyboardInterrupt
        return simulate(worker, group, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(BatchWorker, "_simulate_group", interrupt_second_cell)
        run_study(scenario_dict, tmp_path / "out")
    scored_trials.clear()
    resumed = run_study(scenario_dict, tmp_path / "out")
    assert len(scored_trials) == 7
    parallel = run_study(scenario_dict, tmp_path / "parallel", 2)
    assert read_outputs(resumed.folder) == read_outputs(parallel.folder)


def test_a_rerun_imports_no_training_or_plotting_library(scenario_dict, tmp_path):
    scenario_dict["defenses"] = [*DEFENSES, {"kind": "digestive", "surrogate_steps": 2}]
    (tmp_path / "study.toml").write_text(tomlkit.dumps(scenario_dict))
    fedmia.run(fedmia.Scenario.from_file(tmp_path / "study.toml"), tmp_path / "out")
    code = (
        "import sys, fedmia; fedmia.run(fedmia.Scenario.from_file(sys.argv[1]), sys.argv[2]); "
        "print(*sys.modules)"
    )
    command = [sys.executable, "-c", code, tmp_path / "study.toml", tmp_path / "out"]
    modules = subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()
    assert not {"torch", "flwr", "dp_accounting", "matplotlib"} & set(modules)
