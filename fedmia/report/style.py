"""The colors, markers and labels that all figures share."""

from collections.abc import Iterable
from itertools import cycle
from typing import Any

from fedmia.core.errors import escape_control_characters

LineStyle = dict[str, Any]
"""Keyword arguments of `Axes.plot`."""

# The Okabe–Ito palette, which is distinguishable with color vision deficiency.
BLUE = "#0072B2"
VERMILION = "#D55E00"
GREEN = "#009E73"
PALETTE = (BLUE, VERMILION, GREEN, "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
COMPARISON_STYLES: dict[str, LineStyle] = {
    "outsiders": {"color": VERMILION, "marker": "o"},
    "held_out": {"color": BLUE, "marker": "s"},
}
BOUND_LINESTYLES = {"yeom": ":", "erlingsson": "-.", "tight": "--", "mechanism": "-"}
SHIFT_BOUND_STYLE: LineStyle = {
    "color": "black",
    "marker": "_",
    "markersize": 7,
    "linewidth": 1.4,
    "zorder": 1.5,
}
MEMBER_STYLE: LineStyle = {"color": GREEN, "marker": "D", "fillstyle": "none", "markersize": 6}

MAX_LABEL_LENGTH = 44
_MARKERS = "osD^vPX*"


def assign_styles(names: Iterable[Any]) -> dict[Any, LineStyle]:
    """Map each distinct name to a color and a marker; the marker identifies it in grayscale."""
    styles = zip(dict.fromkeys(names), cycle(PALETTE), cycle(_MARKERS))
    return {name: {"color": color, "marker": marker} for name, color, marker in styles}


def sanitize_label(text: object, max_length: int = MAX_LABEL_LENGTH) -> str:
    """Convert user-supplied `text` to a single-line label, truncated to `max_length`."""
    label = escape_control_characters(" ".join(str(text).split()))
    if len(label) > max_length:
        label = f"{label[: max_length - 1]}…"
    # Matplotlib omits a label that starts with an underscore from the legend.
    return f" {label}" if label.startswith("_") else label
