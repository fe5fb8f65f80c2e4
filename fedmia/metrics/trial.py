"""Computes the metrics of one attack over consecutive trials."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from fedmia.core.arrays import BoolArray, FloatArray, IntArray
from fedmia.game.arrays import narrow_integers
from fedmia.game.split import MembershipSplit, Role
from fedmia.metrics.ranking import Ranking
from fedmia.metrics.roc import Roc
from fedmia.metrics.thresholds import ThresholdLearner

ThresholdRule = Literal["learned", "learned_per_class", "learned_per_group", "above_zero"]


@dataclass(frozen=True, kw_only=True)
class TrialMetrics:
    """One attack's metrics in one trial and comparison. The fields are result columns."""

    against: str
    advantage: float
    tpr: float
    fpr: float
    record_part: float
    population_part: float
    advantage_in_sample: float
    auc: float
    tpr_at_1pct_fpr: float
    tpr_at_0_1pct_fpr: float


class AttackEvaluator:
    """Evaluates trials in order, making each trial's decisions before reading its membership."""

    def __init__(
        self,
        rule: ThresholdRule,
        labels: IntArray,
        history: int,
        *,
        is_client_specific: bool = False,
    ) -> None:
        """Create an evaluator with an empty history.

        Args:
            rule: How the decision threshold is selected.
            labels: The (rows,) class labels, used by `learned_per_class`.
            history: The maximum number of previous trials from which thresholds are learned.
            is_client_specific: Whether each score depends on the row's target client. Such scores
                get no quantile threshold, through which other rows' clients could leak the groups.
        """
        self.curves: dict[str, Roc] = {}
        """The ROC curve of the last trial, by comparison."""
        self._learns_threshold = rule != "above_zero"
        self._is_per_group = rule == "learned_per_group"
        self._strata: IntArray | None = None
        if rule == "learned_per_class":
            self._strata = narrow_integers(np.unique(labels, return_inverse=True)[1])
        self._learners: dict[tuple[str, int], ThresholdLearner] = defaultdict(
            lambda: ThresholdLearner(
                history,
                use_quantiles=not is_client_specific,
                prefers_quantiles=rule == "learned_per_group",
            )
        )
        """By comparison and stratum."""
        self._rankings: list[Ranking] = []
        """The last trial's ranking of each stratum."""
        self._cutoffs: dict[str, list[int]] = {}
        """The last trial's cutoff of each stratum, by comparison."""

    def compute_metrics(self, scores: FloatArray, split: MembershipSplit) -> list[TrialMetrics]:
        """Return the metrics of (rows,) `scores` for each comparison, and update the thresholds."""
        if not split.comparisons:
            return []
        ranking = Ranking.from_scores(scores)
        self._rankings = self._split_ranking(ranking, split)
        self._cutoffs = {name: self._select_cutoffs(name) for name in split.comparisons}
        stratum_curves = [_compute_curves(stratum, split) for stratum in self._rankings]
        self._add_curves(stratum_curves)
        is_stratified = len(stratum_curves) > 1
        self.curves = _compute_curves(ranking, split) if is_stratified else stratum_curves[0]
        return [self._measure_comparison(name, stratum_curves) for name in self.curves]

    def update_thresholds(self, scores: FloatArray, split: MembershipSplit) -> None:
        """Update the thresholds as `compute_metrics` does, for a trial that is not measured."""
        if self._learns_threshold and split.comparisons:
            rankings = self._split_ranking(Ranking.from_scores(scores), split)
            self._add_curves([_compute_curves(ranking, split) for ranking in rankings])

    def predict_members(self, comparison: str) -> BoolArray:
        """Return the (rows,) decisions for `comparison` in the last `compute_metrics` call."""
        predicted_members = np.zeros(len(self.curves[comparison].ranking.order), dtype=bool)
        for ranking, cutoff in zip(self._rankings, self._cutoffs[comparison], strict=True):
            predicted_members[ranking.order[: ranking.row_counts[cutoff]]] = True
        return predicted_members

    def _split_ranking(self, ranking: Ranking, split: MembershipSplit) -> list[Ranking]:
        if self._is_per_group:
            return ranking.split_by_stratum(narrow_integers(split.groups))
        return [ranking] if self._strata is None else ranking.split_by_stratum(self._strata)

    def _select_cutoffs(self, comparison: str) -> list[int]:
        if not self._learns_threshold:
            return [int(np.count_nonzero(ranking.thresholds > 0)) for ranking in self._rankings]
        return [
            self._learners[comparison, stratum].select_cutoff(ranking)
            for stratum, ranking in enumerate(self._rankings)
        ]

    def _add_curves(self, stratum_curves: Sequence[dict[str, Roc]]) -> None:
        if self._learns_threshold:
            for stratum, curves in enumerate(stratum_curves):
                for comparison, curve in curves.items():
                    self._learners[comparison, stratum].add_trial(curve)

    def _measure_comparison(
        self, comparison: str, stratum_curves: Sequence[dict[str, Roc]]
    ) -> TrialMetrics:
        cutoffs = self._cutoffs[comparison]
        tpr = _compute_rate([curves[comparison].tpr for curves in stratum_curves], cutoffs)
        fpr = _compute_rate([curves[comparison].fpr for curves in stratum_curves], cutoffs)
        held_out_fpr = np.nan
        if comparison == "outsiders" and "held_out" in self.curves:
            held_out_fpr = _compute_rate(
                [curves["held_out"].fpr for curves in stratum_curves], cutoffs
            )
        overall_curve = self.curves[comparison]
        return TrialMetrics(
            against=comparison,
            advantage=tpr - fpr,
            tpr=tpr,
            fpr=fpr,
            record_part=tpr - held_out_fpr,
            population_part=held_out_fpr - fpr,
            advantage_in_sample=sum(curves[comparison].max_advantage for curves in stratum_curves),
            auc=overall_curve.auc,
            tpr_at_1pct_fpr=overall_curve.compute_tpr(0.01),
            tpr_at_0_1pct_fpr=overall_curve.compute_tpr(0.001),
        )


def _compute_curves(ranking: Ranking, split: MembershipSplit) -> dict[str, Roc]:
    """Return the curve of the rows in `ranking`, by comparison."""
    tpr = ranking.accumulate_weights(split.get_role_weights(Role.MEMBER))
    return {
        comparison: Roc(ranking, tpr, ranking.accumulate_weights(weights), weights)
        for comparison, weights in split.comparisons.items()
    }


def _compute_rate(cumulative_weights: Sequence[FloatArray], cutoffs: Sequence[int]) -> float:
    """Return the fraction of the strata's weight that `cutoffs` select: exactly 1 for all rows."""
    selected_weight = sum(
        float(weights[cutoff]) for weights, cutoff in zip(cumulative_weights, cutoffs, strict=True)
    )
    return selected_weight / sum(float(weights[-1]) for weights in cumulative_weights)


def compute_classifier_metrics(tpr: float, fpr: float, prior: float) -> dict[str, float]:
    """Return an attack's accuracy, precision, recall and F1 if a share `prior` are members.

    The precision is NaN if the attack predicts no member.
    """
    true_positives = prior * tpr
    predicted_members = true_positives + (1 - prior) * fpr
    return {
        "attack_accuracy": true_positives + (1 - prior) * (1 - fpr),
        "precision": true_positives / predicted_members if predicted_members else np.nan,
        "recall": tpr,
        "f1": 2 * true_positives / (prior + predicted_members),
    }
