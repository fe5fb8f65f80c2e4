"""Accumulates a cell's utility over its trials: overall, by group and by client."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fedmia.core.arrays import FloatArray
from fedmia.game.evaluation_set import EvaluationScope
from fedmia.game.game import Game
from fedmia.game.split import compute_held_out_weights
from fedmia.metrics.estimates import Estimates, RunningMeans
from fedmia.metrics.utility import get_column_limits, has_learned
from fedmia.simulation.utility import Utility

Row = dict[str, Any]

_GAIN_COLUMNS = ("gain", "gain_variance")
# Enough to estimate the overlap of held-out rows. Fewer trials overstate it, which is conservative.
_MAX_OVERLAP_TRIALS = 32


class UtilityAccumulator:
    """The utility of the counted trials of one cell, whose splits come from `game`."""

    def __init__(self, game: Game) -> None:
        self._game = game
        self._columns: list[str] = []
        self._means: dict[str, RunningMeans] = {}
        self._is_ever_held_out = np.zeros(len(game.population.table), dtype=bool)
        self._held_out_counts: list[int] = []
        self._design_effects: list[float] = []

    def add_trial(self, trial: int, utility: Mapping[str, Utility]) -> Row:
        """Add `TrialStatistics.utility`, and return the trial's overall values by column."""
        self._columns = list(utility["all"])
        for dimension, columns in utility.items():
            values = np.array([*columns.values()])
            if dimension not in self._means:
                self._means[dimension] = RunningMeans(values.shape)
            self._means[dimension].add(values)
        if trial < _MAX_OVERLAP_TRIALS:
            split = self._game.get_evaluation_set(trial, EvaluationScope()).split
            weights = compute_held_out_weights(split)
            self._design_effects.append(self._compute_design_effect(weights))
            is_held_out = weights > 0
            self._is_ever_held_out |= is_held_out
            self._held_out_counts.append(int(np.count_nonzero(is_held_out)))
        return {
            name: float(utility["all"][name][0]) for name in list_reported_columns(utility["all"])
        }

    def create_summary_columns(self) -> Row:
        """Return the overall means, the intervals of those on held-out records, and the verdict."""
        estimates = self._compute_estimates("all")
        overlap = np.mean(self._held_out_counts) / max(1, int(self._is_ever_held_out.sum()))
        columns = {name: float(values[0]) for name, values in convert_to_columns(estimates).items()}
        record_variance = float(estimates["gain_variance"].means[0] * np.mean(self._design_effects))
        gain = Estimates(*(array[0] for array in estimates["gain"]))
        return {**columns, "model_learned": has_learned(gain, record_variance, float(overlap))}

    def create_stratum_rows(self) -> Iterator[Row]:
        """Yield the rows of the `utility` table. A stratum without held-out records has none."""
        for dimension in ("group", "client"):
            estimates = self._compute_estimates(dimension)
            estimates = {name: item for name, item in estimates.items() if "outsider" not in name}
            columns = convert_to_columns(estimates)
            trial_counts = estimates["generalization_gap"].trial_counts
            names = self._game.population.group_names
            for stratum in np.flatnonzero(trial_counts).tolist():
                yield {
                    "by": dimension,
                    "value": names[stratum] if dimension == "group" else str(stratum),
                    "trials": trial_counts[stratum],
                    **{name: values[stratum] for name, values in columns.items()},
                }

    def _compute_design_effect(self, weights: FloatArray) -> float:
        """Return the factor by which a mean's variance rises if a subject's rows are identical."""
        subjects = self._game.population.subjects
        if subjects is None or not weights.any():
            return 1.0
        return float(np.square(np.bincount(subjects, weights)).sum() / np.square(weights).sum())

    def _compute_estimates(self, dimension: str) -> dict[str, Estimates]:
        arrays = self._means[dimension].compute_estimates()
        return dict(zip(self._columns, map(Estimates, *arrays), strict=True))


def list_reported_columns(columns: Mapping[str, Any]) -> list[str]:
    """Return the keys of `Task.measure_utility` that are result columns."""
    return [name for name in columns if name not in _GAIN_COLUMNS]


def convert_to_columns(estimates: Mapping[str, Estimates]) -> Row:
    """Return the means of the reported utility columns, with intervals on held-out records."""
    columns: Row = {}
    for name in list_reported_columns(estimates):
        if name.startswith(("member_", "outsider_")):
            columns[name] = estimates[name].means
        else:
            columns |= estimates[name].to_columns(name, get_column_limits(name))
    return columns
