"""NeuGuard."""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

import numpy as np
from pydantic import Field

from fedmia.core.arrays import FloatArray
from fedmia.defenses.hidden_penalty import HiddenPenalty

if TYPE_CHECKING:
    from torch import Tensor

    from fedmia.training.step import Step


class NeuronRegularization(HiddenPenalty):
    """NeuGuard (Xu et al. 2022). One penalty pulls a record's probabilities towards the client's
    running mean for its class, and another balances the two halves of each hidden layer."""

    kind: str = "neuron_regularization"
    balance_weight: float = Field(0.1, ge=0)
    """The weight α of the squared difference between the sums of a layer's halves, divided by its
    width. The paper's values, 5 to 100, left a small ReLU network at chance."""
    variance_weight: float = Field(10.0, ge=0)
    """The weight β of the squared distance from the class's mean probabilities. The paper uses 200
    to 3000."""

    def initial_memory(self, classes: int, rng: np.random.Generator) -> FloatArray:
        """Return each class's sum of probability vectors, whose own sum is the record count."""
        return np.zeros(classes * classes, dtype=np.float32)

    def change_losses(self, step: Step, logits: Tensor, losses: Tensor) -> Tensor:
        model_count, class_count, _ = logits.shape
        probabilities = logits.softmax(dim=1)
        sums = cast("Tensor", step.client_state).view(model_count, class_count, class_count)
        sums += (probabilities.detach() * step.record_mask[:, None]) @ step.targets.mT
        means = sums / sums.sum(dim=1, keepdim=True).clamp(min=1e-6)
        variances = (probabilities - means @ step.targets).square().sum(dim=1)
        losses = losses + self.variance_weight * variances
        for outputs in step.compute_hidden_outputs(step.features):
            losses = losses + self.balance_weight * compute_imbalance(outputs)
        return losses


def compute_imbalance(outputs: Tensor) -> Tensor:
    """Return (sum of the first half − sum of the second half)² / width, over the last axis."""
    width = outputs.shape[-1]
    first_sums = outputs[..., : width // 2].sum(dim=-1)
    return (2 * first_sums - outputs.sum(dim=-1)).square() / width
