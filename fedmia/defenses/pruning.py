"""Magnitude pruning."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from pydantic import Field

from fedmia.defenses.base import Defense
from fedmia.tasks.base import ALL_TASKS, TaskName

if TYPE_CHECKING:
    from torch import Tensor

    from fedmia.training.step import Step


class Pruning(Defense):
    """A client sets its smallest weights to zero before it sends them (Wang et al. 2021)."""

    kind: str = "pruning"
    tasks: ClassVar[tuple[TaskName, ...]] = ALL_TASKS
    sparsity: float = Field(0.6, ge=0, lt=1)
    """The fraction of the weights that is set to zero, over all layers together."""

    def change_update(self, step: Step, sent: Tensor) -> None:
        prune_by_magnitude(step.trained, self.sparsity)


def prune_by_magnitude(values: Tensor, sparsity: float) -> None:
    """Zero, in place, the smallest fraction `sparsity` of each row of (models, size) `values`."""
    pruned_count = round(sparsity * values.shape[1])
    if pruned_count:
        values.scatter_(1, values.abs().topk(pruned_count, largest=False, sorted=False).indices, 0)
