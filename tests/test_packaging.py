import ast
import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from flwr.cli.build import build_fab_from_disk

from fedmia import flower_app
from fedmia.core import user_code

ROOT = Path(__file__).parents[1]


def test_the_wheel_runs_a_shipped_scenario_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for directory in ("fedmia", "scenarios"):
        shutil.copytree(ROOT / directory, source / directory, symlinks=True)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools.build_meta import build_wheel; build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    [wheel] = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    code = "import fedmia as f; f.run(f.Scenario.from_file('smoke'), 'out'); print(f.__file__)"
    environment = {**os.environ, "PYTHONPATH": str(site)}
    module_path = subprocess.check_output(
        [sys.executable, "-c", code], cwd=tmp_path, env=environment, text=True
    )
    assert Path(module_path.strip()).is_relative_to(site)
    assert (tmp_path / "out/report.html").exists()


@pytest.mark.parametrize(
    ("variable", "message"),
    [("UV=/bin/false", "Install Python 3.14"), ("UV=.uv/bin/uv", "Install uv")],
)
def test_make_names_the_missing_prerequisite(tmp_path, variable, message):
    for name in ("Makefile", ".python-version", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    command = ["make", "demo", "PYTHON=false", variable]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode != 0
    assert message in process.stderr


def test_the_source_parses_as_python_3_12():
    paths = list((ROOT / "fedmia").rglob("*.py"))
    assert all(ast.parse(path.read_bytes(), feature_version=(3, 12)) for path in paths)
    assert len(paths) > 100


def test_the_project_is_a_flower_app():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    components = project["tool"]["flwr"]["app"]["components"]
    assert [*map(user_code.load, components.values())] == [flower_app.server, flower_app.client]
    assert b"fedmia/flower_app.py" in build_fab_from_disk(ROOT)
