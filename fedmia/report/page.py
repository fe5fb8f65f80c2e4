"""Writes the self-contained `report.html`, the figure files and the summary tables."""

import base64
import json
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import jinja2

from fedmia.metrics.utility import list_measured_metrics
from fedmia.privacy.bounds import BOUND_NAMES
from fedmia.report import figures, formatting, tables
from fedmia.report.decision import list_statements
from fedmia.report.figure_cache import load_or_render_figures
from fedmia.report.findings import list_findings
from fedmia.report.sanitization import sanitize_results
from fedmia.storage.results import Results

_MAX_FIGURES = 12
_MAX_ROWS = 5000
_MAX_DISTANCES = 30
# The keys are the prefixes of the file names in `figures/`.
_KINDS = {
    "frontier": figures.create_frontier_plots,
    "advantage": figures.create_advantage_plots,
    "shift": figures.create_shift_plots,
    "parts": figures.create_parts_plots,
    "roc": figures.create_roc_plots,
    "tradeoff": figures.create_tradeoff_plots,
    "ranking": figures.create_ranking_plots,
    "risk": figures.create_risk_plots,
    "utility": figures.create_utility_plots,
    "draw": figures.create_split_plots,
    "learning": figures.create_learning_plots,
}


@dataclass
class _Gallery:
    """The rendered figures of one kind."""

    images: list[tuple[str, str, str]] = field(default_factory=list)
    """The caption, the file stem and the Base64-encoded SVG of each figure."""
    omitted_count: int = 0
    """The number of figures beyond `_MAX_FIGURES`."""


def write_report(
    results: Results, directory: Path, cache_directory: Path, workers: int = 1
) -> None:
    """Write `report.html`, `summary.md`, `summary.tex` and `figures/`.

    Args:
        results: The study's results, with at least one summary row.
        directory: An existing directory to write to.
        cache_directory: The cache of the locked output directory.
        workers: The number of processes that render figures.
    """
    results = sanitize_results(results)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fedmia.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    rows = results.summary.assign(headline=results.summary.index.isin(results.headlines.index))
    if len(rows) > _MAX_ROWS:
        rows = rows[rows["headline"] | rows["alarm"]]
    datasets = {json.dumps(cell["data"]): cell["data"] for cell in results.run["cells"]}
    page = environment.get_template("page.html.jinja").render(
        results=results,
        statements=list_statements(results),
        findings=list_findings(results),
        cells=_describe_cells(results),
        metrics=list_measured_metrics(results.summary.dropna(axis=1, how="all").columns),
        role_metric=formatting.get_role_metric(results.summary),
        max_rows=_MAX_ROWS,
        galleries=_write_figures(results, directory / "figures", cache_directory, workers),
        rows=formatting.to_records(rows[:_MAX_ROWS]),
        distances=_select_distances(results),
        datasets=datasets.values(),
        scenario=json.dumps(results.run["scenario"], indent=2, ensure_ascii=False),
        formatting=formatting,
        bounds=BOUND_NAMES,
    )
    (directory / "report.html").write_text(page, encoding="utf-8")
    (directory / "summary.md").write_text(tables.format_markdown(results), encoding="utf-8")
    (directory / "summary.tex").write_text(tables.format_latex(results), encoding="utf-8")


def _describe_cells(results: Results) -> list[formatting.Row]:
    """Return each finished cell's utility and cost; none for a format without them."""
    if not len(results.cost):
        return []
    cost = results.cost[["cell", "training_seconds", "bytes_sent"]]
    return formatting.to_records(results.summary.drop_duplicates("cell").merge(cost)[:_MAX_ROWS])


def _select_distances(results: Results) -> list[dict[str, Any]]:
    rows = sorted(results.run["distances"], key=lambda row: -row["distance_estimate"])
    return rows[:_MAX_DISTANCES]


def _write_figures(
    results: Results, directory: Path, cache_directory: Path, workers: int
) -> dict[str, _Gallery]:
    """Write each figure as SVG and PDF, and return the gallery of each kind."""
    directory.mkdir(exist_ok=True)
    galleries = {kind: _Gallery() for kind in _KINDS}
    selected_plots = []
    for kind, create_plots in _KINDS.items():
        plots = create_plots(results)
        selected_plots += [(kind, plot) for plot in islice(plots, _MAX_FIGURES)]
        galleries[kind].omitted_count = sum(1 for _ in plots)
    rendered_figures = load_or_render_figures(
        [plot.panels for _, plot in selected_plots], cache_directory, workers
    )
    for (kind, plot), contents in zip(selected_plots, rendered_figures, strict=True):
        stem = f"{kind}-{len(galleries[kind].images) + 1}"
        for suffix, content in contents.items():
            (directory / f"{stem}.{suffix}").write_bytes(content)
        encoded_svg = base64.b64encode(contents["svg"]).decode()
        galleries[kind].images.append((plot.caption, stem, encoded_svg))
    return galleries
