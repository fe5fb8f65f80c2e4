import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import psutil
import pytest
import torch
from typer.testing import CliRunner

from fedmia.cli import app
from fedmia.privacy.mechanism import Mechanism

QUICKSTART_PATH = Path(__file__).parents[2] / "scenarios" / "quickstart.toml"


def invoke_cli(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments])


def test_quickstart_reproduces_the_bound_violation(tmp_path):
    command = [sys.executable, "-m", "fedmia", "run", QUICKSTART_PATH, "--out", tmp_path, "--table"]
    process = subprocess.run(command, capture_output=True, encoding="utf-8", check=True)
    summary = pd.read_csv(tmp_path / "summary.csv").fillna({"exceeds": ""})
    [row] = summary[
        (summary["defense.epsilon"] == 0.5)
        & (summary["game"] == "mixture")
        & (summary["attack"] == "loss")
        & (summary["against"] == "outsiders")
    ].to_dict("records")
    assert {"yeom", "erlingsson", "tight"} <= set(row["exceeds"].split())
    assert abs(row["record_part"]) < 0.01
    assert 0.495 < row["epsilon"] <= 0.5
    assert set(summary[summary["bound_applies"]]["game"]) == {"mixture", "iid"}
    assert set(summary[summary["bound_applies"]]["exceeds"]) == {""}
    assert "yeom erlingsson tight mechanism" in process.stdout
    assert "left" in process.stderr
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "Under local_dp at ε = 0.5, the combined attack" in page
    assert "The shift bound holds on non-IID data" in page
    assert set(summary["defense"]) == {"none", "local_dp", "central_dp", "digestive"}
    kinds = {path.stem.partition("-")[0] for path in (tmp_path / "figures").glob("*.pdf")}
    assert kinds == {
        *("frontier", "advantage", "parts", "roc", "tradeoff"),
        *("risk", "utility", "draw", "learning"),
    }
    assert json.loads((tmp_path / "run.json").read_bytes())["format_version"] == 4


def test_second_demo_stays_below_the_shift_bound(tmp_path):
    settings = ["defenses=[{kind='local_dp', epsilon=2}]", "sweep={'game.shift'=[0.4, 0.8]}"]
    result = invoke_cli(
        "run", "shift-bound", "--out", tmp_path, *(f"--set={setting}" for setting in settings)
    )
    assert result.exit_code == 0
    rows = pd.read_csv(tmp_path / "summary.csv").query("attack == 'loss'")
    assert rows["exceeds"].str.contains("mechanism").tolist() == [True, True]
    assert (rows["advantage"] < rows["bound_shift"]).all()
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "The shift bound allows for non-IID data" in page
    assert (tmp_path / "figures" / "shift-1.pdf").exists()


def test_mechanism_without_noise_raises_the_alarm(tmp_path, monkeypatch):
    features = torch.rand(120, 40, generator=torch.Generator().manual_seed(0)).numpy()
    pd.DataFrame(features).assign(y=[0, 1, 2] * 40).to_csv(tmp_path / "noise.csv", index=False)
    scenario = tmp_path / "study.toml"
    scenario.write_text("""
        data = { path = "noise.csv", label = "y" }
        subpopulations = { kind = "random" }
        federation = { clients = 1, rounds = 1, local_steps = 200 }
        defenses = [{ kind = "local_dp", epsilon = 0.5 }]
    """)
    arguments = ("run", scenario, "--out", tmp_path / "out", "--workers", 1)
    assert invoke_cli(*arguments).exit_code == 0
    shutil.rmtree(tmp_path / "out/cache")
    monkeypatch.setattr(Mechanism, "noise_deviation", 0.0)
    result = invoke_cli(*arguments)
    assert result.exit_code == 3
    assert "ALARM" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "exit_code", "message"),
    [
        (["--set", "game.member=3"], 2, "game.member: unknown key; did you mean 'members'?"),
        (["--set", "game.members=9000"], 2, "game.members: 9000 members cannot be drawn"),
        (["--set", "data.path=absent.csv", "--set", "data.label=y"], 2, "cannot read absent.csv"),
        (["--set", "model.hidden=[10000, 10000]"], 2, "model.hidden"),
        (["--out", QUICKSTART_PATH], 2, "out: cannot write"),
        (["--set", "training.learning_rate=1e38", "--set", "trials=1"], 1, "diverged"),
    ],
)
def test_failures_set_the_exit_code_and_print_a_message(tmp_path, arguments, exit_code, message):
    result = invoke_cli("run", QUICKSTART_PATH, "--out", tmp_path, "--workers", 1, *arguments)
    assert (result.exit_code, type(result.exception)) == (exit_code, SystemExit)
    assert message in result.stderr


def test_unavailable_cuda_device_is_an_input_error(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    result = invoke_cli("run", QUICKSTART_PATH, "--out", tmp_path, "--device", "cuda")
    assert (result.exit_code, "no CUDA device" in result.stderr) == (2, True)


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_stopped_run_terminates_workers_and_publishes_finished_cells(tmp_path, stop_signal):
    command = [sys.executable, "-m", "fedmia", "run", QUICKSTART_PATH, "--out", tmp_path]
    settings = [
        "defenses=[{kind='none'}]",
        "sweep={'federation.rounds'=[1, 2, 20000]}",
        "attacks=['loss']",
    ]
    process = psutil.Popen([*command, "--workers=2", *(f"--set={setting}" for setting in settings)])
    try:
        # The second cell's file is created after the first cell has finished.
        while not (tmp_path / "unfinished/exposure/cell-1.parquet").exists():
            assert process.poll() is None
            time.sleep(0.1)
        workers = process.children()
        process.send_signal(stop_signal)
        assert process.wait(30) != 0
        _, remaining_workers = psutil.wait_procs(workers, timeout=10)
        assert [
            worker for worker in remaining_workers if worker.status() != psutil.STATUS_ZOMBIE
        ] == []
        assert len(workers) == 4  # Two train and two score.
        assert (tmp_path / "summary.csv").exists() == (stop_signal != signal.SIGKILL)
    finally:
        if process.poll() is None:
            process.kill()


def test_bounds_prints_the_expected_values():
    result = invoke_cli("bounds", "--epsilon", 0.1, "--delta", 1e-5)
    assert [line.split()[:2] for line in result.stdout.splitlines()[:3]] == [
        ["yeom", "0.1051709"],
        ["erlingsson", "0.0951716"],
        ["tight", "0.0499679"],
    ]
    result = invoke_cli(
        "bounds", "--epsilon", 4.2137, "--sampling-rate", 0.02, "--steps", 500, "--members", 9
    )
    values = {name: float(value) for name, value in map(str.split, result.stdout.splitlines())}
    assert (values["mechanism"], values["noise_multiplier"]) == pytest.approx((0.3627, 1), abs=2e-3)
    assert values["group"] == 1


@pytest.mark.parametrize(
    "arguments",
    [["0"], ["-1"], ["nan"], ["1", "--delta", "1"], ["1", "--delta", "nan"], ["1", "--steps", "3"]],
)
def test_bounds_rejects_invalid_arguments(arguments):
    result = invoke_cli("bounds", "--epsilon", *arguments)
    assert (result.exit_code, result.stderr[:7]) == (2, "error: ")


@pytest.mark.parametrize("command", ["bound", "bounds"])
@pytest.mark.parametrize(
    ("arguments", "name", "expected"),
    [
        ("--epsilon .5 --shift .2", "bound_shift", 0.2449),
        ("--epsilon .5 --shift .2", "bound_shift_any_weights", 0.2 + 0.8 * 0.2449),
        ("--epsilon .5 --member-weights .8,.2 --non-member-weights .5,.5", "bound_shift", 0.3092),
        ("--epsilon .5 --member-weights a=.8,b=.2 --non-member-weights b=1", "shift", 0.8),
        ("--noise-multiplier 5.3 --sampling-rate .02 --steps 5000", "epsilon", 2.1432),
        ("--max-advantage .4621225 --shift .2", "max_epsilon", 1),
    ],
)
def test_bound_prints_the_shift_bound_and_its_inverse(command, arguments, name, expected):
    lines = invoke_cli(command, *arguments.split()).stdout.splitlines()
    values = dict(line.split(maxsplit=1) for line in lines)
    assert float(values[name]) == pytest.approx(expected, abs=5e-4)


def test_bound_says_when_no_epsilon_meets_the_target():
    result = invoke_cli("bound", "--max-advantage", 0.2, "--shift", 0.3)
    assert (result.exit_code, result.stdout.split()[2:4]) == (0, ["max_epsilon", "none"])
    assert "No ε meets the target" in result.stderr


def test_bound_does_not_call_a_target_infeasible_that_a_noise_multiplier_meets():
    options = ("--sampling-rate", 1, "--steps", 1, "--delta", 0.01)
    result = invoke_cli("bound", "--max-advantage", 0.001, "--shift", 0, *options)
    assert "min_noise_multiplier meets the target" in result.stderr
    assert "No ε meets the target" not in result.stderr


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (".5,.6", "--member-weights: must sum to 1"),
        ("half,half", "--member-weights: expected 0.8,0.2"),
        ("a=.5,a=.5", "--member-weights: name every group once"),
    ],
)
def test_bound_rejects_invalid_weights_by_option(weights, message):
    arguments = ("--epsilon", 1, "--member-weights", weights, "--non-member-weights", "1,0")
    result = invoke_cli("bound", *arguments)
    assert (result.exit_code, message in result.stderr) == (2, True)


def test_help_and_bounds_import_no_heavy_library():
    code = "import sys, fedmia.cli; print({'numpy', 'torch', 'pydantic'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code]).strip() == b"set()"
