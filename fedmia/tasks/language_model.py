"""Causal language modeling. A text's loss is the mean negative log-probability of its tokens."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from fedmia.core.arrays import FloatArray, IntArray
from fedmia.tasks.base import Labels, TaskName
from fedmia.tasks.utility import RecordsByRole, WeightedRecords

if TYPE_CHECKING:
    from torch import Tensor

PADDING_OUTPUT = 1.0
"""The output after a text's last token. It is positive, so it is not a log-probability."""

_MIN_LOSS = 1e-12
# Above the rounding error of a loss, so that an unchanged model has no gain.
_MIN_GAIN = 1e-4
_MAX_LOG_PERPLEXITY = 300


@dataclass(frozen=True)
class LanguageModel:
    """A `Task` whose outputs are the log-probabilities of the record's own tokens.

    The tokens are the features, so training needs no label. A record's label is its loss before
    fine-tuning, which is the baseline of utility and the reference of an attack.
    """

    output_size: int
    name: TaskName = "language_model"

    def encode_targets(self, labels: Tensor) -> Tensor:
        return labels.new_zeros(len(labels), self.output_size, labels.shape[1])

    def compute_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs * self.compute_output_gradients(outputs, targets)).sum(dim=1)

    def compute_output_gradients(self, outputs: Tensor, targets: Tensor) -> Tensor:
        is_token = outputs != PADDING_OUTPUT
        return is_token / -is_token.sum(dim=1, keepdim=True).clamp(min=1)

    def compute_label_gradients(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return self.compute_output_gradients(outputs, labels)

    def compute_label_losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return self.compute_losses(outputs, labels)

    def compute_unit_gradients(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return labels.new_ones(labels.shape), self.compute_output_gradients(outputs, labels)

    def compute_log_gradient_scales(self, outputs: FloatArray, labels: Labels) -> FloatArray:
        return np.zeros(len(outputs))

    def compute_record_losses(self, outputs: FloatArray, labels: Labels) -> FloatArray:
        return compute_text_losses(outputs)

    def compute_membership_signal(self, outputs: FloatArray, labels: Labels) -> FloatArray:
        # The log odds of e^−loss, which is the geometric mean of the tokens' probabilities.
        losses = np.maximum(compute_text_losses(outputs), _MIN_LOSS)
        return np.asarray(-losses - np.log(-np.expm1(-losses)))

    def measure_utility(self, records: RecordsByRole) -> dict[str, FloatArray]:
        losses = {
            role: compute_text_losses(role_records.outputs)
            for role, role_records in records._asdict().items()
        }
        perplexities = {
            f"{role}_perplexity": _compute_perplexities(role_records, losses[role])
            for role, role_records in records._asdict().items()
        }
        held_out = records.held_out
        baseline_losses = held_out.labels.astype(np.float64)
        token_records = _weight_by_tokens(held_out)
        gains = baseline_losses - losses["held_out"] - _MIN_GAIN
        gaps = perplexities["held_out_perplexity"] - perplexities["member_perplexity"]
        return {
            **perplexities,
            "baseline_perplexity": _compute_perplexities(held_out, baseline_losses),
            "generalization_gap": gaps,
            "gain": token_records.compute_means(gains),
            "gain_variance": token_records.compute_mean_variances(gains),
        }


def count_tokens(outputs: FloatArray) -> IntArray:
    """Return the number of predicted tokens in each row of (rows, positions) `outputs`."""
    return np.asarray(np.count_nonzero(outputs != PADDING_OUTPUT, axis=1))


def compute_text_losses(outputs: FloatArray) -> FloatArray:
    """Return each row's mean negative log-probability, which is 0 if it has no token."""
    totals = np.minimum(outputs, 0).sum(axis=1, dtype=np.float64)
    return np.asarray(-totals / np.maximum(count_tokens(outputs), 1))


def _weight_by_tokens(records: WeightedRecords) -> WeightedRecords:
    return replace(records, weights=records.weights * count_tokens(records.outputs))


def _compute_perplexities(records: WeightedRecords, losses: FloatArray) -> FloatArray:
    """Return e to the mean loss per token, so that a long text counts more than a short one."""
    return np.exp(np.minimum(_weight_by_tokens(records).compute_means(losses), _MAX_LOG_PERPLEXITY))
