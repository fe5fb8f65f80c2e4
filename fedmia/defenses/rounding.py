"""Rounded probabilities."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pydantic import Field

from fedmia.defenses.base import Defense, PredictionContext, convert_to_logits

if TYPE_CHECKING:
    from torch import Tensor


class Rounding(Defense):
    """The service rounds each probability (Shokri et al. 2017). The label never changes."""

    kind: str = "rounding"
    digits: int = Field(1, ge=0, le=30)
    """The number of decimal places."""

    def serve(self, logits: Tensor, context: PredictionContext) -> Tensor:
        probabilities = logits.double().softmax(dim=1).round(decimals=self.digits)
        rounded_logits = convert_to_logits(probabilities).float()
        # Rounding creates ties, which the original label must win.
        tie_breakers = rounded_logits.new_full((len(logits), 1), 1e-5)
        return rounded_logits.scatter_add(1, logits.argmax(dim=1, keepdim=True), tie_breakers)
