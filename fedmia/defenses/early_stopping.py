"""Early stopping."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from pydantic import Field

from fedmia.defenses.base import Defense
from fedmia.tasks.base import ALL_TASKS, TaskName

if TYPE_CHECKING:
    from torch import Tensor

    from fedmia.training.step import Step


class EarlyStopping(Defense):
    """A client sends the round's weights with the lowest loss on its reserve, which may be the
    weights that it received (as a defense: Song and Mittal 2021)."""

    kind: str = "early_stopping"
    tasks: ClassVar[tuple[TaskName, ...]] = ALL_TASKS
    uses_reserve: ClassVar[bool] = True
    every: int = Field(5, ge=1)
    """The number of steps between evaluations. The round's last step is always evaluated."""
    rows: int = Field(256, ge=1, le=100_000)
    """The number of reserve rows that are sampled for a round's evaluations."""

    def begin_round(self, step: Step) -> None:
        step.round_state["validation"] = step.reserve(self.rows)
        step.round_state["best_losses"] = self._compute_validation_losses(step)
        step.round_state["best_weights"] = step.weights.clone()

    def after_step(self, step: Step) -> None:
        is_scheduled = (step.number + 1) % self.every == 0
        if is_scheduled or step.has_finishing_client:
            model_count = len(step.weights)
            best_losses = step.round_state["best_losses"][:model_count]
            best_weights = step.round_state["best_weights"][:model_count]
            losses = self._compute_validation_losses(step)
            is_improved = (losses < best_losses) & (step.is_last | is_scheduled)
            best_losses.copy_(losses.where(is_improved, best_losses))
            best_weights.copy_(step.weights.where(is_improved[:, None], best_weights))

    def end_round(self, step: Step) -> None:
        step.weights.copy_(step.round_state["best_weights"])

    def _compute_validation_losses(self, step: Step) -> Tensor:
        model_count = len(step.weights)
        features, targets = (tensor[:model_count] for tensor in step.round_state["validation"])
        return step.compute_losses(step.predict(features), targets).sum(dim=1)
