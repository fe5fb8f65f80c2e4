"""Attacks that alter the training (Nasr et al. 2019). Each has a separate training run."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from pydantic import Field

from fedmia.attacks.evidence import Evidence
from fedmia.attacks.round_attack import RoundAttack
from fedmia.federation.settings import FederationSettings
from fedmia.privacy.observers import Observer
from fedmia.tasks.base import ALL_TASKS, TaskName

if TYPE_CHECKING:
    from torch import Tensor

    from fedmia.attacks.active.protocols import ActiveRun


class GradientAscent(RoundAttack):
    """Increases the candidates' loss in the global model, and scores its decrease in the round."""

    kind: str = "gradient_ascent"
    tasks: ClassVar[tuple[TaskName, ...]] = ALL_TASKS
    active: ClassVar[bool] = True
    step: float = Field(0.5, ge=0)
    """The L2 norm of the perturbation per round, along the candidates' mean gradient."""

    def run_protocol(self, run: ActiveRun) -> None:
        from torch.nn.functional import normalize

        run.train_with_perturbation(
            lambda weights: self.step * normalize(run.compute_candidate_gradient(weights), dim=0)
        )

    def score_round(self, evidence: Evidence) -> Tensor:
        # The log scale prevents records with a high initial loss from dominating.
        return (
            evidence.losses_before.add(1e-12).log()
            - evidence.target_update_statistics.losses.add(1e-12).log()
        )


class Isolation(RoundAttack):
    """Returns each client's model without aggregation, so it fits only that client's members."""

    kind: str = "isolation"
    tasks: ClassVar[tuple[TaskName, ...]] = ALL_TASKS
    active: ClassVar[bool] = True
    observers: ClassVar[tuple[Observer, ...]] = ("server",)

    def check_federation(self, federation: FederationSettings) -> str | None:
        if federation.secure_aggregation:
            return "secure aggregation hides the individual client models"
        return None

    def run_protocol(self, run: ActiveRun) -> None:
        run.train_in_isolation()

    def score_round(self, evidence: Evidence) -> Tensor:
        return -evidence.target_update_statistics.losses.add(1e-12).log()
