"""The utility metrics of all tasks, and the test of whether a model learned."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from fedmia.metrics.estimates import Estimates

_ROUNDING_TOLERANCE = 1e-9


@dataclass(frozen=True)
class UtilityMetric:
    """A measure of a model's predictions on held-out records."""

    name: str
    label: str
    """The name in a sentence."""
    is_error: bool = False
    """Whether lower is better. An error has a unit, so a loss in it is relative."""

    @property
    def column(self) -> str:
        """The column of the result tables."""
        return f"held_out_{self.name}"

    @property
    def sign(self) -> int:
        """The factor that makes a higher value better."""
        return -1 if self.is_error else 1


UTILITY_METRICS = {
    metric.name: metric
    for metric in (
        UtilityMetric("auroc", "AUROC"),
        UtilityMetric("balanced_accuracy", "balanced accuracy"),
        UtilityMetric("accuracy", "accuracy"),
        UtilityMetric("rmse", "RMSE", is_error=True),
        UtilityMetric("perplexity", "perplexity", is_error=True),
    )
}


def list_measured_metrics(columns: Collection[str]) -> list[UtilityMetric]:
    """Return the metrics whose column is among `columns`, with a task's default first."""
    return [metric for metric in UTILITY_METRICS.values() if metric.column in columns]


def get_column_limits(column: str) -> tuple[float, float]:
    """Return the range of the values in a column of `Task.measure_utility`."""
    if column.endswith(("accuracy", "auroc")):
        return 0, 1
    return -math.inf if column == "generalization_gap" else 0, math.inf


def has_learned(gain: Estimates, record_variance: float, overlap: float) -> bool | None:
    """Return whether the lower 95% limit of the gain over the baseline is positive.

    Trials resample one table, in which even random labels correlate with the features by chance.
    An interval over trials alone would report that as learning, so the table's own sampling
    variance is added. Members and held-out records each contribute it once.

    Args:
        gain: The scalar estimate of the task's `gain`.
        record_variance: The mean of the task's `gain_variance`.
        overlap: The held-out rows of one trial, as a share of those of all trials.

    Returns:
        None if fewer than 2 trials have a gain.
    """
    if gain.trial_counts < 2:
        return None
    standard_error = np.sqrt(gain.standard_errors**2 + 2 * overlap * record_variance)
    half_width = gain._replace(standard_errors=standard_error).compute_half_widths()
    return bool(gain.means - half_width > _ROUNDING_TOLERANCE)
