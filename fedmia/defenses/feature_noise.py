"""Noise on the features."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from pydantic import Field

from fedmia.defenses.base import Defense
from fedmia.tasks.base import LABELED_TASKS, TaskName

if TYPE_CHECKING:
    from fedmia.training.step import Step


class FeatureNoise(Defense):
    """Adds independent Gaussian noise to the features at each step (Bishop 1995). It has no DP
    guarantee."""

    kind: str = "feature_noise"
    tasks: ClassVar[tuple[TaskName, ...]] = LABELED_TASKS
    keeps_records_apart: ClassVar[bool] = True
    deviation: float = Field(0.1, ge=0)
    """The standard deviation of the noise, as a fraction of each feature's range."""

    def change_batch(self, step: Step) -> None:
        noise = step.normal(step.features.shape[2], by_record=True)
        step.features = step.features.addcmul(noise, step.feature_spans, value=self.deviation)
