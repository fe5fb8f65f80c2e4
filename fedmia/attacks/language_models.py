"""Attacks on the token log-probabilities of a fine-tuned language model."""

import zlib
from typing import ClassVar

import numpy as np
from pydantic import Field

from fedmia.attacks.base import Attack, History
from fedmia.core.arrays import FloatArray
from fedmia.federation.views import ModelView
from fedmia.tasks.base import TaskName
from fedmia.tasks.language_model import count_tokens


class _LanguageModelAttack(Attack):
    tasks: ClassVar[tuple[TaskName, ...]] = ("language_model",)

    def observe(self, view: ModelView) -> FloatArray:
        return -view.losses


class TokenLoss(_LanguageModelAttack):
    """A low mean loss per token (Carlini et al. 2021)."""

    kind: str = "token_loss"


class ZlibRatio(_LanguageModelAttack):
    """A low ratio of the loss to the size of the compressed text (Carlini et al. 2021)."""

    kind: str = "zlib_ratio"

    def decide(self, statistics: FloatArray, history: History) -> FloatArray:
        if "sizes" not in history.attack_state:
            texts = history.table.texts or ()
            history.attack_state["sizes"] = np.array(
                [len(zlib.compress(texts[index].encode())) for index in history.row_indices]
            )
        return np.asarray(statistics / history.attack_state["sizes"])


class MinK(_LanguageModelAttack):
    """A high mean log-probability of the text's least likely tokens (Shi et al. 2024)."""

    kind: str = "min_k"
    k: float = Field(0.2, gt=0, le=1)
    """The fraction of the tokens that is averaged, rounded down to at least one token."""

    def observe(self, view: ModelView) -> FloatArray:
        # The offset keeps a product such as 0.58 × 50 from being rounded below its integer.
        counts = np.maximum(np.floor(self.k * count_tokens(view.logits) + 1e-9).astype(int), 1)
        # The padding is positive, so it sorts last.
        sums = np.minimum(np.sort(view.logits, axis=1), 0).cumsum(axis=1, dtype=np.float64)
        return np.asarray(sums[np.arange(len(counts)), counts - 1] / counts)


class ReferenceRatio(_LanguageModelAttack):
    """The log-likelihood ratio per token of the fine-tuned model to the pretrained one (after
    Carlini et al. 2021)."""

    kind: str = "reference_ratio"

    def observe(self, view: ModelView) -> FloatArray:
        return np.asarray(view.labels - view.losses)
