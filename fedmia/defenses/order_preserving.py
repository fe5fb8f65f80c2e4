"""Random probabilities in the model's class order."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from pydantic import Field

from fedmia.defenses.base import Defense, PredictionContext

if TYPE_CHECKING:
    from torch import Tensor


class OrderPreserving(Defense):
    """A reconstruction of OPUPO (Liu et al. 2022). The service returns a Dirichlet sample that is
    sorted into the order of the model's probabilities, so it reveals only that order."""

    kind: str = "order_preserving"
    concentration: float = Field(1.0, ge=0.01, le=100)
    """The parameter of the symmetric Dirichlet distribution. Lower values give sharper outputs."""

    def serve(self, logits: Tensor, context: PredictionContext) -> Tensor:
        # Gamma(a) is Gamma(a + 1) · U^(1/a), whose logarithm does not underflow for a small a.
        log_gammas = np.log(context.rng.gamma(self.concentration + 1, size=logits.shape))
        log_gammas -= context.rng.exponential(1 / self.concentration, size=logits.shape)
        sorted_logits = logits.new_tensor(-np.sort(-log_gammas, axis=1))
        sorted_logits[:, 0] += 1e-4  # The label must win a tie that float32 rounding creates.
        order = logits.argsort(dim=1, descending=True, stable=True)
        return sorted_logits.scatter(1, order, sorted_logits).log_softmax(dim=1)
