"""Reruns train only missing trials, and no interruption corrupts the output directory."""

import errno
import itertools
import os
import shutil
import signal
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import fedmia
from fedmia.cli import app
from fedmia.execution import worker
from fedmia.report import page
from fedmia.simulation import batch_training
from fedmia.storage import output_directory
from tests import user_flower_code
from tests.support import run_study

ROUND_ATTACK = {"kind": "update_cosine", "observer": "server"}
LOCAL_DP = {"kind": "local_dp", "epsilon": 1}


@pytest.fixture(autouse=True)
def disable_figures(monkeypatch):
    monkeypatch.setattr(page, "_KINDS", dict.fromkeys(page._KINDS, lambda results: iter(())))


@pytest.fixture
def trained_trials(monkeypatch):
    """The trials and audit runs that have been trained."""
    calls = []
    train = batch_training._train_stack
    run_audit_trial = worker.run_audit_trial

    def record_training(trainer, trials, *arguments):
        calls.extend(item.trial for item in trials)
        return train(trainer, trials, *arguments)

    def record_audit(*arguments):
        calls.append("audit")
        return run_audit_trial(*arguments)

    monkeypatch.setattr(batch_training, "_train_stack", record_training)
    monkeypatch.setattr(worker, "run_audit_trial", record_audit)
    return calls


def test_only_what_is_missing_is_trained(scenario_dict, tmp_path, trained_trials):
    scenario_dict |= {
        "trials": 2,
        "defenses": [LOCAL_DP, {"kind": "digestive", "surrogate_steps": 3}],
    }
    all_trials = [-1, 0, 1] * 2
    output_path = tmp_path / "out"
    for change, expected in [
        ({}, all_trials),
        ({}, []),
        ({"trials": 3}, [2, 2]),
        ({"trials": 2, "attacks": ["entropy", "gradient_norm"]}, []),
        ({"attacks": ["loss", ROUND_ATTACK]}, all_trials),
        ({"attacks": [ROUND_ATTACK]}, []),
        ({"candidates": 99}, all_trials),
        ({"defenses": [{**LOCAL_DP, "epsilon": [1, 2]}]}, [-1, 0, 1]),
        ({"defenses": [{**LOCAL_DP, "epsilon": [1, 2], "with": [{"kind": "noisy_logits"}]}]}, []),
        ({"audit": {"canaries": 20, "runs": 1}}, ["audit"] * 2),
        ({"audit": {"canaries": 20, "runs": 2}}, ["audit"] * 2),
        ({"training": {"batch_size": 9}, "audit": None}, all_trials),
    ]:
        scenario_dict |= change
        trained_trials.clear()
        resumed = run_study(scenario_dict, output_path)
        assert trained_trials == expected, change
        uncached = run_study(scenario_dict)
        pd.testing.assert_frame_equal(resumed.summary, uncached.summary)
        pd.testing.assert_frame_equal(resumed.audit, uncached.audit)


def test_moved_data_is_reused_but_edited_code_and_damaged_files_are_not(
    scenario_dict, hospitals, tmp_path, trained_trials
):
    source_path = tmp_path / "strategy.py"
    shutil.copy(user_flower_code.__file__, source_path)
    scenario_dict["federation"]["strategy"] = f"{source_path}:Shrinking"
    output_path = tmp_path / "out"
    run_study(scenario_dict, output_path, trials=1)
    scenario_dict["data"]["path"] = hospitals.rename(tmp_path / "moved.csv")
    run_study(scenario_dict, output_path, trials=1)
    assert len(trained_trials) == 2
    [weights] = output_path.glob("cache/*/trial_0.npz")
    weights.write_bytes(weights.read_bytes()[:-99])
    run_study(scenario_dict, output_path, trials=1)
    assert len(trained_trials) == 4
    source_path.write_text(source_path.read_text().replace("factor=1.0", "factor=0.5"))
    run_study(scenario_dict, output_path, trials=1)
    assert len(trained_trials) == 6


def run_until_killed(kill_index, run):
    """Fork `run`, send SIGKILL before rename number `kill_index`, and return whether it died."""
    child_pid = os.fork()
    if not child_pid:
        try:
            rename_counter = itertools.count()
            for name in ("rename", "replace"):

                def rename_or_kill(self, target, original=getattr(Path, name)):  # noqa: B008
                    if next(rename_counter) == kill_index:
                        os.kill(os.getpid(), signal.SIGKILL)
                    return original(self, target)

                setattr(Path, name, rename_or_kill)
            run()
        finally:
            os._exit(0)
    return os.WIFSIGNALED(os.waitpid(child_pid, 0)[1])


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")
def test_after_sigkill_at_any_rename_a_rerun_gives_the_same_summary_and_loses_nothing(
    scenario_dict, tmp_path
):
    scenario_dict |= {
        "trials": 2,
        "attacks": ["loss", ROUND_ATTACK],
        "federation": {"partition": "dirichlet", "rounds": 2},
    }
    previous_directory = run_study(scenario_dict, tmp_path / "start", seed=1).folder
    expected_directory = run_study(scenario_dict, tmp_path / "unbroken").folder
    for kill_index in itertools.count():
        output_path = shutil.copytree(previous_directory, tmp_path / str(kill_index))
        if not run_until_killed(kill_index, partial(run_study, scenario_dict, output_path)):
            break
        run_study(scenario_dict, output_path)
        expected_summary = (expected_directory / "summary.csv").read_bytes()
        assert (output_path / "summary.csv").read_bytes() == expected_summary
        [archive] = (output_path / "earlier").iterdir()
        expected_names = {path.name for path in previous_directory.iterdir()} - {"cache"}
        assert {path.name for path in archive.iterdir()} == expected_names
        expected_trials = (previous_directory / "trials.csv").read_bytes()
        assert (archive / "trials.csv").read_bytes() == expected_trials
        assert not any(output_path.glob("unfinished*"))
    assert kill_index > 25


def test_a_full_disk_is_reported_and_loses_no_finished_trial(
    scenario_dict, tmp_path, trained_trials, monkeypatch
):
    write_counter = itertools.count()
    savez = np.savez

    def save_until_disk_full(file, **arrays):
        savez(file, **arrays)
        if next(write_counter) == 20:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(np, "savez", save_until_disk_full)
    with pytest.raises(OSError, match=r"No space left on device\. The finished trials are kept"):
        run_study(scenario_dict, tmp_path / "out", trials=11)
    assert not any(tmp_path.rglob("*.part"))
    trained_trials.clear()
    run_study(scenario_dict, tmp_path / "out", trials=11)
    assert trained_trials == [7, 8, 9, 10]


def test_a_second_run_on_a_locked_directory_is_rejected(scenario_dict, tmp_path, monkeypatch):
    monkeypatch.setattr(output_directory, "_LOCK_SECONDS", 0.1)
    with output_directory.open_output_directory(tmp_path / "out") as locked_directory:
        with pytest.raises(fedmia.InputError, match="another run is writing"):
            run_study(scenario_dict, tmp_path / "out")
        assert locked_directory.staging_directory.exists()


def test_a_run_is_repeated_from_its_run_json(scenario_dict, tmp_path, trained_trials):
    first = run_study(
        scenario_dict, tmp_path / "out", defenses=[{**LOCAL_DP, "epsilon": [1, float("inf")]}]
    )
    trained_trials.clear()
    result = CliRunner().invoke(
        app, ["run", str(first.folder / "run.json"), "--out", str(first.folder), "--workers=1"]
    )
    assert (result.exit_code, trained_trials, (first.folder / "earlier").exists()) == (0, [], False)


FACTORY = """
import torch
from torch import nn

@torch.no_grad()
def make(features, classes):
    frozen = nn.Linear(features, 4).requires_grad_(False)
    frozen.weight.fill_(float(open(__file__ + ".checkpoint").read()))
    return nn.Sequential(frozen, nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, classes))
"""


def test_no_change_to_a_users_model_leaves_a_stale_one_in_use(
    scenario_dict, tmp_path, trained_trials, monkeypatch
):
    source_path = tmp_path / "live_model.py"
    source_path.write_text(FACTORY)
    checkpoint = tmp_path / "live_model.py.checkpoint"
    checkpoint.write_text("0.1")
    monkeypatch.syspath_prepend(tmp_path)

    def triggers_training():
        trained_trials.clear()
        run_study(scenario_dict, tmp_path / "out", trials=1, model={"factory": "live_model:make"})
        return bool(trained_trials)

    assert (triggers_training(), triggers_training()) == (True, False)
    checkpoint.write_text("0.2")
    assert triggers_training()
    source_path.write_text(FACTORY.replace("ReLU()", "ReLU(True)"))
    # The old module is still loaded, and must not be cached as the new one.
    assert triggers_training()
    del sys.modules["live_model"]
    assert (triggers_training(), triggers_training()) == (True, False)


def test_the_tables_are_published_if_the_report_fails(scenario_dict, tmp_path, monkeypatch):
    monkeypatch.setattr(page, "write_report", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run_study(scenario_dict, tmp_path / "out")
    assert len(fedmia.load(tmp_path / "out").summary) == 2


def test_an_audit_may_have_more_runs_than_the_study_has_trials(scenario_dict):
    scenario_dict["federation"]["partition"] = "dirichlet"
    results = run_study(
        scenario_dict, trials=1, defenses=[LOCAL_DP], audit={"canaries": 20, "runs": 8}
    )
    assert results.audit["runs"].tolist() == [8]


def test_a_repeated_sweep_keeps_the_defaults_that_follow_it(
    scenario_dict, hospitals, tmp_path, monkeypatch
):
    monkeypatch.chdir(hospitals.parent)
    scenario_dict["data"]["path"] = hospitals.name
    first = run_study(
        scenario_dict, tmp_path / "out", sweep={"training.optimizer": ["adam", "sgd"]}
    )
    repeated = fedmia.run(fedmia.Scenario.from_file(tmp_path / "out" / "run.json"), workers=1)
    pd.testing.assert_frame_equal(repeated.summary, first.summary)
    rates = [cell["scenario"]["training"]["learning_rate"] for cell in repeated.run["cells"]]
    assert rates == [0.01, 0.3]


def test_renamed_site_files_do_not_reuse_the_other_sites_models(scenario_dict, hospitals, tmp_path):
    sites = tmp_path / "sites"
    sites.mkdir()
    for name, (_, frame) in zip("bc", pd.read_csv(hospitals).groupby("hospital"), strict=True):
        frame.drop(columns="hospital").to_csv(sites / f"{name}.csv", index=False)
    scenario_dict |= {"data": {"path": sites / "*.csv", "label": "diagnosis"}, "subpopulations": {}}
    scenario_dict |= {"game": {"member_groups": ["b"]}, "trials": 2}
    run_study(scenario_dict, tmp_path / "out")
    (sites / "b.csv").rename(sites / "a.csv")
    (sites / "c.csv").rename(sites / "b.csv")
    reused = run_study(scenario_dict, tmp_path / "out")
    pd.testing.assert_frame_equal(reused.summary, run_study(scenario_dict).summary)


def test_a_directory_with_another_tools_run_json_is_rejected(scenario_dict, tmp_path):
    output_path = tmp_path / "out"
    output_path.mkdir()
    (output_path / "run.json").write_text('{"mine": 1}')
    with pytest.raises(fedmia.InputError, match=r"has its own run\.json"):
        run_study(scenario_dict, output_path)
    assert [path.name for path in output_path.iterdir()] == ["run.json"]
