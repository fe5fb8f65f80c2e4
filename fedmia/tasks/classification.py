"""Classification with cross-entropy loss, numerically stable for probabilities near 1."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from fedmia.core.arrays import BoolArray, FloatArray, IntArray
from fedmia.tasks.base import TaskName
from fedmia.tasks.utility import RecordsByRole, WeightedRecords, divide_or_nan

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Classification:
    """A `Task` whose outputs are one logit per class."""

    output_size: int
    name: TaskName = "classification"

    def encode_targets(self, labels: Tensor) -> Tensor:
        import torch

        shape = (len(labels), self.output_size, labels.shape[1])
        return labels.new_zeros(shape, dtype=torch.float32).scatter_(1, labels[:, None], 1)

    def compute_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return -(targets * outputs.log_softmax(dim=1)).sum(dim=1)

    def compute_output_gradients(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return outputs.softmax(dim=1).sub_(targets)

    def compute_label_gradients(self, outputs: Tensor, labels: Tensor) -> Tensor:
        indices = labels[:, None]
        return outputs.softmax(dim=1).scatter_add_(1, indices, outputs.new_full(indices.shape, -1))

    def compute_label_losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        from torch.nn.functional import softplus

        margins, _ = compute_label_margins(outputs, labels[:, None])
        return softplus(margins.neg_())

    def compute_unit_gradients(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        margins, directions = compute_unit_gradients(outputs, labels[:, None])
        return margins.neg_().sigmoid_(), directions

    def compute_log_gradient_scales(self, outputs: FloatArray, labels: IntArray) -> FloatArray:
        return -np.logaddexp(0, compute_selected_margins(outputs, labels))

    def compute_record_losses(self, outputs: FloatArray, labels: IntArray) -> FloatArray:
        return compute_softplus(-compute_selected_margins(outputs, labels))

    def compute_membership_signal(self, outputs: FloatArray, labels: IntArray) -> FloatArray:
        return compute_selected_margins(outputs, labels)

    def measure_utility(self, records: RecordsByRole) -> dict[str, FloatArray]:
        is_correct = {
            role: find_correct_predictions(role_records.outputs, role_records.labels)
            for role, role_records in records._asdict().items()
        }
        accuracies = {
            f"{role}_accuracy": role_records.compute_means(is_correct[role])
            for role, role_records in records._asdict().items()
        }
        member_totals = records.member.sum_by_class(records.member.weights, self.output_size)
        held_out = records.held_out
        is_majority = held_out.labels == member_totals.argmax(axis=1)[held_out.strata]
        return {
            **accuracies,
            "baseline_accuracy": held_out.compute_means(is_majority),
            "generalization_gap": accuracies["member_accuracy"] - accuracies["held_out_accuracy"],
            "held_out_auroc": self._compute_macro_auroc(held_out),
            **self._measure_balanced_accuracy(held_out, is_correct["held_out"]),
        }

    def _compute_macro_auroc(self, records: WeightedRecords) -> FloatArray:
        """Average the one-against-rest AUROC over each stratum's classes."""
        classes = np.arange(int(self.output_size == 2), self.output_size)
        scores = compute_class_margins(records.outputs).T[classes]
        aurocs = records.compute_aurocs(scores, classes)
        return divide_or_nan(np.nansum(aurocs, axis=0), np.isfinite(aurocs).sum(axis=0))

    def _measure_balanced_accuracy(
        self, records: WeightedRecords, is_correct: BoolArray
    ) -> dict[str, FloatArray]:
        """Average the recall over each stratum's classes, of which there must be at least 2."""
        totals = records.sum_by_class(records.weights, self.output_size)
        correct_totals = records.sum_by_class(records.weights * is_correct, self.output_size)
        recalls = divide_or_nan(correct_totals, totals)
        residuals = records.weights * (is_correct - recalls[records.strata, records.labels])
        variances = divide_or_nan(records.sum_by_class(residuals**2, self.output_size), totals**2)
        class_counts = np.count_nonzero(totals, axis=1)
        chance = 1 / np.where(class_counts > 1, class_counts, np.nan)
        balanced_accuracies = np.nansum(recalls, axis=1) * chance
        return {
            "held_out_balanced_accuracy": balanced_accuracies,
            "gain": balanced_accuracies - chance,
            "gain_variance": np.nansum(variances, axis=1) * chance**2,
        }


def find_correct_predictions(logits: FloatArray, labels: IntArray) -> BoolArray:
    """Return the mask of the rows of (rows, classes) `logits` whose top class is the label."""
    return np.asarray(_find_top_classes(logits) == labels)


def compute_class_margins(logits: FloatArray) -> FloatArray:
    """Return ln(p / (1 − p)) for (rows, classes) `logits`, which stays finite where p is 1.0."""
    # Reductions over the classes are several times faster in column-major order.
    logits = logits.astype(np.float64, order="F")
    if logits.shape[1] == 2:
        return logits - logits[:, ::-1]
    shifted_logits = logits - logits.max(axis=1, keepdims=True)
    exponentials = np.exp(shifted_logits)
    # Only the top class can cancel the total, and its margin is replaced below.
    with np.errstate(divide="ignore"):
        margins = shifted_logits - np.log(exponentials.sum(axis=1, keepdims=True) - exponentials)
    top_classes = _find_top_classes(logits)
    margins[np.arange(len(logits)), top_classes] = compute_selected_margins(logits, top_classes)
    return np.asarray(margins)


def compute_selected_margins(logits: FloatArray, classes: IntArray) -> FloatArray:
    """Return the entries of `compute_class_margins(logits)` at the (rows,) indices `classes`."""
    if logits.shape[1] == 2:
        differences = np.subtract(logits[:, 1], logits[:, 0], dtype=np.float64)
        return np.asarray(differences * (2.0 * classes - 1))
    other_logits = logits.astype(np.float64, order="F")
    other_logits -= other_logits.max(axis=1, keepdims=True)
    row_indices = np.arange(len(logits))
    selected_logits = other_logits[row_indices, classes]
    other_logits[row_indices, classes] = -np.inf
    return np.asarray(selected_logits - compute_log_sum_exp(other_logits))


def compute_log_sum_exp(values: FloatArray) -> FloatArray:
    """Return ln Σ e^x over each row of (rows, columns) `values`, without overflow."""
    limit = np.finfo(values.dtype).max
    maxima = values.max(axis=1, keepdims=True).clip(-limit, limit)
    with np.errstate(divide="ignore"):
        return np.asarray(maxima[:, 0] + np.log(np.exp(values - maxima).sum(axis=1)))


def compute_softplus(values: FloatArray) -> FloatArray:
    """Return ln(1 + e^x), as `np.logaddexp(0, values)` does more slowly."""
    return np.asarray(np.maximum(values, 0) + np.log1p(np.exp(-np.abs(values))))


def _find_top_classes(logits: FloatArray) -> IntArray:
    if logits.shape[1] == 2:
        return (logits[:, 1] > logits[:, 0]).astype(np.intp)
    return np.asarray(logits.argmax(axis=1))


def compute_label_margins(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Compute ln(p / (1 − p)), where p is the probability of each record's label.

    Args:
        logits: (models, classes, records). Overwritten.
        labels: (models, 1, records).

    Returns:
        The (models, records) margins, and `logits` with each label's logit set to −∞.
    """
    label_logits = logits.gather(1, labels)[:, 0]
    other_logits = logits.scatter_(1, labels, -math.inf)
    return label_logits - other_logits.logsumexp(dim=1), other_logits


def compute_unit_gradients(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the label margins, and the cross-entropy's logit gradients divided by 1 − p.

    Args:
        logits: (models, classes, records). Overwritten.
        labels: (models, 1, records).

    Returns:
        The (models, records) margins and the (models, classes, records) gradients.
    """
    margins, other_logits = compute_label_margins(logits, labels)
    return margins, other_logits.softmax(dim=1).scatter_(1, labels, -1)
