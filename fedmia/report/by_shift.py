"""The panel with the shift on the x-axis."""

import pandas as pd
from matplotlib.axes import Axes

from fedmia.report.style import BOUND_LINESTYLES, SHIFT_BOUND_STYLE, assign_styles, sanitize_label


def plot_shift(axes: Axes, rows: pd.DataFrame) -> None:
    """Plot each attack's advantage against the shift, with its 95% interval and all bounds.

    Args:
        axes: The Matplotlib axes to draw on.
        rows: At least one row of `Results.summary`, for one observer in cells that differ only in
            their shift. The classical bounds are horizontal lines, since they ignore the shift.

    Raises:
        KeyError: `rows` lacks a column of `Results.summary` that the plot requires.
    """
    styles = assign_styles(rows["attack"])
    rows = rows.sort_values("shift", kind="stable")
    axes.axhline(0, color="0.85", linewidth=0.8)
    for attack, style in styles.items():
        attack_rows = rows[rows["attack"] == attack]
        shifts = attack_rows["shift"]
        axes.plot(shifts, attack_rows["advantage"], label=sanitize_label(attack), **style)
        limits = attack_rows["advantage_low"], attack_rows["advantage_high"]
        axes.vlines(shifts, *limits, color=style["color"])
    bounded_rows = rows.dropna(subset="bound_shift")
    if len(bounded_rows):
        points = bounded_rows["shift"], bounded_rows["bound_shift"]
        axes.plot(*points, label="shift bound", **SHIFT_BOUND_STYLE)
    for name, linestyle in {**BOUND_LINESTYLES, "group": (0, (1, 4))}.items():
        axes.axhline(
            rows[f"bound_{name}"].max(),
            linestyle=linestyle,
            color="0.4",
            linewidth=0.9,
            zorder=1,
            label=f"{name} bound",
        )
    axes.set(
        xlabel="Shift between members and non-members",
        ylabel="Advantage (TPR − FPR)",
        xlim=(-0.03, 1.03),
        ylim=(None, 1.04),
    )
