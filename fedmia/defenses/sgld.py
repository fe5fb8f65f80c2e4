"""Stochastic gradient Langevin dynamics."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from pydantic import Field

from fedmia.defenses.base import Defense
from fedmia.tasks.base import ALL_TASKS, TaskName

if TYPE_CHECKING:
    from fedmia.training.step import Step


class Sgld(Defense):
    """Adds noise of variance 2 · learning rate · temperature / members to the weights at each step
    (Welling and Teh 2011; as a defense, Wu et al. 2020). It does not clip, so it has no DP
    guarantee."""

    kind: str = "sgld"
    tasks: ClassVar[tuple[TaskName, ...]] = ALL_TASKS
    temperature: float = Field(1.0, ge=0)
    """At 1, SGD samples the client's posterior, which requires a small learning rate."""

    def after_step(self, step: Step) -> None:
        deviations = (
            2 * step.settings.learning_rate * self.temperature / step.member_counts
        ).sqrt()
        step.trained.addcmul_(step.normal(step.trained.shape[1]), deviations)
