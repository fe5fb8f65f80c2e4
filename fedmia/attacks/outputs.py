"""Attacks on the final model, one record at a time.

Scores are monotone transforms of the published ones to a log scale, which prevents ties between
confident predictions.
"""

from typing import ClassVar, cast

import numpy as np

from fedmia.attacks.base import Access, Attack
from fedmia.core.arrays import FloatArray
from fedmia.federation.views import InformedView, ModelView, WeightsView
from fedmia.metrics.trial import ThresholdRule
from fedmia.privacy.observers import Observer
from fedmia.tasks.base import ALL_TASKS, TaskName
from fedmia.tasks.classification import compute_log_sum_exp, compute_softplus
from fedmia.tasks.regression import compute_residuals


class Loss(Attack):
    """A low loss: the optimal-threshold attack of Humphries et al. (2023)."""

    kind: str = "loss"
    tasks: ClassVar[tuple[TaskName, ...]] = ALL_TASKS

    def observe(self, view: ModelView) -> FloatArray:
        return view.label_margins


class Residual(Attack):
    """A small absolute residual of a regression (Yeom et al. 2018)."""

    kind: str = "residual"
    tasks: ClassVar[tuple[TaskName, ...]] = ("regression",)

    def observe(self, view: ModelView) -> FloatArray:
        return -np.abs(compute_residuals(view.logits, view.labels))


class Stratified(Loss):
    """A low loss, with one threshold per group: the attacker knows each record's subpopulation."""

    kind: str = "stratified"
    threshold: ClassVar[ThresholdRule] = "learned_per_group"


class MeanLoss(Attack):
    """A loss no higher than the mean training loss (Yeom et al. 2018)."""

    kind: str = "mean_loss"
    tasks: ClassVar[tuple[TaskName, ...]] = ALL_TASKS
    threshold: ClassVar[ThresholdRule] = "above_zero"
    requires_training_loss: ClassVar[bool] = True

    def observe(self, view: ModelView) -> FloatArray:
        return (view.losses <= cast(InformedView, view).mean_training_loss).astype(float)


class Correctness(Attack):
    """A correct prediction (Yeom et al. 2018)."""

    kind: str = "correctness"
    threshold: ClassVar[ThresholdRule] = "above_zero"

    def observe(self, view: ModelView) -> FloatArray:
        return view.correct.astype(float)


class Confidence(Attack):
    """A high top probability (Salem et al. 2019)."""

    kind: str = "confidence"

    def observe(self, view: ModelView) -> FloatArray:
        return np.asarray(view.margins.max(axis=1))


class Entropy(Attack):
    """A low entropy (Salem et al. 2019)."""

    kind: str = "entropy"

    def observe(self, view: ModelView) -> FloatArray:
        losses = compute_softplus(-view.margins)
        return -compute_log_sum_exp(_compute_log_softplus(-view.margins, losses) - losses)


class ModifiedEntropy(Attack):
    """A low label-dependent entropy, with one threshold per class (Song and Mittal 2021)."""

    kind: str = "modified_entropy"
    threshold: ClassVar[ThresholdRule] = "learned_per_class"

    def observe(self, view: ModelView) -> FloatArray:
        # Every term is −e ln(1 − e), where e is 1 − p for the true class and p for the others.
        error_margins = view.margins.copy(order="F")
        error_margins[np.arange(len(view.labels)), view.labels] *= -1
        losses = compute_softplus(error_margins)
        log_errors = error_margins - losses
        return -compute_log_sum_exp(_compute_log_softplus(error_margins, losses) + log_errors)


class GradientNorm(Attack):
    """A small gradient norm at the final weights (Nasr et al. 2019)."""

    kind: str = "gradient_norm"
    tasks: ClassVar[tuple[TaskName, ...]] = ALL_TASKS
    access: ClassVar[Access] = "weights"
    observers: ClassVar[tuple[Observer, ...]] = ("model", "participant", "server")
    uses_candidate_subset: ClassVar[bool] = True

    def observe(self, view: ModelView) -> FloatArray:
        weights_view = cast(WeightsView, view)
        norms = np.linalg.norm(weights_view.gradient_norms, axis=1)
        return np.asarray(-weights_view.log_gradient_scales - np.log(norms + 1e-20))


def _compute_log_softplus(values: FloatArray, softplus_values: FloatArray) -> FloatArray:
    """Return ln ln(1 + e^x) from x and ln(1 + e^x), using its limit x where e^x would underflow."""
    with np.errstate(divide="ignore"):
        return np.where(values < -40, values, np.log(softplus_values))
