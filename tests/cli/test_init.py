import tomllib

import pandas as pd
import pytest
from typer.testing import CliRunner

from fedmia.cli import app


def invoke_cli(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments])


@pytest.mark.parametrize("options", [[], ["--subject", "Patient ID"]])
def test_generated_scenario_runs_unmodified(hospitals, tmp_path, options):
    frame = pd.read_csv(hospitals).rename(columns={"hospital": 'the "site"\\ 🏥'})
    frame["Patient ID"] = [f"P{row // 4}-{row % 2}" for row in frame.index]
    frame["admitted"] = pd.date_range("2020-01-01", periods=len(frame))
    frame.loc[0, 'the "site"\\ 🏥'] = "tiny"
    export_path = tmp_path / "ward export.xlsx"
    frame.to_excel(export_path, index=False)
    scenario_path = tmp_path / "studies/first.toml"
    scenario_path.parent.mkdir()
    arguments = (
        "init",
        export_path,
        "--label",
        "diagnosis",
        "--group",
        'the "site"\\ 🏥',
        "--out",
        scenario_path,
    )
    output = " ".join(invoke_cli(*arguments, *options).stdout.split())
    for fragment in ("Rows: 240", "south (120)", "ill (", "ward 3 categories", "admitted dates"):
        assert fragment in output
    assert "Subjects: 120" in output
    assert ("data.subject is set" in output) == (not options)
    result = invoke_cli(
        "run",
        scenario_path,
        "--out",
        tmp_path / "out",
        "--set=trials=1",
        "--set=tuning=false",
        "--set=federation.rounds=1",
        "--workers=1",
    )
    assert result.exit_code == 0, result.stderr
    original_content = scenario_path.read_bytes()
    result = invoke_cli(*arguments)
    assert (result.exit_code, scenario_path.read_bytes()) == (2, original_content)


def test_invalid_label_is_reported_and_no_file_is_written(hospitals, tmp_path):
    result = invoke_cli("init", hospitals, "--label", "diagnoses", "--out", tmp_path / "a.toml")
    assert (result.exit_code, "did you mean 'diagnosis'" in result.stderr) == (2, True)
    assert not (tmp_path / "a.toml").exists()


def test_init_writes_sentinels_and_drops_identifiers_without_control_characters(
    hospitals, tmp_path
):
    frame = pd.read_csv(hospitals).replace({"north": "north\x1b]0;title\x07"})
    frame.loc[:4, "age"] = 999
    frame = frame.rename(columns={"age": "age\x7f\x9b"})
    frame["surname"] = [f"Name{row % 40}" for row in frame.index]
    frame["Patient ID"] = [f"P{row}" for row in frame.index]
    frame.to_csv(hospitals, index=False)
    scenario_path = tmp_path / "scenario.toml"
    result = invoke_cli(
        "init", hospitals, "--label=diagnosis", "--group=hospital", "--out", scenario_path
    )
    assert "reads 999 in column 'age\\x7f\\x9b' as missing" in result.stdout
    assert result.stdout.replace("\n", "").isprintable()
    text = scenario_path.read_text(encoding="utf-8")
    assert text.replace("\n", "").isprintable()
    data = tomllib.loads(text)["data"]
    assert data["missing_by_column"] == {"age\x7f\x9b": ["999"]}
    assert (data["drop"], "subject" in data) == (["surname", "Patient ID"], False)


def write_scenario(frame, tmp_path, *options):
    frame.to_csv(tmp_path / "table.csv", index=False)
    result = invoke_cli("init", tmp_path / "table.csv", *options, "--out", tmp_path / "a.toml")
    assert result.exit_code == 0, result.stderr
    return tomllib.loads((tmp_path / "a.toml").read_text()), result.stdout


def test_each_of_several_sites_is_a_client(hospitals, tmp_path):
    frame = pd.read_csv(hospitals)
    frame["hospital"] = ["tiny", *(f"site {row % 8}" for row in frame.index[1:])]
    scenario, _ = write_scenario(frame, tmp_path, "--label=diagnosis", "--group=hospital")
    assert scenario["game"]["member_groups"] == 6
    assert scenario["federation"] == {"partition": "group", "rounds": 20}
    assert (scenario["tuning"], scenario["model"]) == ({}, {})


@pytest.mark.parametrize(("label", "task"), [("marker", "regression"), ("ward", None)])
def test_task_is_proposed_from_the_label(hospitals, tmp_path, label, task):
    scenario, output = write_scenario(pd.read_csv(hospitals), tmp_path, f"--label={label}")
    assert scenario["data"].get("task") == task
    assert ("data.task is regression" in output) == bool(task)


def test_free_text_is_used_only_if_there_is_no_other_feature(hospitals, tmp_path):
    frame = pd.read_csv(hospitals)
    frame["note"] = [f"the patient was seen on day {row}" for row in frame.index]
    scenario, output = write_scenario(frame, tmp_path, "--label=diagnosis")
    assert scenario["data"]["drop"] == ["note"]
    assert "--set data.text='note'" in output
    (tmp_path / "a.toml").unlink()
    scenario, _ = write_scenario(frame[["note", "diagnosis"]], tmp_path, "--label=diagnosis")
    assert (scenario["data"]["text"], "drop" in scenario["data"]) == ("note", False)
