"""Domain adaptation from a labeled source to the members."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, Self

from pydantic import Field, model_validator

from fedmia.defenses.base import Defense
from fedmia.defenses.hidden_penalty import HiddenPenalty

if TYPE_CHECKING:
    from torch import Tensor

    from fedmia.training.step import Step


class DomainAdaptation(HiddenPenalty):
    """A reconstruction of DAMIA (Huang et al. 2021) and NoiseDA (Huang 2021). The cross-entropy is
    computed on a source domain. The members enter through the squared distance between their mean
    output of the last hidden layer and the source's: the discrepancy under a linear kernel."""

    kind: str = "domain_adaptation"
    strength: float = Field(0.25, ge=0)
    """The weight λ of the discrepancy in the loss."""
    source: Literal["reserve", "noisy_members"] = "reserve"
    """With `reserve` (DAMIA), the members' labels are never used. `noisy_members` (NoiseDA) is the
    batch with Gaussian noise on its features, and requires no reserve."""
    deviation: float = Field(0.5, ge=0)
    """The standard deviation of that noise, as a fraction of each feature's range."""

    @model_validator(mode="after")
    def _validate_deviation(self) -> Self:
        if (
            self.source == "reserve"
            and self.deviation != type(self).model_fields["deviation"].default
        ):
            raise ValueError("deviation has no effect unless source is 'noisy_members'")
        return self

    @property
    def uses_reserve(self) -> bool:  # type: ignore[override]
        return self.source == "reserve"

    def conflicts_with(self, other: Defense) -> bool:
        """Also reject the defenses that would mistake the source for the members."""
        return super().conflicts_with(other) or other.couples_records or other.uses_batch

    def change_batch(self, step: Step) -> None:
        step.round_state["member_features"] = step.features
        if self.source == "reserve":
            step.features, step.targets = step.reserve()
        else:
            noise = step.normal(step.features.shape[2], by_record=True)
            step.features = step.features.addcmul(noise, step.feature_spans, value=self.deviation)

    def change_losses(self, step: Step, logits: Tensor, losses: Tensor) -> Tensor:
        source_outputs = step.compute_hidden_outputs(step.features)[-1]
        member_outputs = step.compute_hidden_outputs(step.round_state["member_features"])[-1]
        record_weights = step.record_mask / step.record_mask.sum(dim=1, keepdim=True).clamp(min=1)
        mean_differences = record_weights[:, None] @ (source_outputs - member_outputs)
        return losses + self.strength * mean_differences.square().sum(dim=2)
