"""Top-k predictions."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pydantic import Field

from fedmia.defenses.base import Defense, PredictionContext, convert_to_logits

if TYPE_CHECKING:
    from torch import Tensor


class TopK(Defense):
    """The service returns only the top probabilities, scaled to sum to 1 (Shokri et al. 2017)."""

    kind: str = "top_k"
    k: int = Field(3, ge=1)
    """The number of probabilities that are returned."""

    def serve(self, logits: Tensor, context: PredictionContext) -> Tensor:
        if self.k >= logits.shape[1]:
            return logits
        top_logits, top_indices = logits.topk(self.k)
        return convert_to_logits((0 * logits).scatter(1, top_indices, top_logits.softmax(dim=1)))
