"""The output directory is private where it must be, safe to display, and stays readable."""

import errno
import os
import shutil
import stat
from pathlib import Path
from typing import ClassVar
from xml.etree import ElementTree

import pandas as pd
import pytest

import fedmia
from fedmia.report import page
from fedmia.report.findings import list_findings
from fedmia.report.terminal import print_results
from fedmia.storage.output_directory import open_output_directory
from tests.support import run_study, write_hospitals

FORMAT_1 = Path(__file__).with_name("format_1")


@pytest.fixture
def no_figures(monkeypatch):
    monkeypatch.setattr(page, "_MAX_FIGURES", 0)


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_per_record_output_is_owner_only_under_any_umask(scenario_dict, tmp_path, no_figures):
    umask = os.umask(0)
    try:
        for seed in (0, 1):
            run_study(scenario_dict, tmp_path / "out", trials=1, seed=seed)
    finally:
        os.umask(umask)
    private_names = {"scores", "exposure", "cache"}
    paths = [path for path in tmp_path.glob("out/**/*") if private_names & set(path.parts[-3:])]
    paths = [path for path in paths if path.name not in ("README", "lock")]
    assert tmp_path / "out/earlier/1/scores/cell-0.parquet" in paths
    assert {(path.is_dir(), get_mode(path)) for path in paths} == {(True, 0o700), (False, 0o600)}


def test_the_report_contains_no_absolute_path(scenario_dict, tmp_path, no_figures):
    paths = []
    for name in ("site one", "site two"):
        (tmp_path / name).mkdir()
        paths.append(str(write_hospitals(tmp_path / name / "export.csv")))
    (tmp_path / "code.py").write_text(
        "def read(message, context, call_next): open(__file__ + '.absent')"
    )
    sweep = {"data.path": paths, "federation.mods": [[], [f"{tmp_path}/code.py:read"]]}
    with pytest.raises(fedmia.StudyError):
        run_study(scenario_dict, tmp_path / "out", trials=1, sweep=sweep)
    for name in ("report.html", "summary.md", "summary.tex", "summary.csv"):
        text = (tmp_path / "out" / name).read_text(encoding="utf-8")
        assert tmp_path.name not in text
        assert "site two/export.csv" in text


def test_swept_defense_paths_are_shown_without_their_common_directory(scenario_dict, monkeypatch):
    monkeypatch.setattr(fedmia.Defense, "kinds", dict(fedmia.Defense.kinds))

    class Masked(fedmia.Defense):
        kind: str = "masked"
        mask: Path

        def end_round(self, step):
            pass

    defense_entry = {"kind": "masked", "mask": ["/home/study/a.npy", "/home/study/b.npy"]}
    summary = run_study(scenario_dict, trials=1, defenses=[defense_entry]).summary
    assert set(summary["defense.mask"]) == {"a.npy", "b.npy"}


def test_control_characters_reach_neither_figures_nor_the_terminal(scenario_dict, tmp_path, capsys):
    names = {"north": "\x1b]0;title\x07", "south": "a\x00b\x9b\u202e\uffff"}
    frame = pd.read_csv(scenario_dict["data"]["path"]).replace({**names, "ill": "\x08ill"})
    frame["\x1b[2J"] = None
    results = run_study(
        scenario_dict, tmp_path, trials=2, data={"frame": frame, "label": "diagnosis"}
    )
    print_results(results)
    figures = list(tmp_path.glob("figures/*.svg"))
    texts = [" ".join(ElementTree.parse(path).getroot().itertext()) for path in figures]
    assert any(r"\x1b]0;title\x07" in text for text in texts)
    output = "".join(capsys.readouterr()) + (tmp_path / "report.html").read_text(encoding="utf-8")
    assert r"\x1b[2J" in output
    assert not set("\x1b\x07\x08\x9b\u202e") & set(output)
    assert names["north"] in set(fedmia.load(tmp_path).risk["value"])


def test_the_findings_do_not_depend_on_the_imported_classes(scenario_dict, tmp_path, no_figures):
    with pytest.MonkeyPatch.context() as patch:
        for family in (fedmia.Attack, fedmia.Defense):
            patch.setattr(family, "kinds", dict(family.kinds))

        class Frequency(fedmia.Attack):
            kind: str = "frequency"
            uses_model: ClassVar[bool] = False
            uses_history: ClassVar[bool] = True
            scale: float = 1

            def observe(self, view):
                return 0.0 * view.labels

            def decide(self, statistics, history):
                return statistics + sum(trial.draw.roles == 0 for trial in history.trials)

        class Halving(fedmia.Defense):
            kind: str = "halving"

            def serve(self, logits, service):
                return logits / 2

        attacks = ["loss", *({"kind": "frequency", "scale": scale} for scale in (1, 2))]
        game = {"member_groups": ["north"]}
        run_study(scenario_dict, tmp_path, attacks=attacks, game=game, defenses=["halving"])
    expected = (tmp_path / "report.html").read_text(encoding="utf-8")
    sentences = " ".join(list_findings(fedmia.write_report(tmp_path)))
    assert (tmp_path / "report.html").read_text(encoding="utf-8") == expected
    assert ("frequency" in sentences, "answers (halving)" in sentences) == (False, True)


@pytest.mark.parametrize(
    "error", [BlockingIOError(errno.EAGAIN, "fork"), PermissionError(errno.EACCES, "read", "/data")]
)
def test_an_unrelated_os_error_is_not_reported_as_a_write_error(tmp_path, error):
    with pytest.raises(type(error)) as raised, open_output_directory(tmp_path):
        raise error
    assert raised.value is error


def test_results_of_format_1_load_completely(tmp_path, no_figures):
    directory = shutil.copytree(FORMAT_1, tmp_path / "results")
    results = fedmia.write_report(directory)
    stored = pd.read_csv(directory / "summary.csv")
    pd.testing.assert_series_equal(results.summary["advantage"], stored["advantage"])
    attack_inputs = dict(results.summary[["attack", "attack_input"]].values)
    assert attack_inputs == {"loss": "model", "blind": "none", "mean_loss": "training_loss"}
    assert list_findings(results) == (directory / "findings.txt").read_text("utf-8").splitlines()
    assert len(results.scores(0)) == 5 * len(results.exposure(0)) == 5 * 40
    assert results.weights(0, 0)["0.weight"].shape == (2, 5)
    assert get_mode(directory / "scores") == 0o700
    assert (directory / "run.json").read_bytes() == (FORMAT_1 / "run.json").read_bytes()


@pytest.mark.parametrize("name", ["format_1", "format_2", "format_3"])
def test_earlier_formats_render_with_the_new_columns_empty(scenario_dict, tmp_path, name):
    current = run_study(scenario_dict, trials=2)
    directory = shutil.copytree(FORMAT_1.with_name(name), tmp_path / "results")
    results = fedmia.write_report(directory)
    for table_name in ("summary", "trials"):
        table = getattr(results, table_name)
        stored = pd.read_csv(directory / f"{table_name}.csv").select_dtypes("number")
        stored = stored.dropna(axis=1, how="all")
        pd.testing.assert_frame_equal(table[stored.columns], stored)
        stored_columns = pd.read_csv(directory / f"{table_name}.csv").columns
        new_columns = getattr(current, table_name).columns.difference(
            [*stored_columns, "attack_input"]
        )
        assert "held_out_auroc" in new_columns
        assert table[new_columns].isna().all(axis=None)
    assert results.distances.empty == (name != "format_3")
    assert results.recommendation.empty
    assert "no utility measurements" in (directory / "report.html").read_text(encoding="utf-8")
    assert list_findings(results) == (directory / "findings.txt").read_text("utf-8").splitlines()
    assert len(results.scores(0)) == 5 * len(results.exposure(0)) == 5 * 40
    assert results.weights(0, 0)["0.weight"].shape == (2, 5)
    assert (directory / "figures" / "advantage-1.svg").exists()
