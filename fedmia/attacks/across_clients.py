"""Server attacks that compare a record's statistics across clients."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, ClassVar, Literal, cast

from fedmia.attacks.evidence import Evidence
from fedmia.attacks.round_attack import RoundAttack, ScoreAccumulator
from fedmia.core.arrays import FloatArray
from fedmia.federation.settings import FederationSettings
from fedmia.federation.views import ServerView
from fedmia.metrics.trial import ThresholdRule
from fedmia.privacy.observers import Observer
from fedmia.tasks.base import ALL_TASKS, TaskName

if TYPE_CHECKING:
    from torch import Tensor

# Prevents an extreme or undefined score when the clients differ only by rounding errors.
_VARIANCE_FLOOR = 1e-14


class _ClientComparisonAttack(RoundAttack):
    observers: ClassVar[tuple[Observer, ...]] = ("server",)
    tasks: ClassVar[tuple[TaskName, ...]] = ALL_TASKS

    def check_federation(self, federation: FederationSettings) -> str | None:
        if federation.secure_aggregation:
            return "secure aggregation hides the individual updates"
        if federation.round_size < self.min_clients:
            return (
                f"it requires at least {self.min_clients} clients per round, got "
                f"{federation.round_size}"
            )
        return None


class CrossClient(_ClientComparisonAttack):
    """The record's statistic for its target client, standardized by its statistics for the other
    clients (Zhu et al. 2025)."""

    kind: str = "cross_client"
    min_clients: ClassVar[int] = 3
    measure: Literal["cosine", "loss"] = "cosine"
    """The statistic: the cosine between gradient and update, or the loss on the client's model."""

    def score_round(self, evidence: Evidence) -> Tensor | None:
        other_count = len(cast(ServerView, evidence.view).clients) - 1
        if other_count < 2:
            return None
        statistics = evidence.per_client_statistics
        values = (statistics.cosines if self.measure == "cosine" else -statistics.losses).double()
        values -= values.mean(dim=0)
        target_values = values.gather(0, evidence.target_indices.clamp(min=0)[None])[0]
        # The values sum to 0, so the other clients' moments follow from the target's value.
        means = -target_values / other_count
        sums_of_squares = values.square().sum(dim=0) - target_values**2 - other_count * means**2
        variances = sums_of_squares / (other_count - 1)
        z_scores = (target_values - means) / variances.clamp(min=_VARIANCE_FLOOR).sqrt()
        return (-z_scores / math.sqrt(2)).erfc() / 2


class Source(_ClientComparisonAttack):
    """Predicts the client whose models have the lowest loss on the record (Hu et al. 2021).

    The score is 1 where that is the record's target client, so the TPR is the attack's accuracy.
    """

    kind: str = "source"
    min_clients: ClassVar[int] = 2
    threshold: ClassVar[ThresholdRule] = "above_zero"

    def create_accumulator(self, target_client_ids: Tensor, client_count: int) -> ScoreAccumulator:
        return _MinLossAccumulator(target_client_ids, client_count)


class _MinLossAccumulator:
    def __init__(self, target_client_ids: Tensor, client_count: int) -> None:
        self._target_client_ids = target_client_ids
        record_count = len(target_client_ids)
        self._loss_sums = target_client_ids.new_zeros(1).float().repeat(client_count, record_count)
        self._round_counts = self._loss_sums.new_zeros(client_count, 1)

    def on_round_end(self, evidence: Evidence) -> None:
        client_ids = cast(ServerView, evidence.view).clients
        if client_ids:
            losses = evidence.per_client_statistics.losses
            # Center per round, or clients that are sampled in late rounds would have lower losses.
            self._loss_sums[client_ids] += losses - losses.mean(dim=0)
            self._round_counts[client_ids] += 1

    def compute_statistics(self) -> FloatArray:
        mean_losses = (self._loss_sums / self._round_counts).where(self._round_counts > 0, math.inf)
        return (mean_losses.argmin(dim=0) == self._target_client_ids).float().cpu().numpy()
