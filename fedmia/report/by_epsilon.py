"""Panels with ε on the x-axis, for summary rows of one attack in cells that differ only in ε."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from fedmia.core.arrays import FloatArray
from fedmia.privacy.bounds import compute_closed_form_bounds
from fedmia.report.formatting import (
    SHIFTED_GAMES,
    capitalize_label,
    format_epsilon,
    get_role_metric,
)
from fedmia.report.style import (
    BLUE,
    BOUND_LINESTYLES,
    COMPARISON_STYLES,
    MEMBER_STYLE,
    SHIFT_BOUND_STYLE,
    VERMILION,
    LineStyle,
)


class _EpsilonAxis:
    """An x-axis in log10(ε), with separate ticks on the right for cells with ε = ∞."""

    def __init__(self, axes: Axes, rows: pd.DataFrame) -> None:
        log_epsilons = np.log10(rows["epsilon"][np.isfinite(rows["epsilon"])].clip(lower=1e-4))
        self.low: float = log_epsilons.min() if len(log_epsilons) else 0
        self.high: float = log_epsilons.max() if len(log_epsilons) else 0
        self.margin = max(self.high - self.low, 1) / 10
        coordinates = self.compute_coordinates(rows)
        ticks: dict[float, str] = {}
        for x, label in sorted(zip(coordinates, _format_tick_labels(rows), strict=True)):
            if not ticks or x - max(ticks) > self.margin:
                ticks[x] = label
        axes.set_xticks(list(ticks), list(ticks.values()))
        axes.set(
            xlim=(min(ticks) - self.margin, coordinates.max() + self.margin),
            xlabel="ε (replace-one)",
        )

    def compute_coordinates(self, rows: pd.DataFrame) -> FloatArray:
        """Return the x-coordinate of each row."""
        log_epsilons = np.log10(rows["epsilon"].to_numpy().clip(min=1e-4))
        # Clipping at ε = ∞ differs from no defense, so the two get different offsets.
        offsets = np.where(rows["defense"] == "none", 2.5, 1.2)
        return np.where(np.isfinite(log_epsilons), log_epsilons, self.high + offsets * self.margin)


def plot_advantage(axes: Axes, rows: pd.DataFrame) -> None:
    """Plot the advantage against ε, with its 95% confidence interval and the DP bounds.

    Args:
        axes: The Matplotlib axes to draw on.
        rows: At least one row of `Results.summary`, for one attack in cells that differ only in ε.

    Raises:
        KeyError: `rows` lacks a column of `Results.summary` that the plot requires.
    """
    axis = _EpsilonAxis(axes, rows)
    rows = rows.sort_values("epsilon")
    axes.axhline(0, color="0.85", linewidth=0.8)
    for comparison, style in COMPARISON_STYLES.items():
        comparison_rows = rows[rows["against"] == comparison]
        _plot_series(axes, comparison_rows, "advantage", axis, comparison.replace("_", " "), style)
        axes.vlines(
            axis.compute_coordinates(comparison_rows),
            comparison_rows["advantage_low"],
            comparison_rows["advantage_high"],
            color=style["color"],
        )
    dp_rows = rows[np.isfinite(rows["epsilon"])].drop_duplicates(["cell", "epsilon"])
    if len(dp_rows):
        _plot_bounds(axes, dp_rows, axis)
    shifted_rows = rows[rows["game"].isin(SHIFTED_GAMES)]
    if len(shifted_rows):
        _plot_series(axes, shifted_rows, "bound_shift", axis, "shift bound", SHIFT_BOUND_STYLE)
    axes.set(ylabel="Advantage (TPR − FPR)", ylim=(None, 1.04))


def plot_accuracy(axes: Axes, rows: pd.DataFrame) -> None:
    """Plot the accuracy on members, held-out records and outsiders against ε.

    It complements `plot_advantage`, because a model at chance accuracy also has a low advantage.

    Args:
        axes: The Matplotlib axes to draw on.
        rows: At least one row of `Results.summary`, for cells that differ only in ε.

    Raises:
        KeyError: `rows` lacks a column of `Results.summary` that the plot requires.
    """
    axis = _EpsilonAxis(axes, rows)
    cell_rows = rows.drop_duplicates("cell").sort_values("epsilon")
    metric = get_role_metric(rows)
    for role, label, style in (
        ("member", "members", MEMBER_STYLE),
        ("held_out", "held out", COMPARISON_STYLES["held_out"]),
        ("outsider", "outsiders", COMPARISON_STYLES["outsiders"]),
    ):
        _plot_series(axes, cell_rows, f"{role}_{metric.name}", axis, label, style)
    axes.set(ylabel=capitalize_label(metric.label), ylim=None if metric.is_error else (-0.1, 1.12))


def plot_parts(axes: Axes, rows: pd.DataFrame) -> None:
    """Plot the advantage against outsiders as stacked bars of `record_part` and `population_part`.

    Args:
        axes: The Matplotlib axes to draw on.
        rows: Rows of `Results.summary` for one attack in cells that differ only in ε. Rows whose
            `record_part` is missing are skipped.

    Raises:
        KeyError: `rows` lacks a column of `Results.summary` that the plot requires.
    """
    rows = rows.dropna(subset="record_part").sort_values(["epsilon", "defense"])
    x = np.arange(len(rows))
    record_part = rows["record_part"]
    population_part = rows["population_part"]
    axes.bar(x, record_part, color=BLUE, label="the record itself")
    axes.bar(
        x,
        population_part,
        # Bars of opposite signs both start at 0.
        bottom=record_part.where(record_part * population_part > 0, 0),
        color=VERMILION,
        hatch="//",
        edgecolor="white",
        lw=0,
        label="its subpopulation",
    )
    bounds = rows["bound_tight"].where(np.isfinite(rows["epsilon"]))
    if bounds.notna().any():
        axes.hlines(bounds, x - 0.45, x + 0.45, color="black", label="tight bound")
    axes.axhline(0, color="0.5", linewidth=0.8)
    axes.set_xticks(x, _format_tick_labels(rows))
    axes.set(xlabel="ε (replace-one)", ylabel="Advantage against outsiders")


def _format_tick_labels(rows: pd.DataFrame) -> "pd.Series[str]":
    return rows["epsilon"].map(format_epsilon).mask(rows["defense"] == "none", "no DP")


def _plot_bounds(axes: Axes, dp_rows: pd.DataFrame, axis: _EpsilonAxis) -> None:
    """Plot the closed-form bounds as curves, and the mechanism bound at each cell's ε."""
    grid: FloatArray = np.linspace(axis.low - axis.margin / 2, axis.high + axis.margin / 2, 100)
    curves = pd.DataFrame(
        [compute_closed_form_bounds(10**x, dp_rows["delta"].max(), None) for x in grid]
    )
    for name, linestyle in BOUND_LINESTYLES.items():
        is_closed_form = name in curves
        axes.plot(
            grid if is_closed_form else axis.compute_coordinates(dp_rows),
            curves[name] if is_closed_form else dp_rows[f"bound_{name}"],
            linestyle=linestyle,
            marker="" if is_closed_form else "_",
            color="0.4",
            lw=0.9,
            zorder=1,
            label=f"{name} bound",
        )


def _plot_series(
    axes: Axes, rows: pd.DataFrame, column: str, axis: _EpsilonAxis, label: str, style: LineStyle
) -> None:
    """Plot `column` as points, and connect only those with a finite ε."""
    rows = rows.dropna(subset=column)
    if len(rows):
        x = axis.compute_coordinates(rows)
        y = rows[column]
        has_guarantee = np.isfinite(rows["epsilon"])
        axes.plot(x[has_guarantee], y[has_guarantee], label=label, **style)
        axes.plot(x[~has_guarantee], y[~has_guarantee], linestyle="", **style)
