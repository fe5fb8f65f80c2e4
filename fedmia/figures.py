"""The report's panels, for use in custom figures.

Each `plot_*` function draws rows of a result table on a Matplotlib `Axes` and returns None. It
labels its lines but adds no legend; call `axes.legend()` for one.
"""

from fedmia.report.by_epsilon import plot_accuracy, plot_advantage, plot_parts
from fedmia.report.by_shift import plot_shift
from fedmia.report.decision_panels import plot_frontier, plot_rounds, plot_utility
from fedmia.report.panels import (
    plot_draw,
    plot_learning,
    plot_ranking,
    plot_risk,
    plot_roc,
    plot_tradeoff,
)
from fedmia.report.strongest import strongest_attacks

__all__ = [
    "plot_accuracy",
    "plot_advantage",
    "plot_draw",
    "plot_frontier",
    "plot_learning",
    "plot_parts",
    "plot_ranking",
    "plot_risk",
    "plot_roc",
    "plot_rounds",
    "plot_shift",
    "plot_tradeoff",
    "plot_utility",
    "strongest_attacks",
]
