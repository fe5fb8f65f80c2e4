"""Label-only predictions."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fedmia.defenses.base import Defense, PredictionContext, convert_to_logits

if TYPE_CHECKING:
    from torch import Tensor


class LabelOnly(Defense):
    """The service returns only the predicted label (Shokri et al. 2017)."""

    kind: str = "label_only"

    def serve(self, logits: Tensor, context: PredictionContext) -> Tensor:
        return convert_to_logits((0 * logits).scatter(1, logits.argmax(dim=1, keepdim=True), 1))
