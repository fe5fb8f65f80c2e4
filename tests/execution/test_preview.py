"""`fedmia plan`."""

from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

import fedmia
from fedmia.cli import app
from fedmia.execution.preview import _STARTUP_AND_REPORT_SECONDS
from fedmia.simulation.final_model import FinalModel
from fedmia.training.trainer import Trainer
from tests.support import run_study


def test_the_plan_agrees_with_the_run(scenario_dict):
    scenario_dict |= {"trials": 5, "attacks": ["loss", {"kind": "isolation", "observer": "server"}]}
    scenario_dict |= {
        "federation": {"partition": "group"},
        "defenses": ["none", {"kind": "central_dp", "epsilon": 8}],
    }
    plan_summary = fedmia.plan(fedmia.Scenario(**scenario_dict), workers=1)
    undefended, central = plan_summary.cells.itertuples()
    row = run_study(scenario_dict).summary.iloc[-1]
    assert (central.epsilon, central.most_noise) == (row["epsilon"], row["noise_multiplier"])
    assert (central.federations, central.clients, central.most_members) == (12, 1, 60)
    assert (central.bounds_held_out, central.bounds_outsiders) == ("model", "model")
    assert undefended.bounds_held_out == ""
    assert plan_summary.groups == [{"north": 120, "south": 120}]
    assert "even a perfect attack on outsiders needs" in plan_summary.warnings[0]
    assert plan_summary.seconds > 0


@pytest.mark.parametrize(
    ("changes", "warning"),
    [
        (["trials=4"], "give no verdict"),
        (["attacks=['lira']", "warmup=2"], "request 16 warm-up trials"),
    ],
)
def test_plan_command_warns_about_too_few_trials(changes, warning):
    result = CliRunner().invoke(
        app, ["plan", "smoke", "--workers=1", *(f"--set={change}" for change in changes)]
    )
    assert result.exit_code == 0
    assert warning in result.stdout
    assert "federations, about" in result.stdout


def test_time_estimate_extrapolates_fixed_round_and_step_costs(scenario_dict, monkeypatch):
    """On a simulated clock, the estimate equals the time that the run takes."""
    clock = SimpleNamespace(seconds=0.0)
    train = Trainer.train
    measure_utility = FinalModel.measure_utility

    def train_with_cost(self, weights, jobs, *arguments):
        clock.seconds += sum(3 + 0.5 * jobs.step_counts)
        return train(self, weights, jobs, *arguments)

    def measure_utility_with_cost(self, *arguments):
        clock.seconds += 11
        return measure_utility(self, *arguments)

    monkeypatch.setattr(Trainer, "train", train_with_cost)
    monkeypatch.setattr(FinalModel, "measure_utility", measure_utility_with_cost)
    monkeypatch.setattr(
        "fedmia.execution.preview.time", SimpleNamespace(perf_counter=lambda: clock.seconds)
    )
    scenario_dict |= {
        "trials": 10,
        "attacks": ["loss", {"kind": "isolation", "observer": "server"}],
        "federation": {"clients": 2, "rounds": 7, "local_steps": 5},
    }
    run_study(scenario_dict)
    expected_seconds = _STARTUP_AND_REPORT_SECONDS + clock.seconds
    plan_summary = fedmia.plan(fedmia.Scenario(**scenario_dict), workers=1, device="cpu")
    assert plan_summary.seconds == pytest.approx(expected_seconds)
