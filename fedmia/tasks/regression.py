"""Regression of one standardized target, with the loss r²/2 of the residual r."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from fedmia.core.arrays import FloatArray
from fedmia.tasks.base import Labels, TaskName
from fedmia.tasks.utility import RecordsByRole

if TYPE_CHECKING:
    from torch import Tensor

_MIN_SQUARED_RESIDUAL = 1e-12


@dataclass(frozen=True)
class Regression:
    """A `Task` whose single output is the predicted target, in standard deviations."""

    target_scale: float = 1.0
    """The label's standard deviation, which converts an RMSE to the label's unit."""
    output_size: int = 1
    name: TaskName = "regression"

    def encode_targets(self, labels: Tensor) -> Tensor:
        return labels[:, None]

    def compute_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs - targets)[:, 0].square() / 2

    def compute_output_gradients(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return outputs - targets

    def compute_label_gradients(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return outputs - labels[:, None]

    def compute_label_losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return self.compute_losses(outputs, labels[:, None])

    def compute_unit_gradients(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        residuals = outputs - labels[:, None]
        return residuals[:, 0].abs(), residuals.new_ones(residuals.shape).copysign_(residuals)

    def compute_log_gradient_scales(self, outputs: FloatArray, labels: Labels) -> FloatArray:
        return -self.compute_membership_signal(outputs, labels) / 2

    def compute_record_losses(self, outputs: FloatArray, labels: Labels) -> FloatArray:
        return np.square(compute_residuals(outputs, labels)) / 2

    def compute_membership_signal(self, outputs: FloatArray, labels: Labels) -> FloatArray:
        # Its sigmoid is 1 / (1 + r²), the shape of a Cauchy likelihood.
        return -np.log(np.square(compute_residuals(outputs, labels)) + _MIN_SQUARED_RESIDUAL)

    def measure_utility(self, records: RecordsByRole) -> dict[str, FloatArray]:
        errors = {
            role: np.square(compute_residuals(role_records.outputs, role_records.labels))
            for role, role_records in records._asdict().items()
        }
        rmses = {
            f"{role}_rmse": self.target_scale * np.sqrt(role_records.compute_means(errors[role]))
            for role, role_records in records._asdict().items()
        }
        held_out = records.held_out
        member_means = records.member.compute_means(records.member.labels.astype(np.float64))
        baseline_errors = np.square(held_out.labels - member_means[held_out.strata])
        gains = baseline_errors - errors["held_out"]
        return {
            **rmses,
            "baseline_rmse": self.target_scale * np.sqrt(held_out.compute_means(baseline_errors)),
            "generalization_gap": rmses["held_out_rmse"] - rmses["member_rmse"],
            "gain": held_out.compute_means(gains),
            "gain_variance": held_out.compute_mean_variances(gains),
        }


def compute_residuals(outputs: FloatArray, labels: Labels) -> FloatArray:
    """Return the prediction minus the target for each row of (rows, 1) `outputs`."""
    if labels.dtype.kind != "f":
        raise TypeError(f"expected the float labels of Table.targets, got {labels.dtype}")
    return np.asarray(np.subtract(outputs[:, 0], labels, dtype=np.float64))
