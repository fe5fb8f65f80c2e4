"""Attacks that calibrate a record's margin against its margins in previous trials.

The models of previous trials are the reference models. As in the literature, a record is IN for
a model that was trained on it, and OUT for one that was not.
"""

from typing import ClassVar

import numpy as np
from pydantic import Field
from scipy.special import expit

from fedmia.attacks.base import Attack, History
from fedmia.core.arrays import BoolArray, FloatArray
from fedmia.federation.views import ModelView
from fedmia.game.split import Role
from fedmia.tasks.base import ALL_TASKS, TaskName

# The weight of the pooled variance in a record's variance estimate, in degrees of freedom.
_POOLED_VARIANCE_WEIGHT = 16
_STABILITY_EPSILON = 1e-12


class References:
    """The label margins of the records under the reference models.

    Attributes:
        margins: (references, records) label margins.
        in_mask: (references, records) mask of the trials in which a record was a member.
        out_mask: (references, records) mask of the trials in which it was held out. For a record
            that never was, the trials in which it belonged to no client. Held-out trials take
            precedence, because their models were trained on the record's subpopulation.
    """

    def __init__(self, history: History) -> None:
        self._history = history
        self.margins = np.stack([trial.statistics for trial in history.trials])
        roles = np.stack([trial.draw.roles for trial in history.trials])
        self.in_mask: BoolArray = roles == int(Role.MEMBER)
        held_out_mask = roles == int(Role.HELD_OUT)
        # An unscored row of a client, such as the participant's, may have been trained on.
        unassigned_mask = np.stack([trial.draw.clients for trial in history.trials]) < 0
        self.out_mask: BoolArray = held_out_mask | (
            unassigned_mask & ~self.in_mask & ~held_out_mask.any(axis=0)
        )

    def compute_probabilities(self) -> FloatArray:
        """Return the (references, records) label probabilities, converting each trial only once."""
        history = self._history
        cached = history.attack_state.get("probabilities", {})
        trial_indices = range(history.trial_count - len(self.margins), history.trial_count)
        probabilities = {
            index: cached[index] if index in cached else expit(margins)
            for index, margins in zip(trial_indices, self.margins, strict=True)
        }
        history.attack_state["probabilities"] = probabilities
        return np.stack(list(probabilities.values()))

    def fit_gaussians(self, mask: BoolArray) -> tuple[FloatArray, FloatArray]:
        """Fit one Gaussian per record to the margins that `mask` selects.

        Args:
            mask: (references, records) mask, such as `in_mask` or `out_mask`.

        Returns:
            The (records,) means, which are NaN where no margin is selected, and the (records,)
            predictive variances, which are shrunk towards the pooled variance.
        """
        counts = mask.sum(axis=0, dtype=np.int32)
        means = _compute_masked_means(self.margins, mask)
        squared_errors = np.square(self.margins - np.where(counts, means, 0).astype(np.float32))
        sums_of_squares = _compute_masked_sums(squared_errors, mask)
        degrees_of_freedom = np.maximum(counts - 1, 0)
        pooled_variance = 1.0
        if degrees_of_freedom.any():
            pooled_variance = sums_of_squares.sum() / degrees_of_freedom.sum()
        variances = sums_of_squares + _POOLED_VARIANCE_WEIGHT * pooled_variance
        variances /= degrees_of_freedom + _POOLED_VARIANCE_WEIGHT
        return means, np.maximum(variances, _STABILITY_EPSILON) * (1 + 1 / np.maximum(counts, 1))


def _compute_masked_sums(values: FloatArray | BoolArray, mask: BoolArray) -> FloatArray:
    """Sum the finite `values` that `mask` selects per record, faster than `sum(where=mask)`."""
    return np.asarray((values * mask).sum(axis=0, dtype=float))


def _compute_masked_means(values: FloatArray | BoolArray, mask: BoolArray) -> FloatArray:
    with np.errstate(invalid="ignore"):
        return np.asarray(_compute_masked_sums(values, mask) / mask.sum(axis=0, dtype=np.int32))


def _impute_with_offset(values: FloatArray, fallback_values: FloatArray) -> FloatArray:
    """Replace NaN by the fallback value plus the mean difference between the two arrays."""
    differences = (values - fallback_values)[~np.isnan(values - fallback_values)]
    offset = differences.mean() if differences.size else 0
    return np.where(np.isnan(values), fallback_values + offset, values)


def _impute_with_mean(values: FloatArray) -> FloatArray:
    """Replace NaN by the mean of the other values, or by 0.5 if there are none."""
    valid_values = values[~np.isnan(values)]
    return np.where(np.isnan(values), valid_values.mean() if valid_values.size else 0.5, values)


class _CalibratedAttack(Attack):
    uses_history: ClassVar[bool] = True
    tasks: ClassVar[tuple[TaskName, ...]] = ALL_TASKS
    warmup: ClassVar[int] = 16

    def observe(self, view: ModelView) -> FloatArray:
        return view.label_margins

    def decide(self, statistics: FloatArray, history: History) -> FloatArray:
        if not history.trials:
            return np.zeros(len(statistics))
        return self.calibrate_margins(statistics, References(history))

    def calibrate_margins(self, margins: FloatArray, references: References) -> FloatArray:
        """Return (records,) scores for the (records,) label margins of the current trial."""
        raise NotImplementedError


class Lira(_CalibratedAttack):
    """The log-likelihood ratio of Gaussians fitted to the record's IN and OUT margins (Carlini et
    al. 2022).

    For a record without IN references, the IN mean is its OUT mean plus the mean difference, which
    ranks such records as the offline form does.
    """

    kind: str = "lira"

    def calibrate_margins(self, margins: FloatArray, references: References) -> FloatArray:
        in_means, in_variances = references.fit_gaussians(references.in_mask)
        out_means, out_variances = references.fit_gaussians(references.out_mask)
        if np.isnan(in_means - out_means).all():
            return LiraOffline().calibrate_margins(margins, references)
        in_errors = margins - _impute_with_offset(in_means, out_means)
        out_errors = margins - _impute_with_offset(out_means, in_means)
        in_deviances = np.square(in_errors) / in_variances + np.log(in_variances)
        out_deviances = np.square(out_errors) / out_variances + np.log(out_variances)
        return np.asarray(np.nan_to_num((out_deviances - in_deviances) / 2))


class LiraOffline(_CalibratedAttack):
    """The z-score of the margin against the record's OUT margins (Carlini et al. 2022)."""

    kind: str = "lira_offline"

    def calibrate_margins(self, margins: FloatArray, references: References) -> FloatArray:
        means, variances = references.fit_gaussians(references.out_mask)
        return np.asarray((margins - _impute_with_mean(means)) / np.sqrt(variances))


class Reference(_CalibratedAttack):
    """The fraction of the record's OUT losses that are at least its loss (Ye et al. 2022)."""

    kind: str = "reference"

    def calibrate_margins(self, margins: FloatArray, references: References) -> FloatArray:
        fractions = _compute_masked_means(references.margins <= margins, references.out_mask)
        return np.nan_to_num(fractions, nan=0.5)


class Rmia(_CalibratedAttack):
    """The fraction of the table's rows with a lower likelihood ratio (Zarifzadeh et al. 2024)."""

    kind: str = "rmia"
    gamma: float = Field(1.0, gt=0)
    """The factor by which the other row's likelihood ratio must be lower."""
    offline: bool = False
    """Whether to use only OUT references, as is always done for a record without IN references."""

    def calibrate_margins(self, margins: FloatArray, references: References) -> FloatArray:
        probabilities = references.compute_probabilities()
        in_means = _compute_masked_means(probabilities, references.in_mask)
        out_means = _compute_masked_means(probabilities, references.out_mask)
        # The offline form assumes 1 − p_in = slope × (1 − p_out). Fit the slope by least squares.
        has_both_means = ~np.isnan(in_means - out_means)
        in_errors = 1 - in_means[has_both_means]
        out_errors = 1 - out_means[has_both_means]
        slope = (in_errors * out_errors).sum() / (np.square(out_errors).sum() + _STABILITY_EPSILON)
        slope = np.clip(slope, 0, 1)
        out_means = _impute_with_mean(out_means)
        offline_means = slope * out_means + 1 - slope
        in_means = np.where(np.isnan(in_means) | self.offline, offline_means, in_means)
        log_probabilities = -np.logaddexp(0, -margins.astype(float))
        log_ratios = log_probabilities - np.log((in_means + out_means) / 2 + _STABILITY_EPSILON)
        # A binary search is several times faster for sorted queries.
        order = np.argsort(log_ratios)
        sorted_ratios = log_ratios[order]
        ranks = np.empty_like(order)
        ranks[order] = np.searchsorted(sorted_ratios, sorted_ratios - np.log(self.gamma), "right")
        return np.asarray(ranks / len(log_ratios))
