import re
import shutil
from xml.etree import ElementTree

import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import stats
from typer.testing import CliRunner

import fedmia
from fedmia.cli import app
from fedmia.figures import plot_shift
from fedmia.privacy.accounting import compute_tpr_limits
from fedmia.privacy.bounds import BOUND_NAMES
from fedmia.privacy.mechanism import Mechanism
from fedmia.report.by_epsilon import plot_advantage
from fedmia.report.figures import create_advantage_plots, create_risk_plots, create_shift_plots
from fedmia.report.findings import list_findings
from fedmia.report.formatting import format_epsilon
from fedmia.report.terminal import print_results
from tests.browser import inspect_report, requires_browser
from tests.support import run_study, write_hospitals

UNSAFE_NAMES = ["<script>alert(1)</script>", "=1+1", "a_b & $c$ [/red]", "'quoted"]


@pytest.fixture(scope="module")
def escaping_results(tmp_path_factory):
    """Results whose group and class names contain HTML, LaTeX, Rich and spreadsheet syntax."""
    directory = tmp_path_factory.mktemp("report")
    frame = pd.read_csv(write_hospitals(directory / "a.csv")).assign(
        hospital=UNSAFE_NAMES * 60, age=7654321.5
    )
    frame["diagnosis"] = frame["diagnosis"].map({"ill": "_$x$", "well": "-1"})
    scenario_dict = {
        "trials": 6,
        "attacks": ["loss", "entropy"],
        "data": {"frame": frame, "label": "diagnosis"},
        "subpopulations": {"column": "hospital"},
        "game": {"member_groups": UNSAFE_NAMES[:3]},
        "federation": {"rounds": 2},
        "defenses": ["none", {"kind": "local_dp", "epsilon": [10, 2]}],
    }
    return run_study(
        scenario_dict,
        directory / "out",
        workers=2,
        sweep={"game.member_groups": [UNSAFE_NAMES[:3], UNSAFE_NAMES[1:3]]},
    )


def test_user_supplied_names_are_escaped(escaping_results, capsys):
    def read_output(name):
        return (escaping_results.folder / name).read_text(encoding="utf-8")

    assert "<script>alert" not in read_output("report.html")
    assert "&lt;script&gt;alert(1)" in read_output("report.html")
    for name in ("risk.csv", "draw.csv"):
        assert ",'=1+1," in read_output(name)
    assert set(UNSAFE_NAMES[:3]) < set(fedmia.load(escaping_results.folder).risk["value"])
    labels = {
        node.text.strip()
        for path in escaping_results.folder.glob("figures/*.svg")
        for node in ElementTree.parse(path).iter()
        if node.text
    }
    assert {*(f"group {name}" for name in UNSAFE_NAMES[:3]), "_$x$", "=1+1"} < labels
    assert r"a\_b \& \$c\$ {[}/red]" in read_output("summary.tex")
    assert r"\textless{}script\textgreater{}" in read_output("summary.tex")
    assert r"a_b &amp; \$c\$" in read_output("summary.md")
    print_results(escaping_results, show_table=True)
    assert UNSAFE_NAMES[2] in capsys.readouterr().out


def test_no_feature_value_is_written(escaping_results):
    texts = [
        path.read_bytes()
        for path in escaping_results.folder.rglob("*")
        if path.suffix in (".csv", ".json", ".html")
    ]
    assert not any(value in text for text in texts for value in (b"7654321", b"day care"))
    assert not {"age", "marker", "ward"} & {
        *escaping_results.scores(0),
        *escaping_results.exposure(0),
    }


@requires_browser
def test_page_loads_offline_and_sorts_its_table(escaping_results, tmp_path):
    sort_columns = """return [7, 7, 3].map(index => {
      headings[index].firstChild.click();
      return [...table.tBodies[0].rows].map(row => Number(row.cells[index].dataset.value));
    });"""
    report_path = escaping_results.folder / "report.html"
    ascending, descending, epsilons = inspect_report(report_path, tmp_path, sort_columns)
    assert ascending == descending[::-1] == sorted(escaping_results.summary["advantage"])
    assert epsilons == sorted(epsilons)


def test_the_report_is_rebuilt_from_the_tables_alone(escaping_results, tmp_path):
    shutil.copytree(
        escaping_results.folder,
        tmp_path / "out",
        ignore=shutil.ignore_patterns("cache", "figures", "report.html", "*.tex"),
    )
    assert CliRunner().invoke(app, ["report", str(tmp_path / "out")]).exit_code == 0
    for name in (
        "summary.tex",
        "figures/advantage-1.svg",
        "figures/roc-1.pdf",
        "figures/draw-1.svg",
    ):
        assert (tmp_path / "out" / name).read_bytes() == (
            escaping_results.folder / name
        ).read_bytes()
    assert 'width="244.8pt"' in (tmp_path / "out/figures/risk-1.svg").read_text(encoding="utf-8")
    assert CliRunner().invoke(app, ["report", str(tmp_path)]).exit_code == 2


def test_panel_plots_on_user_supplied_axes(escaping_results):
    axes = Figure().subplots()
    rows = escaping_results.headlines.query("cell < 3")
    plot_advantage(axes, rows)
    [line] = (line for line in axes.lines if line.get_label() == "outsiders")
    expected = rows.query("against == 'outsiders' and defense != 'none'").sort_values("epsilon")
    assert line.get_ydata().tolist() == expected["advantage"].tolist()


def test_tpr_limits_match_the_gaussian_trade_off_curve():
    mechanism = Mechanism(clip=1, noise_multiplier=4, sampling_rate=1, steps_per_round=4)
    fprs = (1e-4, 0.01, 0.5, 0.9)
    expected = stats.norm.cdf(stats.norm.ppf(fprs) + 1)
    assert (expected <= compute_tpr_limits(mechanism, fprs)).all()
    assert compute_tpr_limits(mechanism, fprs) == pytest.approx(expected, rel=0.05)


def test_empty_sections_are_omitted(scenario_dict, tmp_path):
    run_study(scenario_dict, tmp_path / "out", game={"kind": "iid"}, federation={"rounds": 1})
    headings = re.findall("<h2>(.*?)<", (tmp_path / "out/report.html").read_text(encoding="utf-8"))
    assert headings == [
        "Findings",
        "The basis of the recommendation",
        "Utility and cost",
        "Confident accusations",
        "Who is at risk",
        "Whom the model serves worst",
        "How far apart are the groups? An estimate",
        "Who trained",
        "All results",
        "How it was run",
    ]


def test_one_figure_per_combination_of_swept_settings(scenario_dict, tmp_path):
    defenses = [{"kind": "none"}, {"kind": "local_dp", "epsilon": [1, 4], "clip": [0.5, 2]}]
    results = run_study(scenario_dict, defenses=defenses, sweep={"game.kind": ["mixture", "iid"]})
    assert [plot.caption for plot in create_advantage_plots(results)] == [
        f"{game}: the loss attack under local_dp; defense.clip = {clip}"
        for clip in (0.5, 2.0)
        for game in ("Mixture game (non-IID)", "IID control")
    ]


@pytest.mark.parametrize(
    ("epsilon", "expected"), [(0.4993, "0.5"), (999, "1000"), (4.2137, "4.214"), (1.004, "1.004")]
)
def test_format_epsilon_returns_the_requested_or_accounted_value(epsilon, expected):
    assert format_epsilon(epsilon) == expected


def test_many_defenses_are_ranked_and_output_defenses_are_explained(scenario_dict, tmp_path):
    kinds = [
        "none",
        "top_k",
        "label_only",
        "rounding",
        "dropout",
        "mixup",
        "pruning",
        "sgld",
        "weight_decay",
    ]
    results = run_study(
        scenario_dict, tmp_path / "out", trials=2, defenses=[{"kind": kind} for kind in kinds]
    )
    page = (results.folder / "report.html").read_text(encoding="utf-8")
    assert "The defenses, ranked" in page
    assert "(top_k, label_only, rounding) does nothing against anyone who holds" in page
    svg = (results.folder / "figures" / "ranking-1.svg").read_text(encoding="utf-8")
    advantages = results.summary.query("against == 'held_out'").set_index("defense")["advantage"]
    label_offsets = {kind: svg.index(f">{kind.replace('none', 'no defense')} (") for kind in kinds}
    assert advantages[sorted(kinds, key=label_offsets.get)].is_monotonic_increasing


def test_findings_without_a_guarantee_start_with_the_largest_advantage(scenario_dict):
    results = run_study(scenario_dict)
    for sentence, row in zip(list_findings(results), results.summary.itertuples(), strict=False):
        assert f"the largest advantage is {row.advantage:z.3f} [" in sentence


def test_risk_plot_shows_the_cell_with_the_highest_advantage(noise):
    defenses = [{"kind": "local_dp", "epsilon": 0.1}, "none"]
    results = run_study(noise, defenses=defenses, federation={"rounds": 4, "local_steps": 50})
    assert "no defense" in next(create_risk_plots(results)).caption


def test_findings_exclude_the_yeom_bound_for_a_large_delta(noise):
    defense = {"kind": "local_dp", "epsilon": 0.001, "delta": 0.9}
    results = run_study(noise, defenses=[defense], federation={"rounds": 4, "local_steps": 50})
    assert set(results.summary["exceeds"]) == {"yeom"}
    text = " ".join(list_findings(results))
    assert "a DP bound is exceeded" not in text
    assert "That leaves out yeom" in text


def test_distances_are_stored_as_text_and_labelled_as_estimates(escaping_results):
    distances = fedmia.load(escaping_results.folder).distances
    assert len(distances) == 4 + 6
    assert set(distances["group"]) == set(UNSAFE_NAMES)
    assert ",'=1+1," in (escaping_results.folder / "distances.csv").read_text(encoding="utf-8")
    page = (escaping_results.folder / "report.html").read_text(encoding="utf-8")
    assert "It is not a bound and raises no alarm" in page


def test_the_shift_figure_has_each_attack_and_every_bound(scenario_dict):
    results = run_study(
        scenario_dict,
        trials=2,
        attacks=["loss", "stratified"],
        game={"kind": "shifted", "member_groups": ["north"]},
        defenses=["none", {"kind": "local_dp", "epsilon": [1, 2]}],
        sweep={"game.shift": [1, 0, 0.5]},
    )
    plots = list(create_shift_plots(results))
    assert [plot.caption.partition(" under ")[2] for plot in plots] == [
        "local_dp at ε = 1",
        "local_dp at ε = 2",
    ]
    axes = Figure().subplots()
    rows = plots[0].panels[0].rows
    plot_shift(axes, rows)
    lines = {line.get_label(): line for line in axes.lines}
    assert {f"{name} bound" for name in BOUND_NAMES} < set(lines)
    expected = rows.query("attack == 'stratified'").sort_values("game.shift")
    assert list(lines["stratified"].get_xdata()) == pytest.approx([0, 0.5, 1])
    assert list(lines["stratified"].get_ydata()) == expected["advantage"].tolist()
    assert set(lines["shift bound"].get_ydata()) == set(expected["bound_shift"])
