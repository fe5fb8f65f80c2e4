"""Passive attacks on one client's update, or on the aggregate if the observer has only that."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, ClassVar

from fedmia.attacks.evidence import Evidence
from fedmia.attacks.round_attack import RoundAttack
from fedmia.tasks.base import ALL_TASKS, TaskName

if TYPE_CHECKING:
    from torch import Tensor


class LossSeries(RoundAttack):
    """A low mean loss over the rounds, on the client's model or the global one."""

    kind: str = "loss_series"
    tasks: ClassVar[tuple[TaskName, ...]] = ALL_TASKS

    def score_round(self, evidence: Evidence) -> Tensor:
        return -evidence.losses_after


class UpdateCosine(RoundAttack):
    """A high cosine between the record's gradient and the update (Li, Li and Ribeiro 2023)."""

    kind: str = "update_cosine"
    tasks: ClassVar[tuple[TaskName, ...]] = ALL_TASKS

    def score_round(self, evidence: Evidence) -> Tensor:
        return evidence.target_update_statistics.cosines


class GradientDiff(RoundAttack):
    """‖G‖² − ‖G − g‖²: the decrease in the squared norm of the gradient sum G when the record's
    gradient g is removed (Li, Li and Ribeiro 2023)."""

    kind: str = "gradient_diff"
    tasks: ClassVar[tuple[TaskName, ...]] = ALL_TASKS

    def score_round(self, evidence: Evidence) -> Tensor:
        statistics = evidence.target_update_statistics
        norms = statistics.gradient_norms.clamp(max=evidence.setup.record_clip)
        sum_norms = evidence.gradient_sum_norms
        if evidence.setup.clips_updates:
            # Clipping removes the scale of G. Estimate it as a sum of orthogonal gradients like g.
            sum_norms = sum_norms.maximum(norms * math.sqrt(evidence.typical_gradient_count))
        return norms * (2 * statistics.cosines * sum_norms - norms)
