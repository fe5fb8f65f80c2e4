"""Adversarial perturbation of the probabilities."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from pydantic import Field

from fedmia.defenses.base import Defense, PredictionContext
from fedmia.defenses.mem_guard import fit_membership_classifier
from fedmia.defenses.service_context import ServiceContext

if TYPE_CHECKING:
    from torch import Tensor

_MIN_PROBABILITY = 1e-6


class OutputPerturbation(Defense):
    """A reconstruction of AEPPT (Xue et al. 2020). The service moves each prediction's
    probabilities along the sign of a gradient, towards the decision boundary of the defender's
    membership classifier. The label never changes."""

    kind: str = "output_perturbation"
    uses_reserve: ClassVar[bool] = True
    steps: int = Field(40, ge=0, le=10_000)
    """The number of steps. A step that would change the label is skipped."""
    step_size: float = Field(0.01, gt=0, le=1)
    """The mean change of a probability per step. Each query multiplies it by a uniform factor from
    0.5 to 1.5."""

    def fit_service(self, context: ServiceContext) -> Callable[[Tensor], Tensor]:
        member_logits = context.logits[np.concatenate(context.members).tolist()]
        reserve_logits = context.logits[np.concatenate(context.reserves).tolist()]
        # On log-probabilities, one step would cross the boundary and change almost nothing.
        return fit_membership_classifier(
            member_logits, reserve_logits, context.rng, lambda outputs: outputs.exp()
        )

    def serve(self, logits: Tensor, context: PredictionContext) -> Tensor:
        import torch

        labels = logits.argmax(dim=1, keepdim=True)
        factors = logits.new_tensor(context.rng.uniform(0.5, 1.5, (len(logits), 1)))
        for _ in range(self.steps):
            with torch.enable_grad():
                probabilities = logits.softmax(dim=1).clamp(min=_MIN_PROBABILITY).requires_grad_()
                log_odds = context.service_state(probabilities.log())
                [gradient] = torch.autograd.grad(log_odds.abs().sum(), probabilities)
            moved = probabilities.detach() - self.step_size * factors * gradient.sign()
            candidates = moved.clamp(min=_MIN_PROBABILITY).log().log_softmax(dim=1)
            logits = candidates.where(candidates.argmax(dim=1, keepdim=True) == labels, logits)
        return logits
