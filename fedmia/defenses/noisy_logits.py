"""Noise on the logits."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

import numpy as np
from pydantic import Field

from fedmia.defenses.base import Defense, PredictionContext

if TYPE_CHECKING:
    from torch import Tensor


class NoisyLogits(Defense):
    """The service adds independent Gaussian noise to the logits of each prediction (Rahimian,
    Orekondy and Fritz 2020). The logits are not clipped, so it has no DP guarantee."""

    kind: str = "noisy_logits"
    keeps_label: ClassVar[bool] = False
    deviation: float = Field(1.0, ge=0)
    """The standard deviation of the noise."""

    def serve(self, logits: Tensor, context: PredictionContext) -> Tensor:
        noise = context.rng.standard_normal(logits.shape, dtype=np.float32)
        return logits.add(logits.new_tensor(noise), alpha=self.deviation)
