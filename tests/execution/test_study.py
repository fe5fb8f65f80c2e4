"""Whole studies: reproducibility, stored results, accounting and failure handling."""

import gc
import os

import numpy as np
import pandas as pd
import psutil
import pytest
import torch
from sklearn.metrics import roc_auc_score

import fedmia
from fedmia.core import process_pool
from fedmia.execution.worker import BatchWorker
from fedmia.planning.plan import plan_study
from fedmia.privacy.accounting import compute_guarantee
from fedmia.privacy.mechanism import Mechanism
from fedmia.training.trainer import Trainer
from tests.support import run_study, write_hospitals

DEFENSES = [{"kind": "none"}, {"kind": "local_dp", "epsilon": 1}]


def test_one_seed_gives_the_same_files_with_one_worker_and_two(scenario_dict, tmp_path):
    for workers in (1, 2):
        run_study(
            scenario_dict,
            tmp_path / str(workers),
            workers,
            trials=19,
            attacks=["loss", "modified_entropy", "blind"],
            defenses=DEFENSES,
            federation={
                "partition": "dirichlet",
                "clients_per_round": 3,
                "local_epochs": 2,
                "rounds": 2,
            },
            sweep={"game.kind": ["mixture", "iid"]},
        )
    for name in ("summary.csv", "trials.csv", "scores/cell-1.parquet"):
        assert (tmp_path / "1" / name).read_bytes() == (tmp_path / "2" / name).read_bytes()


def test_more_trials_or_defenses_change_no_earlier_trial(scenario_dict):
    short_study = run_study(
        scenario_dict, trials=3, attacks=["loss", "blind"], defenses=DEFENSES[1:]
    ).trials
    long_study = run_study(
        scenario_dict, trials=12, attacks=["loss", "blind"], defenses=DEFENSES
    ).trials
    shared_trials = long_study[(long_study["cell"] == 1) & (long_study["trial"] < 3)].reset_index(
        drop=True
    )
    pd.testing.assert_frame_equal(
        short_study.drop(columns="cell"), shared_trials.drop(columns="cell")
    )


def test_the_stored_scores_and_weights_give_the_reported_metrics(
    scenario_dict, tmp_path, hospitals
):
    results = run_study(scenario_dict, tmp_path / "out", defenses=DEFENSES)
    scores = results.scores(1)
    source = pd.read_csv(hospitals)
    assert scores["role"].equals(results.scores(0)["role"])
    assert scores["group"].tolist() == source["hospital"][scores["row"] - 2].tolist()
    trial = scores[(scores["trial"] == 2) & (scores["role"] != "held_out")]
    auc = roc_auc_score(
        trial["role"] == "member", trial["model.loss"], sample_weight=trial["weight"]
    )
    reported = results.trials.query("cell == 1 and trial == 2 and against == 'outsiders'")
    assert reported["auc"].item() == pytest.approx(auc)

    model = torch.nn.Sequential(torch.nn.Linear(5, 8), torch.nn.ReLU(), torch.nn.Linear(8, 2))
    model.load_state_dict(
        {name: torch.tensor(array) for name, array in results.weights(1, 2).items()}
    )
    table = plan_study(fedmia.Scenario.from_dict(scenario_dict), 1)[0].game.population.table
    row_indices = trial["row"].to_numpy() - 2
    logits = model(torch.tensor(table.features[row_indices])).detach().numpy()
    margins = (logits[:, 1] - logits[:, 0]) * (2 * table.labels[row_indices] - 1)
    np.testing.assert_allclose(trial["model.loss"], margins, atol=1e-5)


def test_an_output_directory_round_trips_and_can_be_rerun(scenario_dict, tmp_path):
    defenses = [{"kind": "none"}, {"kind": "local_dp", "epsilon": [1, float("inf")]}]
    results = run_study(
        scenario_dict, tmp_path / "out", defenses=defenses, game={"member_groups": ["north"]}
    )
    loaded = fedmia.load(tmp_path / "out")
    pd.testing.assert_frame_equal(loaded.summary, results.summary)
    pd.testing.assert_frame_equal(loaded.trials, results.trials)
    pd.testing.assert_frame_equal(run_study(loaded.run["scenario"]).summary, results.summary)


@pytest.mark.parametrize("strength", [{"noise_multiplier": 2}, {"epsilon": 3}])
def test_unequal_clients_are_each_accounted_and_the_weakest_guarantee_is_reported(
    scenario_dict, tmp_path, strength
):
    sites = np.repeat(list("abcd"), [2, 10, 1000, 50])
    frame = pd.DataFrame({"x": np.arange(1062) % 7, "site": sites, "y": np.arange(1062) % 2})
    frame.to_csv(tmp_path / "sites.csv", index=False)
    scenario_dict |= {
        "trials": 1,
        "data": {"path": tmp_path / "sites.csv", "label": "y"},
        "subpopulations": {"column": "site"},
        "game": {"member_groups": list("abc")},
        "federation": {"partition": "group", "rounds": 3, "local_epochs": 1},
        "defenses": [{"kind": "local_dp", **strength}],
    }
    [cell_plan] = plan_study(fedmia.Scenario.from_dict(scenario_dict), 1)
    planned_guarantees = cell_plan.guarantees[cell_plan.cell.defense.local_training]
    expected_guarantees = []
    for members, rate, steps in ((1, 1, 3), (5, 1, 3), (500, 0.064, 45)):
        noise = planned_guarantees[members].mechanism.noise_multiplier
        mechanism = Mechanism(
            clip=1, noise_multiplier=noise, sampling_rate=rate, steps_per_round=steps
        )
        expected_guarantees.append(compute_guarantee(mechanism, 1e-5))
    row = run_study(scenario_dict).summary.iloc[0]
    assert row["epsilon"] == max(guarantee.epsilon for guarantee in expected_guarantees)
    assert row["epsilon_add_remove"] == max(
        guarantee.epsilon_add_remove for guarantee in expected_guarantees
    )
    assert row["bound_mechanism"] == max(guarantee.advantage for guarantee in expected_guarantees)
    if "epsilon" in strength:
        assert all(2.99 < guarantee.epsilon <= 3 for guarantee in expected_guarantees)
    assert np.isnan(row["advantage_low"])
    assert "no verdict" in row["bound_note"]


def test_bounds_apply_only_to_held_out_records_in_unbiased_games(scenario_dict):
    summary = run_study(
        scenario_dict,
        attacks=["loss", "mean_loss"],
        defenses=DEFENSES,
        game={"bias": 0.9},
        sweep={"game.kind": ["mixture", "iid", "biased"]},
    ).summary
    bounded_rows = summary[summary["bound_applies"]][["game", "defense", "attack", "against"]]
    assert bounded_rows.to_numpy().tolist() == [
        ["mixture", "local_dp", "loss", "held_out"],
        ["iid", "local_dp", "loss", "held_out"],
    ]
    has_parts = (summary["game"] == "mixture") & (summary["against"] == "outsiders")
    assert summary["record_part"].notna().equals(has_parts)


def test_single_class_clients_empty_clients_and_a_class_absent_from_training(
    scenario_dict, hospitals
):
    frame = pd.read_csv(hospitals)
    frame.loc[(frame["hospital"] == "south") & (frame["age"] > 60), "diagnosis"] = "dead"
    frame.to_csv(hospitals, index=False)
    results = run_study(
        scenario_dict,
        attacks=["loss", "modified_entropy"],
        game={"member_groups": ["north"]},
        federation={"clients": 50, "partition": "dirichlet", "alpha": 0.001, "rounds": 2},
    )
    assert results.summary[["advantage", "auc", "outsider_accuracy"]].notna().all(axis=None)
    assert results.summary["tpr_at_0_1pct_fpr"].isna().all()
    assert "has no members and does not train" in results.notes[0]


def test_a_changed_study_reuses_nothing_and_loses_nothing(scenario_dict, tmp_path, hospitals):
    output_path = tmp_path / "out"
    summaries = []
    for seed, epsilon, data_seed in ((0, 1, 0), (1, 1, 0), (1, 2, 0), (1, 2, 5), (1, 2, 5)):
        write_hospitals(hospitals, seed=data_seed)
        run_study(
            scenario_dict,
            output_path,
            seed=seed,
            defenses=[{"kind": "local_dp", "epsilon": epsilon}],
        )
        summaries.append((output_path / "summary.csv").read_bytes())
        (output_path / "notes.txt").write_text("mine")
    assert len(set(summaries)) == 4
    archives = sorted((output_path / "earlier").iterdir())
    assert [(directory / "summary.csv").read_bytes() for directory in archives] == summaries[:3]
    assert len(fedmia.load(archives[0]).scores(0)) == 6 * 240
    assert {path.name for path in output_path.iterdir()} == {
        *("report.html", "figures", "run.json", "trials.csv", "summary.csv", "scores", "cache"),
        *("earlier", "notes.txt", "exposure", "summary.md", "summary.tex"),
        *("risk.csv", "roc.csv", "learning.csv", "draw.csv", "distances.csv"),
        *("recommendation.csv", "tradeoff.csv", "rounds.csv", "utility.csv", "cost.csv"),
    }


def fail_in_second_cell(monkeypatch, owner, name, is_second, fail):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: fail() if is_second(*args) else original(*args))


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("cause", ["diverged", "ZeroDivisionError"])
def test_a_failed_cell_is_reported_and_the_others_are_kept(
    scenario_dict, tmp_path, monkeypatch, cause, workers
):
    if cause != "diverged":
        fail_in_second_cell(
            monkeypatch,
            Trainer,
            "train",
            lambda trainer, *_: trainer.settings.learning_rate > 1,
            lambda: 1 / 0,
        )
    sweep = {"training.learning_rate": [0.1, 1e30, 0.2]}
    with pytest.raises(
        fedmia.StudyError, match=rf"cell 1 \(none, training.learning_rate=.*{cause}"
    ):
        run_study(
            scenario_dict, tmp_path / "out", workers, training={"optimizer": "sgd"}, sweep=sweep
        )
    assert set(fedmia.load(tmp_path / "out").summary["cell"]) == {0, 2}
    assert not (tmp_path / "out/scores/cell-1.parquet").exists()
    assert "No result for cell 1" in (tmp_path / "out/report.html").read_text(encoding="utf-8")


def test_a_dead_worker_ends_the_run_and_keeps_the_previous_results(
    scenario_dict, tmp_path, monkeypatch
):
    expected_summary = run_study(scenario_dict, tmp_path / "out").summary
    monkeypatch.setattr(BatchWorker, "_simulate_group", lambda *_: os._exit(9))
    with pytest.raises(fedmia.StudyError, match="a worker process died"):
        run_study(scenario_dict, tmp_path / "out", 2, trials=30)
    pd.testing.assert_frame_equal(fedmia.load(tmp_path / "out").summary, expected_summary)


def test_an_interrupt_keeps_the_finished_cells(scenario_dict, tmp_path, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    fail_in_second_cell(
        monkeypatch,
        BatchWorker,
        "_simulate_group",
        lambda _, group, *__: group[0].cell_number == 1,
        interrupt,
    )
    with pytest.raises(KeyboardInterrupt):
        run_study(scenario_dict, tmp_path / "out", defenses=DEFENSES)
    results = fedmia.load(tmp_path / "out")
    assert set(results.summary["cell"]) == {0}
    assert results.failures == ["cell 1 (local_dp): the run was stopped"]


def test_studies_leave_no_memory_and_no_process_behind(scenario_dict, tmp_path):
    write_hospitals(tmp_path / "large.csv", rows=2000)
    scenario_dict["data"]["path"] = tmp_path / "large.csv"
    scenario_dict |= {"trials": 2, "federation": {"clients": 100, "rounds": 50, "local_steps": 1}}
    process = psutil.Process()
    memory_sizes = []
    children = process.children()
    for workers in (1, 2, 1, 1):
        run_study(scenario_dict, None, workers, defenses=DEFENSES)
        gc.collect()
        memory_sizes.append(process.memory_info().rss)
    assert memory_sizes[-1] - memory_sizes[0] < 20e6
    assert process.children() == children


def test_results_do_not_read_a_later_runs_scores(scenario_dict, tmp_path):
    first = run_study(scenario_dict, tmp_path / "out")
    mode = (tmp_path / "out").stat().st_mode
    run_study(scenario_dict, tmp_path / "out")
    assert (len(first.scores(0)), (tmp_path / "out").stat().st_mode) == (6 * 240, mode)
    run_study(scenario_dict, tmp_path / "out", seed=1)
    with pytest.raises(fedmia.InputError, match="another study"):
        first.scores(0)


def test_existing_user_files_are_not_replaced(scenario_dict, tmp_path):
    (tmp_path / "figures").mkdir()
    with pytest.raises(fedmia.InputError, match="has its own figures"):
        run_study(scenario_dict, tmp_path)


def test_spawned_workers_give_the_same_results(scenario_dict, monkeypatch):
    monkeypatch.setattr(process_pool, "_START_METHOD", "spawn")
    spawned, serial = (
        run_study(scenario_dict, None, workers, defenses=DEFENSES).summary for workers in (2, 1)
    )
    pd.testing.assert_frame_equal(spawned, serial, check_exact=True)
