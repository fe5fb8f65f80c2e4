"""Panels of the `tradeoff`, `utility` and `rounds` tables."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

from fedmia.report import formatting
from fedmia.report.formatting import COMPARISON_LABELS
from fedmia.report.style import BLUE, GREEN, PALETTE, LineStyle, assign_styles, sanitize_label

_MAX_ANNOTATIONS = 6
_MAX_ERROR_BARS = 20
_MAX_STRATA = 14
_OTHER_DEFENSES = "other defenses"


def plot_frontier(axes: Axes, rows: pd.DataFrame) -> None:
    """Plot each cell's utility against its advantage, with the frontier and the limits.

    Args:
        axes: The Matplotlib axes to draw on.
        rows: Rows of `Results.tradeoff` for one `comparison_set`, `observer` and `against`.

    Raises:
        KeyError: `rows` lacks a column of `Results.tradeoff` that the plot requires.
    """
    [first_row] = formatting.to_records(rows[:1])
    metric = formatting.get_metric(first_row["metric"])
    frontier = rows[rows["on_frontier"]].sort_values("advantage")
    axes.plot(frontier["advantage"], frontier["utility"], color="0.45", lw=0.9, label="frontier")
    _plot_cells(axes, rows)
    bars = rows if len(rows) <= _MAX_ERROR_BARS else rows[rows["on_frontier"]]
    bar_style: LineStyle = {"color": "0.75", "lw": 0.5, "zorder": 1}
    axes.hlines(bars["utility"], bars["advantage_low"], bars["advantage_high"], **bar_style)
    axes.vlines(bars["advantage"], bars["utility_low"], bars["utility_high"], **bar_style)
    recommended = rows[rows["recommended"]]
    if len(recommended):
        ring_style: LineStyle = {
            "color": "black",
            "marker": "o",
            "ms": 10,
            "fillstyle": "none",
            "ls": "",
        }
        axes.plot(
            recommended["advantage"], recommended["utility"], label="recommended", **ring_style
        )
    axes.margins(x=0.12, y=0.12)
    axes.set_xlim(
        min(0, axes.get_xlim()[0]), max(1.5 * first_row["max_advantage"], axes.get_xlim()[1])
    )
    _shade_limits(axes, rows)
    if metric.is_error:
        axes.invert_yaxis()
    _annotate_cells(axes, pd.concat([recommended, frontier, rows]).drop_duplicates("cell"))
    axes.xaxis.set_major_locator(MaxNLocator(5))
    axes.set(
        xlabel=f"Advantage against {COMPARISON_LABELS[first_row['against']]}",
        ylabel=f"Held-out {metric.label}",
    )


def _plot_cells(axes: Axes, rows: pd.DataFrame) -> None:
    """Give the defenses on the frontier a style of their own first, and merge any excess."""
    has_learned = rows["model_learned"].fillna(True).astype(bool)
    defenses = rows.sort_values("on_frontier", ascending=False, kind="stable")["defense"].unique()
    styles = assign_styles([name for name in defenses if name != "none"][: len(PALETTE) - 2])
    styles["none"] = {"color": "black", "marker": "*", "markersize": 7}
    names = rows["defense"].where(rows["defense"].isin(styles), _OTHER_DEFENSES)
    styles[_OTHER_DEFENSES] = {"color": "0.6", "marker": "."}
    for name, cells in rows[has_learned].groupby(names, sort=False):
        label = sanitize_label("no defense" if name == "none" else name, 22)
        axes.plot(cells["advantage"], cells["utility"], ls="", label=label, **styles[name])
    if not has_learned.all():
        cells = rows[~has_learned]
        axes.plot(cells["advantage"], cells["utility"], "x", color="0.4", label="did not learn")


def _shade_limits(axes: Axes, rows: pd.DataFrame) -> None:
    for row in formatting.to_records(rows[rows["cell"] == rows["baseline_cell"]]):
        metric = formatting.get_metric(row["metric"])
        loss = row["max_utility_loss"] * (row["utility"] if metric.is_error else 1)
        limit = row["utility"] - metric.sign * loss
        low, high = axes.get_ylim()
        low = min(low, limit - loss / 4)
        high = max(high, limit + loss / 4)
        left = axes.get_xlim()[0]
        size = (row["max_advantage"] - left, (low if metric.is_error else high) - limit)
        style: LineStyle = {"color": GREEN, "alpha": 0.12, "lw": 0, "zorder": 0}
        axes.add_patch(Rectangle((left, limit), *size, label="within both limits", **style))
        axes.set_ylim(low, high)


def _annotate_cells(axes: Axes, rows: pd.DataFrame) -> None:
    """Label the first rows by their cell number and ε, skipping labels that would overlap."""
    positions: list[tuple[float, float]] = []
    for row in formatting.to_records(rows):
        point = (row["advantage"], row["utility"])
        x, y = axes.transLimits.transform(point)
        is_free = all(abs(x - left) > 0.25 or abs(y - top) > 0.06 for left, top in positions)
        if is_free and len(positions) < _MAX_ANNOTATIONS:
            positions.append((x, y))
            epsilon = formatting.format_epsilon(row["epsilon"])
            text = f"cell {row['cell']}" + (f", ε {epsilon}" if row["epsilon"] < np.inf else "")
            side = -1 if x > 0.7 else 1
            axes.annotate(
                text,
                point,
                (7 * side, -7),
                textcoords="offset points",
                ha="left" if side > 0 else "right",
                fontsize=6,
            )


def plot_utility(axes: Axes, rows: pd.DataFrame, column: str = "held_out_accuracy") -> None:
    """Plot the 14 groups or clients with the worst utility, with 95% intervals.

    Args:
        axes: The Matplotlib axes to draw on.
        rows: The rows of `Results.utility` for one `cell` and `by`.
        column: A `held_out_*` column.

    Raises:
        KeyError: `rows` lacks `column` or another column that the plot requires.
    """
    metric = formatting.get_metric(column)
    rows = rows.dropna(subset=column).sort_values(column, ascending=not metric.is_error)
    rows = rows[:_MAX_STRATA]
    y = np.arange(len(rows))
    axes.plot(rows[column], y, "s", color=BLUE)
    axes.hlines(y, rows[f"{column}_low"], rows[f"{column}_high"], color=BLUE)
    axes.set_yticks(y, [sanitize_label(name, 18) for name in rows["value"]], parse_math=False)
    axes.set(
        xlabel=f"Held-out {metric.label}",
        ylim=(len(rows) - 0.5, -0.5),
        ylabel=rows["by"].iloc[0].capitalize(),
    )


def plot_rounds(axes: Axes, rows: pd.DataFrame, column: str = "advantage") -> None:
    """Plot a column by round, with one curve per cell.

    Args:
        axes: The Matplotlib axes to draw on.
        rows: Rows of `Results.rounds` for one `observer` and `against`.
        column: `"advantage"`, `"epsilon"` or a `held_out_*` column.

    Raises:
        KeyError: `rows` lacks `column` or another column that the plot requires.
    """
    styles = assign_styles(sorted(rows["cell"]))
    for cell, curve in rows.groupby("cell"):
        label = formatting.format_defense_settings(formatting.to_records(curve[:1])[0])
        axes.plot(curve["round"], curve[column], label=sanitize_label(label), **styles[cell])
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    if column == "advantage":
        axes.set_ylim(top=max(0.1, axes.get_ylim()[1]))
        label = f"Advantage,\n{COMPARISON_LABELS[rows['against'].iloc[0]]}"
    else:
        label = (
            "ε spent" if column == "epsilon" else f"Held-out {formatting.get_metric(column).label}"
        )
    axes.set(xlabel="Round", ylabel=label)
