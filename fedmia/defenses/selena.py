"""SELENA: self-distillation from an ensemble of sub-models."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from fedmia.core.arrays import BoolArray
from fedmia.defenses.base import Defense
from fedmia.training.hooks import SubstituteDataset

if TYPE_CHECKING:
    from fedmia.training.preparation import DatasetPreparationContext


class Selena(Defense):
    """SELENA (Tang et al. 2022). Each client trains private sub-models, and the shared model learns
    each member's label from the sub-models that were not trained on it. With
    `assignment = "folds"` this is a reconstruction of complementary distillation (CKD, Zheng et al.
    2021) if `left_out = 1`, and of their PCKD with a larger `left_out` and `pretraining_epochs`."""

    kind: str = "selena"
    models: int = Field(25, ge=2, le=1000)
    """The number K of sub-models per client."""
    left_out: int = Field(10, ge=1)
    """The number L of sub-models that are not trained on a given record."""
    epochs: int = Field(30, ge=1, le=10_000)
    """The number of epochs that each sub-model is trained for."""
    assignment: Literal["random", "folds"] = "random"
    """Which sub-models leave a record out. With `random`, any L of them. With `folds`, the members
    are split into K folds, and each sub-model leaves out L consecutive folds."""
    pretraining_epochs: int = Field(0, ge=0, le=10_000)
    """The number of epochs on all members of the model from which the sub-models start. If it is
    positive, a record influences its own soft label."""
    soft_weight: float = Field(1.0, ge=0, le=1)
    """The weight α of the soft label in the loss. The true label has the weight 1 − α."""

    @model_validator(mode="after")
    def _validate_left_out(self) -> Self:
        if self.left_out >= self.models:
            raise ValueError(f"left_out must be below models={self.models}, got {self.left_out}")
        return self

    def prepare(self, context: DatasetPreparationContext) -> list[SubstituteDataset]:
        trainer = context.trainer
        tasks = []
        left_out_indices = []
        for job_index, (job, rng) in enumerate(zip(context.jobs, context.rngs, strict=True)):
            for is_left_out in self._sample_left_out_mask(len(job.rows), rng):
                # Skip a sub-model that has no training rows or no rows to label.
                if is_left_out.any() and not is_left_out.all():
                    tasks.append((job_index, job.rows[~is_left_out], job.rows[is_left_out]))
                    left_out_indices.append(np.flatnonzero(is_left_out))
        label_sums = [
            trainer.features.new_full((len(job.rows), trainer.classes), 1e-12)
            for job in context.jobs
        ]
        predictions = context.predict_with_teachers(
            tasks, self.epochs, pretraining_epochs=self.pretraining_epochs
        )
        for (job_index, *_), indices, soft_labels in zip(
            tasks, left_out_indices, predictions, strict=True
        ):
            label_sums[job_index][indices.tolist()] += soft_labels
        datasets = []
        for job, label_sum in zip(context.jobs, label_sums, strict=True):
            features, hard_labels = context.get_examples(job.rows)
            soft_labels = label_sum / label_sum.sum(dim=1, keepdim=True)
            targets = hard_labels.lerp(soft_labels, self.soft_weight)
            datasets.append(SubstituteDataset(features, targets))
        return datasets

    def _sample_left_out_mask(self, row_count: int, rng: np.random.Generator) -> BoolArray:
        """Return a (models, rows) mask with `left_out` true entries per row."""
        if self.assignment == "random":
            ranks = rng.random((self.models, row_count)).argsort(axis=0)
        else:
            ranks = (rng.permutation(row_count) - np.arange(self.models)[:, None]) % self.models
        return ranks < self.left_out
