"""Adversarial regularisation."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar, Literal, cast

import numpy as np
from pydantic import Field

from fedmia.core.arrays import FloatArray
from fedmia.defenses.base import Defense
from fedmia.models.mlp import MlpSpec

if TYPE_CHECKING:
    from torch import Tensor

    from fedmia.training.step import Step

_LEARNING_RATE = 0.003
_MAX_RESERVE_BATCH_SIZE = 256


class Adversarial(Defense):
    """Each client trains a private attack network to distinguish its batch from its reserve, and
    adds that network's log-probability of membership to the loss (Nasr, Shokri and Houmansadr
    2018)."""

    kind: str = "adversarial"
    uses_reserve: ClassVar[bool] = True
    strength: float = Field(3.0, ge=0)
    """The weight λ of the attack network's term in the loss."""
    width: int = Field(64, ge=1, le=10_000)
    """The width of the attack network's hidden layer."""
    loss: Literal["logistic", "least_squares"] = "logistic"
    """`least_squares` reconstructs EAR (Hu et al. 2021): the attack network h regresses on 1 for
    members and 0 for the reserve, and the model's penalty is λ·h²/2."""

    def initial_memory(self, classes: int, rng: np.random.Generator) -> FloatArray:
        return self._create_attack_spec(classes).create_initial_weights(rng)

    def change_losses(self, step: Step, logits: Tensor, losses: Tensor) -> Tensor:
        from fedmia.training.small_networks import AutogradAdam

        reserve_features, reserve_targets = step.reserve(
            min(_MAX_RESERVE_BATCH_SIZE, step.settings.batch_size)
        )
        reserve_logits = step.predict(reserve_features)
        attack_weights = cast("Tensor", step.client_state)

        def compute_attack_loss(weights: Tensor) -> Tensor:
            member_outputs = self._apply_attack(weights, logits.detach(), step.targets)
            member_loss = step.mean(self._compute_attack_losses(member_outputs, is_member=True))
            reserve_outputs = self._apply_attack(weights, reserve_logits, reserve_targets)
            reserve_losses = self._compute_attack_losses(reserve_outputs, is_member=False)
            return member_loss[:, 0] + reserve_losses.mean(dim=1)

        if "attack_optimizer" not in step.round_state:
            step.round_state["attack_optimizer"] = AutogradAdam(attack_weights, _LEARNING_RATE)
        step.round_state["attack_optimizer"].step(compute_attack_loss, len(attack_weights))
        outputs = self._apply_attack(attack_weights, logits, step.targets)
        if self.loss == "least_squares":
            return losses + self.strength * self._compute_attack_losses(outputs, is_member=False)
        return losses - self.strength * self._compute_attack_losses(outputs, is_member=True)

    def _compute_attack_losses(self, outputs: Tensor, *, is_member: bool) -> Tensor:
        from torch.nn.functional import logsigmoid

        if self.loss == "least_squares":
            return (outputs - float(is_member)).square() / 2
        return -logsigmoid(outputs if is_member else -outputs)

    def _apply_attack(self, weights: Tensor, logits: Tensor, targets: Tensor) -> Tensor:
        """Return the attack network's (models, records) outputs, which are high for members."""
        from torch import cat

        from fedmia.training.small_networks import apply_dense

        probabilities = logits.softmax(dim=1)
        label_probabilities = (probabilities * targets).sum(dim=1, keepdim=True)
        inputs = cat([probabilities, targets, label_probabilities], dim=1)
        return apply_dense(self._create_attack_spec(logits.shape[1]), weights, inputs.mT)[:, :, 0]

    def _create_attack_spec(self, class_count: int) -> MlpSpec:
        return MlpSpec((2 * class_count + 1, self.width, 1))
