"""Mixup with a penalty on the maximum mean discrepancy between members and non-members."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar, cast

from pydantic import Field

from fedmia.data.table import Table
from fedmia.defenses.base import Defense
from fedmia.defenses.mixup import Mixup
from fedmia.models.mlp import ModelSpec

if TYPE_CHECKING:
    from torch import Tensor

    from fedmia.training.step import Step

_BANDWIDTHS = (0.1, 0.3, 1.0)
_MAX_RESERVE_BATCH_SIZE = 256


class Mmd(Mixup):
    """Mixup, and the squared maximum mean discrepancy between the model's probabilities on the
    batch and on the reserve, class by class (Li, Li and Ribeiro 2021)."""

    kind: str = "mmd"
    uses_reserve: ClassVar[bool] = True
    strength: float = Field(1.0, ge=0)
    """The weight of the discrepancy in the loss."""

    def conflicts_with(self, other: Defense) -> bool:
        """Reject the defenses that would treat the second copy of a record as another record."""
        return isinstance(other, Mixup) or other.overrides_hook("change_losses")

    def check_compatibility(self, table: Table, model_spec: ModelSpec) -> str | None:
        if model_spec.trained_size < model_spec.size:
            return "would count each record twice in BatchNorm's statistics; use GroupNorm"
        return None

    def change_batch(self, step: Step) -> None:
        from torch import stack

        features = step.features
        targets = step.targets
        super().change_batch(step)
        # Each record occurs twice: mixed for the cross-entropy, and unchanged for the penalty.
        step.features = stack([step.features, features], dim=2).flatten(1, 2)
        step.targets = stack([step.targets, targets], dim=3).flatten(2)
        step.record_mask = step.record_mask.repeat_interleave(2, dim=1)
        reserve_features, reserve_targets = step.reserve(
            min(_MAX_RESERVE_BATCH_SIZE, 2 * step.settings.batch_size)
        )
        reserve_probabilities = step.predict(reserve_features).softmax(dim=1)
        step.round_state["reference"] = reserve_probabilities, reserve_targets

    def change_losses(self, step: Step, logits: Tensor, losses: Tensor) -> Tensor:
        from torch import stack

        targets = (step.targets * step.record_mask[:, None])[:, :, 1::2]
        probabilities = logits[:, :, 1::2].softmax(dim=1)
        squared_mmd = compute_squared_mmd(probabilities, targets, *step.round_state["reference"])
        mixup_losses = losses[:, ::2]
        penalties = self.strength * squared_mmd[:, None].expand_as(mixup_losses)
        return stack([mixup_losses, penalties], dim=2).flatten(1)


def compute_squared_mmd(
    probabilities: Tensor,
    targets: Tensor,
    reference_probabilities: Tensor,
    reference_targets: Tensor,
) -> Tensor:
    """Compute the squared maximum mean discrepancy per class, and average it over the classes.

    Only classes present in both sets count, weighted by their frequency in `targets`.

    Args:
        probabilities: The (models, classes, records) predictions on the batch.
        targets: Its (models, classes, records) one-hot labels; all 0 for padding.
        reference_probabilities: The (models, classes, reference records) predictions.
        reference_targets: The (models, classes, reference records) one-hot labels.

    Returns:
        The (models,) discrepancies.
    """
    class_counts = targets.sum(dim=2, keepdim=True)
    reference_counts = reference_targets.sum(dim=2, keepdim=True)
    batch = (probabilities, targets / class_counts.clamp(min=1e-6))
    reference = (reference_probabilities, reference_targets / reference_counts.clamp(min=1e-6))
    discrepancies = (
        _compute_kernel_mean(*batch, *batch)
        + _compute_kernel_mean(*reference, *reference)
        - 2 * _compute_kernel_mean(*batch, *reference)
    )
    class_weights = (class_counts * (reference_counts > 0))[:, :, 0]
    return (discrepancies * class_weights).sum(dim=1) / class_weights.sum(dim=1).clamp(min=1e-6)


def _compute_kernel_mean(
    left: Tensor, left_weights: Tensor, right: Tensor, right_weights: Tensor
) -> Tensor:
    """Return the (models, classes) weighted mean of a Gaussian kernel over all record pairs."""
    squared_distances = (
        left.square().sum(dim=1)[:, :, None]
        + right.square().sum(dim=1)[:, None]
        - 2 * left.mT @ right
    )
    kernels = ((-squared_distances / (2 * bandwidth**2)).exp() for bandwidth in _BANDWIDTHS)
    kernel = cast("Tensor", sum(kernels) / len(_BANDWIDTHS))
    return (left_weights @ kernel * right_weights).sum(dim=2)
