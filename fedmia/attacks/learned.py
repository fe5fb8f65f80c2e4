"""Attacks that fit a classifier to previous trials, whose models are the shadow models."""

from typing import ClassVar, Literal, cast

import numpy as np

from fedmia.attacks.base import Access, Attack, History
from fedmia.attacks.learner import MembershipClassifier, MonotonePriorClassifier, TrainingExamples
from fedmia.attacks.outputs import Stratified
from fedmia.core.arrays import FloatArray, IntArray
from fedmia.federation.views import ModelView, WeightsView
from fedmia.privacy.observers import Observer, get_included_observers
from fedmia.tasks.base import ALL_TASKS, TaskName


class Learned(Attack):
    """The base class of attacks that classify (records, k) statistics by logistic regression."""

    uses_history: ClassVar[bool] = True
    warmup: ClassVar[int] = 4
    classifier_class: ClassVar[type[MembershipClassifier]] = MembershipClassifier

    def assign_strata(self, labels: IntArray) -> IntArray:
        """Return a stratum ID per entry of `labels`. Each stratum has a separate classifier."""
        return np.zeros_like(labels)

    def decide(self, statistics: FloatArray, history: History) -> FloatArray:
        scores = np.zeros(len(statistics))
        strata = self.assign_strata(history.labels)
        if not history.trials:
            return scores
        # Refit only when the trial count has doubled.
        if history.attack_state.get("fit_generation") != history.trial_count.bit_length():
            examples = TrainingExamples.from_history(history)
            history.attack_state["fit_generation"] = history.trial_count.bit_length()
            example_strata = self.assign_strata(examples.labels)
            history.attack_state["classifiers"] = {
                stratum: self.classifier_class(examples[np.flatnonzero(example_strata == stratum)])
                for stratum in np.unique(strata)
            }
        for stratum, classifier in history.attack_state["classifiers"].items():
            indices = np.flatnonzero(strata == stratum)
            scores[indices] = classifier.predict_log_odds(statistics.take(indices, axis=0))
        return scores


class StackedScores(Learned):
    """The base class of attacks whose `observe` returns k membership scores per record.

    It sets `uses_history`, and a `warmup` of 4.
    """

    classifier_class: ClassVar[type[MembershipClassifier]] = MonotonePriorClassifier

    def decide(self, statistics: FloatArray, history: History) -> FloatArray:
        """Combine the scores by a classifier that is fitted to previous trials.

        The classifier is monotone in each score unless the trials give evidence against that.

        Args:
            statistics: (records, k) scores. A single column is returned unchanged.
            history: The previous trials.
        """
        if statistics.shape[1] == 1:
            return statistics[:, 0]
        return super().decide(statistics, history)


class Shadow(Learned):
    """One classifier per class on the confidence vector (Shokri et al. 2017), or one on the top
    three confidences (Salem et al. 2019)."""

    kind: str = "shadow"
    uses_candidate_subset: ClassVar[bool] = True
    form: Literal["shokri", "salem"] = "shokri"
    """The variant. A study can include both."""

    def observe(self, view: ModelView) -> FloatArray:
        return view.margins if self.form == "shokri" else np.sort(view.margins, axis=1)[:, -3:]

    def assign_strata(self, labels: IntArray) -> IntArray:
        return labels if self.form == "shokri" else super().assign_strata(labels)


class WhiteBox(Learned):
    """A classifier on the loss and each layer's gradient and inputs (after Nasr et al. 2019)."""

    kind: str = "white_box"
    tasks: ClassVar[tuple[TaskName, ...]] = ALL_TASKS
    uses_candidate_subset: ClassVar[bool] = True
    access: ClassVar[Access] = "weights"
    observers: ClassVar[tuple[Observer, ...]] = ("model", "participant", "server")

    def observe(self, view: ModelView) -> FloatArray:
        weights_view = cast(WeightsView, view)
        norms = np.column_stack([weights_view.gradient_norms, weights_view.activation_norms])
        log_norms = np.log(norms + 1e-20)
        has_classes = view.task is None or view.task.name == "classification"
        confidences = [view.margins.max(axis=1)] if has_classes else []
        return np.column_stack([view.label_margins, *confidences, log_norms])


class Combined(StackedScores):
    """A classifier on all of an observer's other scores."""

    kind: str = "combined"
    tasks: ClassVar[tuple[TaskName, ...]] = ALL_TASKS

    def uses_scores_of(self, other: Attack) -> bool:
        # A private statistic or a second training run would invalidate the DP bounds.
        is_eligible = other.uses_model and not (other.requires_training_loss or other.active)
        return (
            is_eligible
            and other.observer in get_included_observers(self.observer)
            and not isinstance(other, Combined)
            # Its knowledge of the groups is in its thresholds, and its scores repeat `loss`.
            and not isinstance(other, Stratified)
        )

    def observe(self, view: ModelView) -> FloatArray:
        return np.empty(0)


def compute_class_quantiles(scores: FloatArray, labels: IntArray) -> FloatArray:
    """Return each score's mid-rank within its class, in (0, 1), as float32.

    `Combined` gets it as an additional input for an attack with one threshold per class.
    """
    keys = labels.astype(np.int64) * len(scores) + np.unique(scores, return_inverse=True)[1]
    _, key_indices, key_counts = np.unique(keys, return_inverse=True, return_counts=True)
    ranks = (key_counts.cumsum() - key_counts / 2)[key_indices]
    class_sizes = np.bincount(labels)
    class_starts = class_sizes.cumsum() - class_sizes
    return np.asarray((ranks - class_starts[labels]) / class_sizes[labels], dtype=np.float32)
