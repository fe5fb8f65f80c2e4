"""Recommends one arm of a set against one threat, or says why none qualifies."""

import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from fedmia.core.arrays import BoolArray, FloatArray, IntArray
from fedmia.core.errors import format_list
from fedmia.evaluation.arms import Arm, ArmSet, Row
from fedmia.evaluation.strongest_attack import Threat
from fedmia.metrics.estimates import Estimates, estimate_means
from fedmia.metrics.inference import MIN_TRIALS_FOR_A_VERDICT, SIGNIFICANCE_LEVEL
from fedmia.metrics.utility import get_column_limits

_OUTCOME_COLUMNS = (
    *("label", "epsilon", "delta", "privacy_unit", "attack", "knowledge"),
    *("advantage", "advantage_low", "advantage_high"),
    *("metric", "utility", "utility_low", "utility_high"),
    *("baseline_cell", "utility_loss", "utility_loss_low", "utility_loss_high"),
    *("max_advantage", "max_utility_loss"),
)
_KEY_COLUMNS = ("comparison_set", "observer", "against")
RECOMMENDATION_COLUMNS = (
    *_KEY_COLUMNS,
    *("tied_cells", "reason", "additional_trials", *_OUTCOME_COLUMNS),
)
TRADEOFF_COLUMNS = (
    *(*_KEY_COLUMNS, *_OUTCOME_COLUMNS),
    *("model_learned", "qualifies", "on_frontier", "recommended", "objection"),
)
_MAX_ADDITIONAL_TRIALS = 100_000


class Recommendation:
    """The decision for `threat` among the arms of `arm_set` that have an attack for it.

    An arm qualifies if its model learned, it has no alarm or objection, and the upper 95% limits of
    its advantage and of its paired utility loss are within the limits. Of those, the arms whose
    advantage is not shown to exceed the lowest one are tied, and the smallest ε wins.
    """

    def __init__(self, arm_set: ArmSet, threat: Threat) -> None:
        self._arm_set = arm_set
        self._threat = threat
        self._limits = arm_set.limits
        self._arms = [arm for arm in arm_set.arms if threat in arm.attacks]
        self._trial_advantages = np.stack([arm.attacks[threat].advantages for arm in self._arms])
        self._advantages = estimate_means(self._trial_advantages)
        metric = arm_set.metric
        trial_utilities = np.stack([arm.utilities[metric] for arm in self._arms])
        self._utilities = estimate_means(trial_utilities)
        self._baseline = _select_baseline(arm_set)
        baseline_utilities = self._baseline.utilities[metric]
        losses = metric.sign * (baseline_utilities - trial_utilities)
        scale = estimate_means(baseline_utilities).means if metric.is_error else 1
        self._losses = estimate_means(losses / scale)
        self._columns = {
            **self._advantages.to_columns("advantage", (-1, 1)),
            **self._utilities.to_columns("utility", get_column_limits(metric.column)),
            **self._losses.to_columns("utility_loss"),
        }
        self._has_enough_trials = len(baseline_utilities) >= MIN_TRIALS_FOR_A_VERDICT
        self._is_eligible = np.array(
            [bool(arm.model_learned) and not arm.has_alarm for arm in self._arms]
        )
        self._has_objection = np.array([bool(arm.attacks[threat].objection) for arm in self._arms])
        self._qualifies = (
            self._meet_limits("_high") & ~self._has_objection & self._has_enough_trials
        )

    def create_row(self) -> Row:
        """Return the row of the `recommendation` table."""
        if not self._qualifies.any():
            reason, trial_count = self._explain_rejection()
            columns = {**self._arm_set.columns, **self._get_shared_columns(), "tied_cells": ""}
            columns |= {"label": "", "privacy_unit": ""}
            return {**columns, "reason": reason, "additional_trials": trial_count}
        index, *tied_indices = self._ranked_ties
        reason, trial_count = self._explain_selection(index, tied_indices)
        if self._baseline.is_defended:
            reason += " The loss against a model with no defense is unknown."
        return {
            **self._get_arm_columns(index),
            "tied_cells": " ".join(str(self._arms[tied].cell) for tied in sorted(tied_indices)),
            "reason": reason,
            "additional_trials": trial_count,
        }

    def create_tradeoff_rows(self) -> Iterator[Row]:
        """Yield each arm's row of the `tradeoff` table."""
        on_frontier = self._find_frontier()
        for index, arm in enumerate(self._arms):
            yield {
                **self._get_arm_columns(index),
                "model_learned": arm.model_learned,
                "qualifies": self._qualifies[index],
                "on_frontier": on_frontier[index],
                "objection": arm.attacks[self._threat].objection,
                "recommended": index in self._ranked_ties[:1],
            }

    def _meet_limits(self, suffix: str) -> BoolArray:
        return np.asarray(
            self._is_eligible
            & (self._columns[f"advantage{suffix}"] <= self._limits.max_advantage)
            & (self._columns[f"utility_loss{suffix}"] <= self._limits.max_utility_loss)
        )

    @cached_property
    def _tie_level(self) -> float:
        """Bonferroni's level, because the lowest advantage is selected after the fact."""
        return SIGNIFICANCE_LEVEL / max(1, int(np.count_nonzero(self._qualifies)) - 1)

    @cached_property
    def _ranked_ties(self) -> list[int]:
        """The qualifying arms that are tied with the lowest advantage, the recommended first."""
        if not self._qualifies.any():
            return []
        lowest_index = _find_minimum(self._advantages.means, self._qualifies)
        differences = self._compare_advantages(lowest_index)
        is_higher = differences.means > differences.compute_half_widths(self._tie_level)

        def get_sort_key(index: int) -> tuple[float, ...]:
            arm = self._arms[index]
            return *self._get_budget_key(index), arm.is_defended, self._losses.means[index]

        return sorted(np.flatnonzero(self._qualifies & ~is_higher).tolist(), key=get_sort_key)

    def _get_budget_key(self, index: int) -> tuple[float, ...]:
        """Return the ε of the threat, the ε of a member, and δ."""
        attack = self._arms[index].attacks[self._threat]
        # Calibration ends up to 0.2% below the requested ε, which must not decide a tie.
        epsilons = (budget.epsilon * 1.001 for budget in (attack.budget, attack.member_budget))
        delta = attack.member_budget.delta
        return *(float(f"{value:.2g}") for value in epsilons), 1 if math.isnan(delta) else delta

    def _compare_advantages(self, index: int) -> Estimates:
        return estimate_means(self._trial_advantages - self._trial_advantages[index])

    def _explain_selection(self, index: int, tied_indices: list[int]) -> tuple[str, float]:
        if np.count_nonzero(self._qualifies) == 1:
            return "It is the only cell that is shown to meet both limits.", math.nan
        if not tied_indices:
            return "It has the lowest advantage of the cells that meet both limits.", math.nan
        criterion = "the highest utility"
        budget_key, next_budget_key = map(self._get_budget_key, (index, tied_indices[0]))
        if budget_key < next_budget_key:
            criterion = (
                "the smallest ε" if budget_key[:2] < next_budget_key[:2] else "the smallest δ"
            )
        elif not self._arms[index].is_defended and self._arms[tied_indices[0]].is_defended:
            criterion = "no defense to maintain"
        differences = self._compare_advantages(index)
        trial_counts = differences.count_additional_trials(differences.means, self._tie_level)
        trial_count = _limit_trial_count(float(trial_counts[tied_indices].min()))
        labels = format_list((f"({self._arms[tied].label})" for tied in tied_indices), limit=3)
        outlook = (
            "No feasible number of trials would resolve the tie."
            if math.isnan(trial_count)
            else f"If the measured difference is real, about {trial_count:,.0f} more trials would "
            f"resolve {'one of these ties' if tied_indices[1:] else 'the tie'}."
        )
        return (
            f"Its advantage is tied with {labels}, and it has {criterion}. {outlook}",
            trial_count,
        )

    def _explain_rejection(self) -> tuple[str, float]:
        if np.isnan(self._utilities.means).all():
            return (
                "Utility is unknown, because no records are held out or they have one class. "
                "Decrease game.member_share or game.members."
            ), math.nan
        if not self._has_enough_trials:
            missing_count = MIN_TRIALS_FOR_A_VERDICT - self._trial_advantages.shape[1]
            reason = f"A recommendation needs at least {MIN_TRIALS_FOR_A_VERDICT} trials."
            return reason, missing_count
        if not any(arm.model_learned for arm in self._arms):
            return (
                "No model learned: none is shown to predict held-out records better than the "
                "baseline, so a low advantage says nothing about privacy."
            ), math.nan
        if not self._is_eligible.any():
            return "Every cell whose model learned leaks more than it claims (ALARM).", math.nan
        is_promising = self._meet_limits("")
        if (is_promising & ~self._has_objection).any():
            return self._explain_wide_intervals(is_promising & ~self._has_objection)
        if is_promising.any():
            arm = self._arms[_find_minimum(self._advantages.means, is_promising)]
            objection = arm.attacks[self._threat].objection
            return f"Under {arm.label} the estimates meet both limits, but {objection}.", math.nan
        return self._explain_missed_limits(), math.nan

    def _explain_wide_intervals(self, is_promising: BoolArray) -> tuple[str, float]:
        trial_counts = np.zeros(len(self._arms))
        for estimates, name, limit in (
            (self._advantages, "advantage", self._limits.max_advantage),
            (self._losses, "utility_loss", self._limits.max_utility_loss),
        ):
            counts = estimates.count_additional_trials(limit - estimates.means)
            is_shown = self._columns[f"{name}_high"] <= limit
            trial_counts = np.maximum(trial_counts, np.where(is_shown, 0, counts))
        index = _find_minimum(trial_counts, is_promising)
        trial_count = _limit_trial_count(trial_counts[index])
        outlook = "" if math.isnan(trial_count) else f" About {trial_count:,.0f} more trials would."
        return (
            f"The closest is {self._describe_arm(index)}: its estimates meet both limits, but "
            f"their intervals do not show it.{outlook}"
        ), trial_count

    def _explain_missed_limits(self) -> str:
        is_useful = self._is_eligible & (self._losses.means <= self._limits.max_utility_loss)
        is_private = self._is_eligible & (self._advantages.means <= self._limits.max_advantage)
        sentences = ["No cell meets both limits."]
        if is_useful.any():
            arm = self._describe_arm(_find_minimum(self._advantages.means, is_useful))
            sentences.append(f"Within the utility limit, the lowest advantage is under {arm}.")
        if is_private.any():
            arm = self._describe_arm(_find_minimum(self._losses.means, is_private))
            sentences.append(f"Within the advantage limit, the best utility is under {arm}.")
        return " ".join(sentences)

    def _describe_arm(self, index: int) -> str:
        return (
            f"{self._arms[index].label} (advantage {self._advantages.means[index]:z.3f}, utility "
            f"loss {self._losses.means[index]:z.3f})"
        )

    def _find_frontier(self) -> BoolArray:
        """Mark the eligible arms that no other one beats in both mean advantage and utility."""
        order = np.lexsort((self._losses.means, self._advantages.means))
        losses = np.where(self._is_eligible, self._losses.means, np.inf)[order]
        on_frontier = np.empty(len(order), dtype=bool)
        on_frontier[order] = losses < np.append(np.inf, np.fmin.accumulate(losses)[:-1])
        return on_frontier

    def _get_shared_columns(self) -> Row:
        return {
            "comparison_set": self._arm_set.arms[0].cell,
            **self._threat._asdict(),
            "knowledge": "",
            "metric": self._arm_set.metric.column,
            "baseline_cell": self._baseline.cell,
            "max_advantage": self._limits.max_advantage,
            "max_utility_loss": self._limits.max_utility_loss,
        }

    def _get_arm_columns(self, index: int) -> Row:
        arm = self._arms[index]
        attack = arm.attacks[self._threat]
        return {
            **arm.columns,
            **self._get_shared_columns(),
            "label": arm.label,
            **attack.budget._asdict(),
            "attack": attack.name,
            "knowledge": attack.knowledge,
            **{name: values[index] for name, values in self._columns.items()},
        }


def _select_baseline(arm_set: ArmSet) -> Arm:
    """Return the most useful undefended arm whose model learned, or else the most useful arm."""
    metric = arm_set.metric

    def get_sort_key(arm: Arm) -> tuple[bool, float]:
        utility = metric.sign * float(estimate_means(arm.utilities[metric]).means)
        is_preferred = bool(arm.model_learned) and not arm.is_defended
        return is_preferred, -math.inf if math.isnan(utility) else utility

    return max(arm_set.arms, key=get_sort_key)


def _find_minimum(values: FloatArray, mask: BoolArray) -> int:
    indices: IntArray = np.flatnonzero(mask)
    return int(indices[values[indices].argmin()])


def _limit_trial_count(trial_count: float) -> float:
    """Round up to two significant digits, and return NaN for more than a study can have."""
    if not trial_count <= _MAX_ADDITIONAL_TRIALS:
        return math.nan
    unit = 10 ** max(0, len(str(int(trial_count))) - 2)
    return float(math.ceil(trial_count / unit) * unit)
