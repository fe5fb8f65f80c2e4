"""Label smoothing."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from pydantic import Field

from fedmia.defenses.base import Defense

if TYPE_CHECKING:
    from fedmia.training.step import Step


class LabelSmoothing(Defense):
    """Mixes each label with the uniform distribution over the classes (Szegedy et al. 2016)."""

    kind: str = "label_smoothing"
    keeps_records_apart: ClassVar[bool] = True
    smoothing: float = Field(0.1, ge=0, lt=1)
    """The weight of the uniform distribution."""

    def change_batch(self, step: Step) -> None:
        step.targets = step.targets * (1 - self.smoothing) + self.smoothing / step.targets.shape[1]
