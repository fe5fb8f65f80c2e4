"""Weight decay."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from pydantic import Field

from fedmia.defenses.base import Defense
from fedmia.tasks.base import ALL_TASKS, TaskName

if TYPE_CHECKING:
    from torch import Tensor

    from fedmia.training.step import Step


class WeightDecay(Defense):
    """An L2 penalty on the weights, as evaluated by Shokri et al. (2017)."""

    kind: str = "weight_decay"
    tasks: ClassVar[tuple[TaskName, ...]] = ALL_TASKS
    strength: float = Field(1e-3, ge=0)
    """The coefficient of the weights in the gradient, like `weight_decay` in `torch.optim`."""

    def change_gradient(self, step: Step, gradient: Tensor) -> None:
        gradient[:, : step.trained.shape[1]].add_(step.trained, alpha=self.strength)
