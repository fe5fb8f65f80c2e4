"""Attacks on a record's losses over the course of training (Liu et al. 2022)."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from pydantic import Field

from fedmia.attacks.base import Access, Attack
from fedmia.attacks.evidence import Evidence
from fedmia.attacks.learned import StackedScores
from fedmia.attacks.query_views import QueryView
from fedmia.attacks.round_attack import RoundAttack, ScoreAccumulator
from fedmia.core.arrays import FloatArray
from fedmia.data.table import Table
from fedmia.models.mlp import ModelSpec

if TYPE_CHECKING:
    from torch import Tensor

# More checkpoints are nearly collinear, and only add estimation error to the classifier.
_MAX_CHECKPOINT_COUNT = 8
_MIN_LOSS = 1e-30


class LossTrajectory(StackedScores):
    """A classifier on the record's losses during a distillation of the model (Liu et al. 2022).
    A participant or the server uses the losses during the federation's rounds instead."""

    kind: str = "loss_trajectory"
    access: ClassVar[Access] = "queries"
    uses_candidate_subset: ClassVar[bool] = True
    epochs: int = Field(12, ge=0, le=10_000)
    """The student's number of epochs. The paper has 100."""
    auxiliary_rows: int = Field(2000, ge=1)
    """The maximum number of sampled rows that a student trains on."""

    @property
    def is_client_specific(self) -> bool:
        return self.observer == "server"

    def select_implementation(self) -> Attack:
        if self.observer in RoundAttack.observers:
            return _RoundLossTrajectory(**dict(self))
        return self

    def check_compatibility(
        self, table: Table, model_spec: ModelSpec, group_count: int
    ) -> str | None:
        if self.observer not in RoundAttack.observers:
            return None
        return self.find_unused_settings(f"for the {self.observer}", "epochs", "auxiliary_rows")

    def observe(self, view: QueryView) -> FloatArray:
        context = view.context
        auxiliary_rows = context.sample_auxiliary_rows(self.auxiliary_rows)
        features = context.table_features[auxiliary_rows.row_indices]
        students_by_epoch = context.train_students(
            features,
            view.predict_auxiliary(features).softmax(dim=1),
            auxiliary_rows.row_sets,
            self.epochs,
        )
        checkpoints = np.geomspace(max(self.epochs, 1), 1, _MAX_CHECKPOINT_COUNT).round()
        target_margins = view.compute_margins(view.predict(view.features))
        student_margins = [
            view.compute_margins(auxiliary_rows.compute_logits(students, view.features))
            for epoch, students in enumerate(students_by_epoch, 1)
            if epoch in checkpoints
        ]
        # A student that has not seen a member classifies it worse than the target does.
        return np.column_stack([target_margins, *(-margins for margins in student_margins)])


class _RoundLossTrajectory(RoundAttack, LossTrajectory):
    """`loss_trajectory` for the observers of the rounds."""

    def model_post_init(self, context: Any) -> None:
        """Skip the check that `kind` is registered to this class."""

    def create_accumulator(self, target_client_ids: Tensor, client_count: int) -> ScoreAccumulator:
        return _TrajectoryAccumulator(target_client_ids)


class _TrajectoryAccumulator:
    """Averages two statistics in each period of consecutive rounds.

    They are the log loss of the global model, and its decrease by the target update, which is 0 in
    a round without the target client.
    """

    def __init__(self, target_client_ids: Tensor) -> None:
        shape = (2, _MAX_CHECKPOINT_COUNT, len(target_client_ids))
        self._sums = target_client_ids.new_zeros(shape).double()
        self._round_counts = np.zeros(_MAX_CHECKPOINT_COUNT)

    def on_round_end(self, evidence: Evidence) -> None:
        round_index = int(self._round_counts.sum())
        period = round_index * _MAX_CHECKPOINT_COUNT // evidence.setup.federation.rounds
        self._round_counts[period] += 1
        log_losses = evidence.losses_before.clamp(min=_MIN_LOSS).log()
        self._sums[0, period] -= log_losses
        if evidence.has_information:
            decreases = log_losses - evidence.losses_after.clamp(min=_MIN_LOSS).log()
            self._sums[1, period] += decreases.where(evidence.participation_mask, 0)

    def compute_statistics(self) -> FloatArray:
        has_rounds = self._round_counts > 0
        means = self._sums.cpu().numpy()[:, has_rounds] / self._round_counts[has_rounds, None]
        return np.concatenate(means).T
