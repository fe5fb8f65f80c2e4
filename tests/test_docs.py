"""The manual's examples run, and its reference is the schema's."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from fedmia import Attack, Defense
from fedmia.cli import app
from fedmia.config import search_space
from fedmia.report import page as report_page
from tests.support import write_hospitals

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def list_code_blocks(page):
    return re.findall(r"```(\w+)\n(.*?)```", page.read_text(encoding="utf-8"), flags=re.DOTALL)


@pytest.fixture(autouse=True)
def isolated_directory(tmp_path, monkeypatch):
    """Examples register kinds of their own. Figures and the default search are tested elsewhere."""
    monkeypatch.chdir(tmp_path)
    for family in (Attack, Defense):
        monkeypatch.setattr(family, "kinds", dict(family.kinds))
    monkeypatch.setattr(report_page, "_MAX_FIGURES", 0)
    monkeypatch.setattr(
        search_space, "_FACTORS", dict.fromkeys(search_space._FACTORS, ((1,), (1,)))
    )


@pytest.mark.parametrize(
    "page", ["README.md", "docs/tutorial.md", "docs/scenarios.md", "docs/federation.md"]
)
def test_the_examples_run(page):
    write_hospitals(Path("patients.csv"))
    namespace = {"__name__": "example"}
    run_count = 0
    for language, text in list_code_blocks(ROOT / page):
        if file := re.match(r"# (\S+\.(toml|py))\n", text):
            Path(file[1]).write_text(text, encoding="utf-8")
        elif language == "python":
            exec(text, namespace)
            run_count += 1
        for command in re.findall(
            r"^(?:\.venv/bin/)?fedmia (.*)", text * (language == "sh"), flags=re.MULTILINE
        ):
            result = CliRunner().invoke(app, shlex.split(command, comments=True))
            assert result.exit_code == 0, (command, result.stderr)
            run_count += 1
    assert run_count


@pytest.mark.parametrize(
    "source",
    [source for _, source in list_code_blocks(ROOT / "docs/extending.md")],
    ids=lambda source: source.split()[1],
)
def test_each_extension_example_runs_as_one_file(source, capsys):
    Path("example.py").write_text(source, encoding="utf-8")
    runpy.run_path("example.py")
    output = capsys.readouterr().out
    assert re.search(r"outsiders +-?\d\.\d+", output)
    assert "NaN" not in output


def test_the_api_reference_is_up_to_date_and_documents_every_function():
    text = runpy.run_path(ROOT / "docs/api.py")["generate_api_reference"]()
    assert (ROOT / "docs/api.md").read_text(encoding="utf-8") == text
    assert re.findall(r"^(###+ .*)\n\n(?:#|Bases)", text, flags=re.MULTILINE) == []


@pytest.mark.parametrize(
    ("script", "printed"),
    [
        ("bound_violation", "ε = 0.5: the tight bound is exceeded from a bias of 0."),
        ("custom_attack", "surprise"),
    ],
)
def test_the_shipped_scripts_run_by_name(script, printed, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", [script])
    runpy.run_module(f"fedmia.scenarios.{script}", run_name="__main__")
    assert printed in capsys.readouterr().out


def test_the_reference_is_up_to_date_and_explains_every_key():
    text = runpy.run_path(ROOT / "docs/reference.py")["generate_reference"]()
    assert (ROOT / "docs/reference.md").read_text(encoding="utf-8") == text
    assert re.findall(r".*\|  \|$", text, flags=re.MULTILINE) == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_has_a_target(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text(encoding="utf-8")):
        headings = re.findall(
            r"^#+ (.*)",
            (page.parent / (file or page.name)).read_text(encoding="utf-8"),
            re.MULTILINE,
        )
        assert not anchor or anchor in {
            re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
        }
