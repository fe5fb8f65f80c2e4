"""Mixup."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pydantic import Field

from fedmia.defenses.base import Defense

if TYPE_CHECKING:
    from fedmia.training.step import Step


class Mixup(Defense):
    """Trains on convex combinations of pairs of records and their labels (Zhang et al. 2018)."""

    kind: str = "mixup"
    alpha: float = Field(1.0, ge=0)
    """The mixing coefficient of each batch is sampled from Beta(α, α). 0 disables mixing."""
    depth: int = Field(1, ge=1, le=100)
    """The number of times that the batch is mixed with a permutation of itself."""

    def change_batch(self, step: Step) -> None:
        for _ in range(self.depth if self.alpha else 0):
            self._mix_batch(step)

    def _mix_batch(self, step: Step) -> None:
        features = step.features
        targets = step.targets
        # The padding sorts last, so records are paired only with records.
        permutation = (step.uniform(by_record=True) - step.record_mask).argsort(dim=1)
        beta_samples = [rng.beta(self.alpha, self.alpha) for rng in step.rngs[: len(features)]]
        coefficients = features.new_tensor(beta_samples)[:, None, None]
        step.features = step.reorder_records(features, permutation).lerp_(features, coefficients)
        step.targets = step.reorder_records(targets.mT, permutation).mT.lerp(targets, coefficients)


class RecursiveMixup(Mixup):
    """A reconstruction of EMT (Chen et al. 2021): `mixup` with a default `depth` of 2, so that a
    training example combines up to 4 records."""

    kind: str = "recursive_mixup"
    depth: int = Field(2, ge=1, le=100)
    """The number of times that the batch is mixed with a permutation of itself."""
