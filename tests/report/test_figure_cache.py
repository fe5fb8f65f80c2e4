"""A figure is rendered again if and only if one of its inputs changes."""

import subprocess
import sys
from dataclasses import replace

import matplotlib
import numpy as np
import pandas as pd
import pytest

from fedmia.report import rendering
from fedmia.report.figure_cache import load_or_render_figures
from fedmia.report.figures import Panel
from fedmia.storage import blob_cache
from tests.support import run_study

# More rows than the `repr` of a frame or of an array shows.
ROWS = pd.DataFrame({"client": np.arange(2000) % 2, "group": "a", "class": "b", "members": 1.0})
PANEL = Panel("draw", ROWS, 1.4, {"by": "group"})


@pytest.fixture
def rendered_figures(monkeypatch):
    """Replace rendering with a stub whose output differs in every call."""
    figures = []

    def render_figure(panels):
        figures.append(panels)
        return {"svg": b"svg\n%d" % len(figures), "pdf": b"pdf\n%d" % len(figures)}

    monkeypatch.setattr(rendering, "render_figure", render_figure)
    return figures


def change_value(column, value):
    rows = ROWS.copy()
    rows.loc[1000, column] = value
    return replace(PANEL, rows=rows)


@pytest.mark.parametrize(
    "panels",
    [
        [change_value("members", np.nextafter(1, 2))],
        [change_value("members", np.nan)],
        [change_value("group", "a ")],
        [replace(PANEL, rows=ROWS[::-1])],
        [replace(PANEL, rows=ROWS.set_axis(["client", "class", "group", "members"], axis=1))],
        [replace(PANEL, rows=ROWS.astype({"group": "category"}))],
        [replace(PANEL, kind="risk")],
        [replace(PANEL, height=1.5)],
        [replace(PANEL, options={"by": "class"})],
        [PANEL, PANEL],
    ],
)
def test_only_the_changed_figure_is_rendered(panels, rendered_figures, tmp_path):
    [original] = load_or_render_figures([[PANEL]], tmp_path, 1)
    changed, unchanged = load_or_render_figures([panels, [PANEL]], tmp_path, 1)
    assert unchanged == original != changed
    assert len(rendered_figures) == 2


def test_a_change_in_source_or_library_version_changes_the_key(tmp_path, monkeypatch):
    monkeypatch.setattr(blob_cache, "_hash_code", blob_cache._hash_code.__wrapped__)
    monkeypatch.setattr(blob_cache, "files", lambda _: tmp_path)
    (tmp_path / "report").mkdir()
    keys = set()
    for source, version in (("a = 1", "1"), ("a = 2", "1"), ("a = 2", "2")):
        (tmp_path / "report/style.py").write_text(source)
        monkeypatch.setattr(blob_cache, "version", {"matplotlib": version}.get)
        keys.add(blob_cache.compute_blob_key([], ("matplotlib",)))
    assert len(keys) == 3


def test_a_corrupt_entry_is_rendered_again(rendered_figures, tmp_path):
    load_or_render_figures([[PANEL]], tmp_path, 1)
    [path] = tmp_path.glob("figures/*.pdf")
    path.write_bytes(path.read_bytes()[:-1])
    for _ in range(2):
        assert load_or_render_figures([[PANEL]], tmp_path, 1) == [
            {"svg": b"svg\n2", "pdf": b"pdf\n2"}
        ]


def test_unused_entries_are_deleted(rendered_figures, tmp_path):
    load_or_render_figures([[PANEL], [PANEL, PANEL]], tmp_path, 1)
    load_or_render_figures([[PANEL]], tmp_path, 1)
    assert len(list(tmp_path.glob("figures/*"))) == 2


def test_rendering_ignores_the_index_and_the_callers_style():
    expected = rendering.render_figure([PANEL])
    with matplotlib.rc_context({"axes.facecolor": "red"}):
        panel = replace(PANEL, rows=ROWS.set_axis([0] * len(ROWS)))
        assert rendering.render_figure([panel]) == expected
        assert matplotlib.rcParams["axes.facecolor"] == "red"


def test_an_unchanged_report_does_not_import_matplotlib(scenario_dict, tmp_path):
    results = run_study(scenario_dict, tmp_path / "out", trials=2, federation={"rounds": 1})
    expected = {path: path.read_bytes() for path in results.folder.glob("figures/*")}
    for path in expected:
        path.unlink()
    code = "import sys, fedmia; fedmia.write_report(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, results.folder], text=True)
    assert "matplotlib" not in modules.split()
    assert expected
    assert {path: path.read_bytes() for path in expected} == expected
