"""From a table of several sites to a decision, in the terminal and in a browser."""

import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
from typer.testing import CliRunner

import fedmia
from fedmia.cli import app
from fedmia.report.decision import list_statements
from tests.browser import inspect_report, requires_browser
from tests.support import run_study

TUTORIAL = Path(__file__).parents[2] / "docs" / "tutorial.md"


def write_sites(path):
    rng = np.random.default_rng(0)
    sites = rng.integers(4, size=3200)
    age = rng.normal(60 + 3 * sites, 12).round()
    marker = rng.normal(size=len(sites)).round(2)
    is_ill = (age - 65) / 12 + marker + rng.normal(size=len(sites)) > 0
    frame = {
        "age": age,
        "marker": marker,
        "hospital": np.array(["North", "South", "East", "West"])[sites],
        "diagnosis": np.where(is_ill, "ill", "well"),
    }
    pd.DataFrame(frame).to_csv(path, index=False)


@requires_browser
def test_the_tutorial_reaches_a_recommendation_in_two_commands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fedmia.report.page._MAX_FIGURES", 1)
    write_sites("patients.csv")
    first_block = re.search(r"```sh\n(.*?)```", TUTORIAL.read_text(encoding="utf-8"), re.DOTALL)[1]
    init_command, run_command = (
        shlex.split(line, comments=True) for line in first_block.splitlines()
    )
    assert CliRunner().invoke(app, init_command[1:]).exit_code == 0
    result = CliRunner().invoke(app, [*run_command[1:], "--workers", "1"])
    assert result.exit_code == 0
    results = fedmia.load(run_command[run_command.index("--out") + 1])
    rows = results.recommendation.query("against == 'held_out'")
    assert rows["label"].str.startswith("local_dp, ε = ").tolist() == [True, True]
    first_screen = inspect_report(
        results.folder / "report.html",
        tmp_path,
        'return document.querySelector("#decision").innerText',
    )
    for text in (first_screen, result.stdout):
        text = " ".join(text.split())
        assert all(statement.details in text for statement in list_statements(results))
        assert f"Use {rows['label'].iloc[0]}" in text
        assert "Most exposed hospital" in text
        assert "Attacks by a participant" in text
    assert (results.folder / "figures" / "frontier-1.pdf").exists()


@requires_browser
def test_the_decision_stays_short_with_100_cells(scenario_dict, tmp_path, monkeypatch):
    monkeypatch.setattr("fedmia.report.page._MAX_FIGURES", 1)
    results = run_study(
        scenario_dict,
        tmp_path / "out",
        trials=5,
        federation={"clients": 1, "rounds": 1, "local_steps": 20},
        recommendation={"max_advantage": 1, "max_utility_loss": 1},
        sweep={"training.learning_rate": np.geomspace(1e-4, 0.3, 100)},
    )
    statements = list_statements(results)
    assert "of 100 cells the model did not learn" in statements[0].verdict
    text = inspect_report(
        results.folder / "report.html",
        tmp_path,
        'return document.querySelector("#decision").innerText',
    )
    assert len(text.split()) < 400
    assert results.comparisons["baseline_cell"].nunique() <= 4
