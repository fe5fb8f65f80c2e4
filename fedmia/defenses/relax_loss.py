"""RelaxLoss."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from pydantic import Field

from fedmia.defenses.base import Defense

if TYPE_CHECKING:
    from torch import Tensor

    from fedmia.training.step import Step


class RelaxLoss(Defense):
    """Holds the training loss near a target (Chen, Yu and Fritz 2022). Below it, steps alternate
    between gradient ascent and flattening the probabilities of the wrong classes."""

    kind: str = "relax_loss"
    target: float | None = Field(None, ge=0)
    """The target loss α. By default 0.3 ln(classes), since the paper's values are specific to its
    datasets."""

    def change_losses(self, step: Step, logits: Tensor, losses: Tensor) -> Tensor:
        class_count = logits.shape[1]
        target_loss = 0.3 * math.log(class_count) if self.target is None else self.target
        relaxed_losses = -losses
        if step.number % 2:
            labels = step.targets.argmax(dim=1, keepdim=True)  # Another defense may soften them.
            label_probabilities = logits.detach().softmax(dim=1).gather(1, labels)
            other_probabilities = ((1 - label_probabilities) / (class_count - 1)).expand_as(logits)
            flattened_targets = other_probabilities.scatter(1, labels, label_probabilities)
            relaxed_losses = -(flattened_targets * logits.log_softmax(dim=1)).sum(dim=1)
        return losses.where(step.mean(losses) >= target_loss, relaxed_losses)
