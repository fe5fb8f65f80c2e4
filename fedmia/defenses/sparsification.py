"""Top-k sparsification of updates."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from pydantic import Field

from fedmia.defenses.base import Defense
from fedmia.defenses.pruning import prune_by_magnitude
from fedmia.tasks.base import ALL_TASKS, TaskName

if TYPE_CHECKING:
    from torch import Tensor

    from fedmia.training.step import Step


class Sparsification(Defense):
    """A client sends only the largest entries of its update (Aji and Heafield 2017), without error
    feedback."""

    kind: str = "sparsification"
    tasks: ClassVar[tuple[TaskName, ...]] = ALL_TASKS
    sparsity: float = Field(0.9, ge=0, lt=1)
    """The fraction of the update's entries that is set to zero."""

    def change_update(self, step: Step, sent: Tensor) -> None:
        prune_by_magnitude(step.trained.sub_(sent), self.sparsity)
        step.trained.add_(sent)
