"""Quantised updates."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from pydantic import Field

from fedmia.defenses.base import Defense
from fedmia.tasks.base import ALL_TASKS, TaskName

if TYPE_CHECKING:
    from torch import Tensor

    from fedmia.training.step import Step


class Quantisation(Defense):
    """A client rounds its update at random to evenly spaced levels, without bias (after Alistarh et
    al. 2017). The levels range between plus and minus the update's largest magnitude."""

    kind: str = "quantisation"
    tasks: ClassVar[tuple[TaskName, ...]] = ALL_TASKS
    bits: int = Field(4, ge=1, le=32)
    """The number of bits per entry. 32 disables rounding."""

    def change_update(self, step: Step, sent: Tensor) -> None:
        if self.bits < 32:
            update = step.trained - sent
            max_magnitude = update.abs().amax(dim=1, keepdim=True)
            spacing = (2 * max_magnitude / (2**self.bits - 1)).clamp(min=1e-30)
            levels = ((update + max_magnitude) / spacing + step.uniform(update.shape[1])).floor()
            step.trained.copy_(sent + levels.clamp(max=2**self.bits - 1) * spacing - max_magnitude)
