"""Distillation on reference data."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from pydantic import Field

from fedmia.defenses.base import Defense
from fedmia.training.hooks import SubstituteDataset

if TYPE_CHECKING:
    from torch import Tensor

    from fedmia.training.preparation import DatasetPreparationContext


class Distillation(Defense):
    """DMP (Shejwalkar and Houmansadr 2021). Each client trains a private teacher on its members,
    and the shared model trains only on the client's reserve, with the teacher's labels.
    `generations` and `top_k` reconstruct repeated distillation with masking (Mazzone et al.
    2022)."""

    kind: str = "distillation"
    uses_reserve: ClassVar[bool] = True
    epochs: int = Field(30, ge=1, le=10_000)
    """The number of epochs that the teacher is trained for."""
    temperature: float = Field(1.0, gt=0)
    """The temperature of the teacher's softmax."""
    generations: int = Field(1, ge=1, le=100)
    """The number of distillation steps. Each student trains on the reserve for `epochs` and is the
    next teacher. The last student is the shared model."""
    top_k: int | None = Field(None, ge=1)
    """The number of a teacher's probabilities that its student receives, scaled to sum to 1. With
    1 it receives only the label. By default all."""
    reserve_share: float = Field(1.0, gt=0, le=1)
    """The fraction of the reserve that the students train on: the rows on which the first teacher
    has the lowest entropy."""

    def prepare(self, context: DatasetPreparationContext) -> list[SubstituteDataset]:
        reserves = [np.asarray(job.reserve) for job in context.jobs]
        tasks = [(index, job.rows, reserves[index]) for index, job in enumerate(context.jobs)]
        predictions = context.predict_with_teachers(tasks, self.epochs, self.temperature)
        if self.reserve_share < 1:
            for index, soft_labels in enumerate(predictions):
                entropies = -soft_labels.xlogy(soft_labels).sum(dim=1).cpu().numpy()
                selected_count = math.ceil(self.reserve_share * len(entropies))
                selection = np.sort(entropies.argsort(kind="stable")[:selected_count])
                reserves[index] = reserves[index][selection]
                predictions[index] = soft_labels[selection]
        tasks = [(index, row_indices, row_indices) for index, row_indices in enumerate(reserves)]
        for _ in range(self.generations - 1):
            targets = [self._mask_labels(soft_labels) for soft_labels in predictions]
            predictions = context.predict_with_teachers(
                tasks, self.epochs, self.temperature, targets=targets
            )
        return [
            SubstituteDataset(context.trainer.features[row_indices], self._mask_labels(soft_labels))
            for row_indices, soft_labels in zip(reserves, predictions, strict=True)
        ]

    def _mask_labels(self, soft_labels: Tensor) -> Tensor:
        if self.top_k is None or self.top_k >= soft_labels.shape[1]:
            return soft_labels
        values, indices = soft_labels.topk(self.top_k)
        return (0 * soft_labels).scatter(1, indices, values / values.sum(dim=1, keepdim=True))
