"""Converts a cell's attack statistics to scores and metrics, in trial order."""

import hashlib
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np

from fedmia.attacks.base import Attack, History, PreviousTrial
from fedmia.attacks.learned import Combined, compute_class_quantiles
from fedmia.core.arrays import FloatArray, IntArray
from fedmia.core.errors import TrainingError
from fedmia.core.user_code import describe_exception
from fedmia.evaluation.shift_evaluator import ShiftEvaluator
from fedmia.evaluation.utility_table import UtilityAccumulator
from fedmia.game.split import COMPARISONS, MembershipSplit
from fedmia.metrics.estimates import RunningMeans
from fedmia.metrics.evaluator_group import EvaluatorGroup, split_by_scores
from fedmia.metrics.risk import ExposureCounter, TrialOutcomes
from fedmia.metrics.roc import FPR_GRID
from fedmia.metrics.trial import AttackEvaluator, TrialMetrics
from fedmia.planning.attack_instances import AttackInstance, select_primary_attacks
from fedmia.planning.plan import CellPlan
from fedmia.simulation.checkpoints import Checkpoints
from fedmia.simulation.trial_batch import TrialStatistics

Row = dict[str, Any]


class CellScorer:
    """Holds each attack's history and threshold across the trials of one cell.

    Args:
        cell_plan: The cell.
        shared_state: Attack state that all cells with the same game share.
    """

    def __init__(self, cell_plan: CellPlan, shared_state: dict[Hashable, Any]) -> None:
        scenario = cell_plan.cell.scenario
        population = cell_plan.game.population
        self._game = cell_plan.game
        self._shared_state = shared_state
        self._shift_evaluator = ShiftEvaluator(cell_plan)
        self._reported_attacks = [
            instance
            for instance in cell_plan.scored_attacks
            if instance in cell_plan.attack_instances
        ]
        self._histories = {
            instance: History(
                population.table,
                cell_plan.game.select_candidates(instance.scope.candidates),
                scenario.seed,
                scenario.history,
                shared_state,
                population.subjects,
            )
            for instance in cell_plan.scored_attacks
        }
        groups: dict[Hashable, EvaluatorGroup[AttackInstance]] = {}
        for instance in self._reported_attacks:
            key = (instance.scope, instance.attack.threshold_rule, instance.is_client_specific)
            if key not in groups:
                evaluator = AttackEvaluator(
                    instance.attack.threshold_rule,
                    self._histories[instance].labels,
                    scenario.history,
                    is_client_specific=instance.is_client_specific,
                )
                groups[key] = EvaluatorGroup(evaluator, [])
            groups[key].attacks.append(instance)
        self._evaluator_groups = list(groups.values())
        self.risks = {
            instance: RiskAccumulator(cell_plan, self._histories[instance].row_indices)
            for instance in select_primary_attacks(cell_plan.attack_instances)
        }
        self.trial_rows: list[Row] = []
        """One row per counted trial, attack instance and comparison."""
        self.utility = UtilityAccumulator(cell_plan.game)
        self.checkpoints: list[Checkpoints] = []
        self.training_seconds: list[float] = []

    def score_trial(self, trial_statistics: TrialStatistics) -> dict[AttackInstance, FloatArray]:
        """Score the next trial, and record its metrics unless it is a warm-up trial.

        Returns:
            For each reported attack instance, one score per row in its scope.

        Raises:
            TrainingError: If an attack raises an exception or returns invalid scores.
        """
        trial = trial_statistics.trial
        if trial_statistics.checkpoints:
            self.checkpoints.append(trial_statistics.checkpoints)
        self.training_seconds.append(trial_statistics.training_seconds)
        utility = self.utility.add_trial(trial, trial_statistics.utility) if trial >= 0 else {}
        scores_by_attack = self._run_attacks(trial_statistics)
        self._evaluator_groups = [
            subgroup
            for group in self._evaluator_groups
            for subgroup in split_by_scores(group, scores_by_attack)
        ]
        metrics_by_attack: dict[AttackInstance, list[TrialMetrics]] = {}
        for group in self._evaluator_groups:
            metrics = self._evaluate_group(group, trial, scores_by_attack[group.attacks[0]])
            metrics_by_attack |= dict.fromkeys(group.attacks, metrics)
        self.trial_rows += [
            {
                "trial": trial,
                **instance.key_columns,
                **vars(metrics),
                **utility,
                **self._shift_evaluator.compute_columns(trial, instance, metrics.against),
            }
            for instance in self._reported_attacks
            for metrics in metrics_by_attack[instance]
        ]
        return {instance: scores_by_attack[instance] for instance in self._reported_attacks}

    def fit_model_free_attacks(self, trials: range) -> None:
        """Fill the shared state of the attacks that need no model. It consumes the scorer."""
        for instance, history in self._histories.items():
            if not instance.attack.uses_model:
                for trial in trials:
                    instance.attack.decide(np.empty(0), history)
                    split = self._game.get_evaluation_set(trial, instance.scope).split
                    history.add(PreviousTrial(np.empty(0), split))

    def _run_attacks(self, trial_statistics: TrialStatistics) -> dict[AttackInstance, FloatArray]:
        """Return the scores of every scored attack, and add the trial to their histories."""
        trial = trial_statistics.trial
        scores_by_attack: dict[AttackInstance, FloatArray] = {}
        for (instance, history), statistics in zip(
            self._histories.items(), trial_statistics.attack_statistics, strict=True
        ):
            attack = instance.attack
            if instance.inputs:
                statistics = self._stack_input_scores(instance, scores_by_attack)
            scores = _compute_scores(attack, statistics, history)
            if scores.shape != history.row_indices.shape or not np.isfinite(scores).all():
                raise TrainingError(
                    f"{attack.kind} does not give each row a finite score in trial {trial}"
                )
            scores_by_attack[instance] = scores
            if attack.uses_history:
                split = self._game.get_evaluation_set(trial, instance.scope).split
                history.add(PreviousTrial(statistics, split))
        return scores_by_attack

    def _evaluate_group(
        self, group: EvaluatorGroup[AttackInstance], trial: int, scores: FloatArray
    ) -> list[TrialMetrics]:
        """Return the metrics of `scores`, none in a warm-up trial, and update the group's risks."""
        evaluator = group.evaluator
        attack = group.attacks[0].attack
        scope = group.attacks[0].scope
        split = self._game.get_evaluation_set(trial, scope).split
        if trial < 0:
            evaluator.update_thresholds(scores, split)
            return []
        risks = [self.risks[instance] for instance in group.attacks if instance in self.risks]
        if not risks and not attack.uses_model and attack.threshold == "above_zero":
            # The cells of a game repeat these scores, and the threshold has no state.
            key = (TrialMetrics, trial, scope, hashlib.sha256(scores.tobytes()).digest())
            if key not in self._shared_state:
                self._shared_state[key] = evaluator.compute_metrics(scores, split)
            return list(self._shared_state[key])
        metrics = evaluator.compute_metrics(scores, split)
        for risk in risks:
            risk.add_trial(evaluator, split)
        return metrics

    def _stack_input_scores(
        self, instance: AttackInstance, scores_by_attack: Mapping[AttackInstance, FloatArray]
    ) -> FloatArray:
        """Return the (rows, inputs) scores of `instance.inputs` on the rows of `instance`."""
        row_indices = self._histories[instance].row_indices
        columns = []
        for input_instance in instance.inputs:
            input_row_indices = self._histories[input_instance].row_indices
            scores = scores_by_attack[input_instance]
            if len(input_row_indices) != len(row_indices):
                scores = scores[np.searchsorted(input_row_indices, row_indices)]
            columns.append(scores)
            # The quantiles of client-specific scores would depend on the other rows' clients.
            is_per_class = input_instance.attack.per_class and not input_instance.is_client_specific
            if is_per_class and isinstance(instance.attack, Combined):
                columns.append(compute_class_quantiles(scores, self._histories[instance].labels))
        return np.column_stack(columns)


def _compute_scores(attack: Attack, statistics: FloatArray, history: History) -> FloatArray:
    try:
        # A copy, because a later attack may reuse the array before the scores are evaluated.
        return np.array(attack.decide(statistics, history), dtype=np.float32)
    except Exception as error:  # A user's attack must fail only its cell.
        raise TrainingError(f"{attack.kind} raised {describe_exception(error)}") from error


class RiskAccumulator:
    """Accumulates one attack's results by group, client, class, record and false-positive rate."""

    def __init__(self, cell_plan: CellPlan, row_indices: IntArray) -> None:
        population = cell_plan.game.population
        self.row_indices = row_indices
        self._labels = population.table.labels[row_indices]
        self._stratum_names = {
            "group": population.group_names,
            "client": tuple(map(str, range(cell_plan.game.partition.clients))),
            "class": population.table.classes,
        }
        self._breakdowns = {
            (comparison, dimension): RunningMeans(len(names))
            for comparison in COMPARISONS
            for dimension, names in self._stratum_names.items()
        }
        self.exposure = ExposureCounter(len(row_indices))
        self._tprs: dict[str, list[FloatArray]] = {}
        self._exposure_comparison: str | None = None

    def add_trial(self, evaluator: AttackEvaluator, split: MembershipSplit) -> None:
        """Add the predictions and ROC curves of the last trial that `evaluator` measured."""
        strata = {"group": split.groups, "client": split.clients, "class": self._labels}
        decisions = {name: evaluator.predict_members(name) for name in split.comparisons}
        outcomes = TrialOutcomes(split, decisions)
        for dimension, names in self._stratum_names.items():
            advantages_by_comparison = outcomes.compute_advantages(strata[dimension], len(names))
            for comparison, advantages in advantages_by_comparison.items():
                self._breakdowns[comparison, dimension].add(advantages)
        for comparison, predicted_members in decisions.items():
            tprs = evaluator.curves[comparison].compute_tprs(FPR_GRID)
            self._tprs.setdefault(comparison, []).append(tprs)
            # `held_out` comes first if it exists, and excludes the effect of the group.
            self._exposure_comparison = self._exposure_comparison or comparison
            if comparison == self._exposure_comparison:
                self.exposure.add(predicted_members, split, comparison)

    def compute_mean_tprs(self) -> dict[str, FloatArray]:
        """Return each comparison's TPR at `FPR_GRID`, averaged over the trials."""
        return {comparison: np.mean(tprs, axis=0) for comparison, tprs in self._tprs.items()}

    def create_breakdown_rows(self) -> Iterator[Row]:
        """Yield the advantage and its interval for each comparison and stratum."""
        for (comparison, dimension), breakdown in self._breakdowns.items():
            estimates = breakdown.compute_estimates()
            columns = estimates.to_columns("advantage", (-1, 1))
            for stratum in np.flatnonzero(estimates.trial_counts).tolist():
                yield {
                    "against": comparison,
                    "by": dimension,
                    "value": self._stratum_names[dimension][stratum],
                    "trials": estimates.trial_counts[stratum],
                    **{name: values[stratum] for name, values in columns.items()},
                }
