"""The interface of a prediction task, used by training, attacks and evaluation."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Protocol

from numpy.typing import NDArray

from fedmia.core.arrays import FloatArray
from fedmia.data.task_names import ALL_TASKS, LABELED_TASKS, TaskName
from fedmia.tasks.utility import RecordsByRole

if TYPE_CHECKING:  # A study is planned before torch is imported.
    from torch import Tensor

__all__ = ["ALL_TASKS", "LABELED_TASKS", "Labels", "Task", "TaskName"]

type Labels = NDArray[Any]
"""Entries of `Table.targets`: class indices, or real numbers for the other tasks."""


class Task(Protocol):
    """The loss, membership signal and utility of a prediction task.

    Output and target tensors are (models, output_size, records); labels are (models, records).
    """

    @property
    def name(self) -> TaskName:
        """The name by which attacks and defenses declare support for the task."""

    @property
    def output_size(self) -> int:
        """The number of model outputs per record."""

    def encode_targets(self, labels: Tensor) -> Tensor:
        """Encode (models, records) `labels` as float32 (models, output_size, records) targets."""

    def compute_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the differentiable (models, records) losses."""

    def compute_output_gradients(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the gradient of each record's loss with respect to `outputs`, in their shape."""

    def compute_label_gradients(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Return `compute_output_gradients` from (models, records) `labels`, without encoding."""

    def compute_label_losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Return `compute_losses` from (models, records) `labels`. It may overwrite `outputs`."""

    def compute_unit_gradients(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Factor `compute_label_gradients` into (models, records) scales and directions.

        A direction does not underflow for a record that is fitted well. It may overwrite `outputs`.
        """

    def compute_log_gradient_scales(self, outputs: FloatArray, labels: Labels) -> FloatArray:
        """Return the logarithm of those scales for (rows, output_size) `outputs`."""

    def compute_record_losses(self, outputs: FloatArray, labels: Labels) -> FloatArray:
        """Return the loss of each row of (rows, output_size) `outputs`."""

    def compute_membership_signal(self, outputs: FloatArray, labels: Labels) -> FloatArray:
        """Return the log odds of a likelihood per row of (rows, output_size) `outputs`.

        It falls as the loss rises. Its sigmoid is the likelihood that RMIA compares.
        """

    def measure_utility(self, records: RecordsByRole) -> dict[str, FloatArray]:
        """Return (strata,) values by result column, which are NaN where they are undefined.

        For the task's main metric M (`accuracy`, `rmse` or `perplexity`), the keys are:

        - `member_M`, `held_out_M` and `outsider_M`;
        - `baseline_M`, of a predictor that learns nothing from the features, on `held_out`;
        - `generalization_gap`, the amount by which `held_out_M` is worse than `member_M`;
        - `gain`, a mean over `held_out` that is positive if the model beats the baseline, and
          `gain_variance`, its sampling variance. These two decide `model_learned`.

        Any further `held_out_*` key must be in `fedmia.metrics.utility.UTILITY_METRICS`.
        """
