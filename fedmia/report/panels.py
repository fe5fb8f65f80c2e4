"""Panels whose x-axis is not ε. Each plots rows of one table of `Results`."""

import math
from itertools import cycle

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import FormatStrFormatter, MaxNLocator, NullLocator

from fedmia.report import formatting
from fedmia.report.formatting import COMPARISON_LABELS, OBSERVER_LABELS
from fedmia.report.strongest import add_accuracy_column
from fedmia.report.style import COMPARISON_STYLES, PALETTE, LineStyle, assign_styles, sanitize_label

# For a defense's attack variants in reverse order, so the best-informed one has the solid line.
_VARIANT_STYLES: tuple[LineStyle, ...] = (
    {},
    {"linestyle": "--", "fillstyle": "left"},
    {"linestyle": ":", "fillstyle": "none"},
)
_MAX_ANNOTATED_POINTS = 6
_MAX_STRATA = 14
_MAX_CLIENTS = 30
_MAX_SEGMENTS = 8


def plot_tradeoff(axes: Axes, rows: pd.DataFrame) -> None:
    """Plot the accuracy on non-members against the advantage, with one curve per defense.

    Args:
        axes: The Matplotlib axes to draw on.
        rows: At least one row of `strongest_attacks(results.summary)`, for one value each of
            `observer` and `against`.

    Raises:
        KeyError: `rows` lacks a column of `Results.summary` that the plot requires.
    """
    names = [formatting.format_defense_name(row) for row in formatting.to_records(rows)]
    rows = add_accuracy_column(rows).assign(curve=names)
    styles = assign_styles(name for name in names if name != "none")
    styles["none"] = {"color": "black", "marker": "*", "markersize": 8, "zorder": 3}
    axes.axvline(0, color="0.85", linewidth=0.8)
    for (name, variant), curve in rows.groupby(["curve", "knowledge"], sort=False):
        variants = list(rows.loc[rows["curve"] == name, "knowledge"].unique()[::-1])
        variant_style = _VARIANT_STYLES[min(variants.index(variant), len(_VARIANT_STYLES) - 1)]
        curve = curve.sort_values("accuracy")
        style = styles[name] | variant_style
        label = sanitize_label(f"{name}, {variant}" if variant else name)
        axes.plot(curve["advantage"], curve["accuracy"], label=label, **style)
        axes.hlines(
            curve["accuracy"],
            curve["advantage_low"],
            curve["advantage_high"],
            color=style["color"],
            lw=0.6,
            alpha=0.6,
        )
        if not variant_style and len(curve) <= _MAX_ANNOTATED_POINTS:
            # Annotations of points with nearly equal accuracy would overlap.
            would_overlap = curve["accuracy"].diff() < np.ptp(rows["accuracy"]) / 20
            for row in formatting.to_records(curve[~would_overlap]):
                axes.annotate(
                    _format_defense_strength(row),
                    (row["advantage"], row["accuracy"]),
                    (4, -7),
                    textcoords="offset points",
                    fontsize=6,
                    color=style["color"],
                )
    axes.margins(x=0.15, y=0.1)
    # A minimum range prevents the panel from magnifying differences that are only noise.
    axes.set_xlim(right=max(0.1, axes.get_xlim()[1]))
    axes.xaxis.set_major_locator(MaxNLocator(5))
    metric = formatting.get_role_metric(rows)
    axes.yaxis.set_inverted(metric.is_error)
    axes.set(
        xlabel=f"Advantage against {COMPARISON_LABELS[rows['against'].iloc[0]]}",
        ylabel=f"{formatting.capitalize_label(metric.label)} on non-members",
    )


def plot_ranking(axes: Axes, rows: pd.DataFrame) -> None:
    """Plot the cells in order of mean advantage, with their accuracy and one marker per observer.

    Of a defense's attack variants, only the strongest is shown.

    Args:
        axes: The Matplotlib axes to draw on.
        rows: At least one row of `strongest_attacks(results.summary)`, for one value of `against`.

    Raises:
        KeyError: `rows` lacks a column of `Results.summary` that the plot requires.
    """
    rows = rows.sort_values("advantage").drop_duplicates(["cell", "observer"], keep="last")
    rows = add_accuracy_column(rows)
    cell_order = rows.groupby("cell")["advantage"].mean().sort_values(kind="stable").index
    axes.axvline(0, color="0.85", linewidth=0.8)
    for index, (observer, style) in enumerate(assign_styles(OBSERVER_LABELS).items()):
        observer_rows = rows[rows["observer"] == observer]
        if len(observer_rows):
            y = cell_order.get_indexer(pd.Index(observer_rows["cell"])) + 0.16 * (index - 1.5)
            label = OBSERVER_LABELS[observer]
            axes.plot(observer_rows["advantage"], y, linestyle="", ms=2.5, label=label, **style)
            axes.hlines(
                y,
                observer_rows["advantage_low"],
                observer_rows["advantage_high"],
                style["color"],
                lw=0.6,
            )
    cell_rows = rows.drop_duplicates("cell").set_index("cell").loc[cell_order]
    tick_labels = [
        f"{sanitize_label(formatting.format_defense_settings(row), 22)} ({row['accuracy']:.2f})"
        for row in formatting.to_records(cell_rows)
    ]
    axes.set_yticks(range(len(cell_order)), tick_labels, fontsize=7)
    axes.set_yticks(np.arange(len(cell_order)) + 0.5, minor=True)
    axes.tick_params(axis="y", which="both", length=0)
    axes.grid(axis="y", which="minor", color="0.92", linewidth=0.5)
    axes.set(
        xlabel=f"Advantage against {COMPARISON_LABELS[rows['against'].iloc[0]]}",
        ylim=(len(cell_order) - 0.5, -0.5),
    )


def _format_defense_strength(row: formatting.Row) -> str:
    weights = [
        value for key, value in row.items() if key.endswith(".distance_weight") and pd.notna(value)
    ]
    epsilon_labels = (
        [f"ε {formatting.format_epsilon(row['epsilon'])}"] if row["epsilon"] < math.inf else []
    )
    return ", ".join([*epsilon_labels, *(f"λ {weight:g}" for weight in weights[:1])])


def plot_roc(axes: Axes, rows: pd.DataFrame) -> None:
    """Plot ROC curves on logarithmic axes, with the chance line and the mechanism's TPR limit.

    Args:
        axes: The Matplotlib axes to draw on.
        rows: The rows of `Results.roc` for one `cell`, `observer`, `attack` and `knowledge`.

    Raises:
        KeyError: `rows` lacks a column of `Results.roc` that the plot requires.
    """
    min_fpr = rows["fpr"].min()
    for comparison, curve in rows.groupby("against", sort=False):
        axes.plot(
            curve["fpr"],
            curve["tpr"].clip(lower=min_fpr / 10),
            markevery=3,
            label=COMPARISON_LABELS[str(comparison)],
            **COMPARISON_STYLES[str(comparison)],
        )
    compute_tpr_limits = rows.groupby("fpr")["tpr_limit"].max()
    if compute_tpr_limits.min() < 1:
        axes.plot(
            compute_tpr_limits.index,
            compute_tpr_limits,
            color="black",
            lw=0.9,
            label="the mechanism's limit",
        )
    axes.plot([min_fpr, 1], [min_fpr, 1], color="0.5", linestyle=":", label="chance")
    axes.set(xscale="log", yscale="log", xlim=(min_fpr, 1), ylim=(min_fpr, 1.2))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set(major_formatter=FormatStrFormatter("%g"), minor_locator=NullLocator())
    axes.set(xlabel="False-positive rate", ylabel="True-positive rate")


def plot_risk(axes: Axes, rows: pd.DataFrame) -> None:
    """Plot the 14 groups, clients or classes with the highest advantage, with 95% intervals.

    Args:
        axes: The Matplotlib axes to draw on.
        rows: The rows of `Results.risk` for one `cell`, `observer`, `attack`, `knowledge` and `by`.

    Raises:
        KeyError: `rows` lacks a column of `Results.risk` that the plot requires.
    """
    top_strata = rows.groupby("value", sort=False)["advantage"].max().nlargest(_MAX_STRATA).index
    axes.axvline(0, color="0.85", linewidth=0.8)
    for offset, (comparison, comparison_rows) in zip(
        (-0.12, 0.12), rows[rows["value"].isin(top_strata)].groupby("against"), strict=False
    ):
        y = top_strata.get_indexer(pd.Index(comparison_rows["value"])) + offset
        style = COMPARISON_STYLES[str(comparison)]
        label = COMPARISON_LABELS[str(comparison)]
        axes.plot(comparison_rows["advantage"], y, linestyle="", label=label, **style)
        axes.hlines(
            y,
            comparison_rows["advantage_low"],
            comparison_rows["advantage_high"],
            color=style["color"],
        )
    tick_labels = [sanitize_label(name, 18) for name in top_strata]
    axes.set_yticks(range(len(top_strata)), tick_labels, parse_math=False)
    axes.set(
        xlabel="Advantage",
        ylim=(len(top_strata) - 0.5, -0.5),
        ylabel=rows["by"].iloc[0].capitalize(),
    )


def plot_draw(axes: Axes, rows: pd.DataFrame, by: str = "group") -> None:
    """Plot the member counts of the first 30 clients as stacked bars.

    Args:
        axes: The Matplotlib axes to draw on.
        rows: The rows of `Results.draw` for one `cell`.
        by: The column that divides each bar, `"group"` or `"class"`. If it has more than 8 values,
            all but the 7 most frequent are merged.

    Raises:
        KeyError: `rows` lacks `by` or another column of `Results.draw` that the plot requires.
    """
    rows = rows[rows["client"] < _MAX_CLIENTS]
    frequent_values = rows.groupby(by)["members"].sum().nlargest(_MAX_SEGMENTS).index
    if rows[by].nunique() > _MAX_SEGMENTS:
        frequent_values = frequent_values[:-1]
    segments = (f"{by} " + rows[by]).where(rows[by].isin(frequent_values), "the others")
    counts = rows.groupby([rows["client"], segments])["members"].sum().unstack(fill_value=0)
    for (segment, heights), color in zip(counts.items(), cycle(PALETTE)):
        axes.bar(
            counts.index,
            heights,
            bottom=counts.cumsum(axis=1)[segment] - heights,
            color=color,
            edgecolor="white",
            lw=0.4,
            label=sanitize_label(segment),
        )
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(xlabel="Client", ylabel="Members")


def plot_learning(axes: Axes, rows: pd.DataFrame) -> None:
    """Plot the accuracy by round, with one curve per cell.

    The accuracy is on held-out records, or on members if no record is held out.

    Args:
        axes: The Matplotlib axes to draw on.
        rows: Rows of `Results.learning`.

    Raises:
        KeyError: `rows` lacks a column of `Results.learning` that the plot requires.
    """
    metric = formatting.get_role_metric(rows)
    has_held_out = rows[metric.column].notna().any()
    column = metric.column if has_held_out else f"member_{metric.name}"
    styles = assign_styles(rows["cell"])
    for cell, curve in rows.groupby("cell"):
        first_row = formatting.to_records(curve[:1])[0]
        label = sanitize_label(formatting.format_defense_settings(first_row))
        axes.plot(curve["round"], curve[column], label=label, **styles[cell])
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    role = "held out" if has_held_out else "members"
    axes.set(xlabel="Round", ylabel=f"{formatting.capitalize_label(metric.label)}, {role}")
