"""Lays out a figure's panels and renders them with Matplotlib."""

import io
import math
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from unittest.mock import patch

import matplotlib

# `savefig` would import the backends in each forked worker.
import matplotlib.backends.backend_pdf
import matplotlib.backends.backend_svg
from fontTools import subset
from matplotlib.figure import Figure

from fedmia.report.by_epsilon import plot_accuracy, plot_advantage, plot_parts
from fedmia.report.by_shift import plot_shift
from fedmia.report.decision_panels import plot_frontier, plot_rounds, plot_utility
from fedmia.report.figures import FILE_FORMATS, Panel
from fedmia.report.panels import (
    plot_draw,
    plot_learning,
    plot_ranking,
    plot_risk,
    plot_roc,
    plot_tradeoff,
)
from fedmia.report.style import MAX_LABEL_LENGTH

_PLOT_FUNCTIONS: dict[str, Callable[..., None]] = {
    "accuracy": plot_accuracy,
    "advantage": plot_advantage,
    "draw": plot_draw,
    "frontier": plot_frontier,
    "learning": plot_learning,
    "parts": plot_parts,
    "ranking": plot_ranking,
    "risk": plot_risk,
    "roc": plot_roc,
    "rounds": plot_rounds,
    "shift": plot_shift,
    "tradeoff": plot_tradeoff,
    "utility": plot_utility,
}
_FIGURE_WIDTH_INCHES = 3.4
_LEGEND_ROW_INCHES = 0.145
_DATE_KEYS = {"svg": "Date", "pdf": "CreationDate"}
# A PDF positions each glyph itself, so its embedded font does not need these tables.
_LAYOUT_TABLES = ("GDEF", "GPOS", "GSUB", "MATH", "kern")
_RC_PARAMS: dict[Any, Any] = {
    "font.size": 8,
    "axes.titlesize": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "lines.markersize": 3.5,
    "lines.linewidth": 1.1,
    "pdf.fonttype": 42,
    "svg.fonttype": "none",
    "svg.hashsalt": "fedmia",
    "text.parse_math": False,
}


def render_figure(panels: Sequence[Panel]) -> dict[str, bytes]:
    """Stack `panels` vertically in a figure as wide as a column of a paper.

    Returns:
        The file contents in each of `FILE_FORMATS`.
    """
    # User-supplied labels can cause warnings about missing glyphs.
    with matplotlib.rc_context(), warnings.catch_warnings(action="ignore"):
        # The cache key does not cover a `matplotlibrc` or the caller's style.
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_RC_PARAMS)
        figure = Figure()
        heights = [panel.height for panel in panels]
        grid = figure.subplots(len(panels), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
        legend_handles: dict[str, Any] = {}
        for panel, axes in zip(panels, grid, strict=True):
            _PLOT_FUNCTIONS[panel.kind](axes, panel.rows.reset_index(drop=True), **panel.options)
            handles, labels = axes.get_legend_handles_labels()
            legend_handles = dict(zip(labels, handles, strict=True)) | legend_handles
        for axes in grid[:-1]:
            axes.set_xlabel("")
        # The margins are computed here, because a layout engine would render the figure twice.
        has_long_label = max(map(len, legend_handles), default=0) > MAX_LABEL_LENGTH // 2
        column_count = 1 if has_long_label else 2
        bottom_margin = 0.5 + _LEGEND_ROW_INCHES * math.ceil(len(legend_handles) / column_count)
        height = sum(heights) + bottom_margin + 0.1
        tick_labels = [label.get_text() for label in grid[0].get_yticklabels()]
        left_margin = max(0.55, 0.25 + 0.065 * max(map(len, tick_labels), default=0))
        left_margin += 0.15 * any("\n" in axes.get_ylabel() for axes in grid)
        figure.set_size_inches(_FIGURE_WIDTH_INCHES, height)
        figure.subplots_adjust(
            left=left_margin / _FIGURE_WIDTH_INCHES,
            bottom=bottom_margin / height,
            right=0.96,
            top=1 - 0.1 / height,
            hspace=0.12,
        )
        if legend_handles:
            figure.legend(
                legend_handles.values(),
                legend_handles,
                loc="lower center",
                ncols=column_count,
                frameon=False,
                fontsize=7,
                borderaxespad=0,
            )
        return {file_format: _serialize_figure(figure, file_format) for file_format in FILE_FORMATS}


def _serialize_figure(figure: Figure, file_format: str) -> bytes:
    """Serialize `figure` without a date, so the output is reproducible."""
    buffer = io.BytesIO()
    metadata = {_DATE_KEYS[file_format]: None, "Creator": None}
    # Matplotlib has no option to omit the layout tables, and parsing them is slow.
    with patch.object(subset, "load_font", partial(_load_font_without_layout, subset.load_font)):
        figure.savefig(buffer, format=file_format, metadata=metadata)
    return buffer.getvalue()


def _load_font_without_layout(
    load_font: Callable[..., Any], *arguments: Any, **options: Any
) -> Any:
    font = load_font(*arguments, **options)
    for tag in _LAYOUT_TABLES:
        if tag in font:
            del font[tag]
    return font
