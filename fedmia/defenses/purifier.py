"""Purifier."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, ClassVar, Literal

import numpy as np
from pydantic import Field

from fedmia.core.arrays import IntArray
from fedmia.defenses.base import Defense, PredictionContext
from fedmia.defenses.row_index import RowIndex
from fedmia.defenses.service_context import ServiceContext
from fedmia.models.mlp import MlpSpec

if TYPE_CHECKING:
    from torch import Tensor

_WIDTH = 64
_LEARNING_RATE = 0.01
_STEP_COUNT = 200
_MAX_ROWS = 1000
_DIVERGENCE_WEIGHT = 0.01


class Purifier(Defense):
    """A reconstruction of Purifier (Yang et al. 2020, 2023). The service passes each prediction
    through an autoencoder that is fitted on the reserve's predictions, and swaps the top two
    classes for enough members that their accuracy equals the reserve's."""

    kind: str = "purifier"
    uses_reserve: ClassVar[bool] = True
    keeps_label: ClassVar[bool] = False
    reformer: Literal["conditional_vae", "autoencoder"] = "conditional_vae"
    """`conditional_vae` (2023) has a random latent code, and its decoder also receives the
    predicted label. `autoencoder` (2020) has neither."""
    latent: int = Field(8, ge=1, le=1000)
    """The dimension of the latent space."""
    label_weight: float = Field(0.2, ge=0)
    """The weight λ of the cross-entropy with the predicted label, relative to the squared error."""
    swap_labels: bool = True
    """Whether to swap classes (2023). A member is recognized by the equality of its features."""

    def fit_service(self, context: ServiceContext) -> tuple[Tensor, RowIndex]:
        from fedmia.training.small_networks import fit_with_adam

        rng = context.rng
        reserve_indices = np.concatenate(context.reserves)
        logits = context.logits[rng.permutation(reserve_indices)[:_MAX_ROWS]]
        probabilities = logits.softmax(dim=1)
        labels = logits.argmax(dim=1, keepdim=True)
        arrays = [spec.create_initial_weights(rng) for spec in self._create_specs(logits.shape[1])]
        weights = logits.new_tensor(np.concatenate(arrays))[None]

        def compute_losses(current_weights: Tensor) -> Tensor:
            outputs, divergences = self._reform_logits(current_weights, logits, rng)
            squared_errors = (outputs.softmax(dim=1) - probabilities).square().sum(dim=1)
            label_losses = -outputs.log_softmax(dim=1).gather(1, labels)[:, 0]
            penalties = self.label_weight * label_losses + _DIVERGENCE_WEIGHT * divergences
            return squared_errors + penalties

        fit_with_adam(weights, compute_losses, _LEARNING_RATE, _STEP_COUNT)
        return weights, RowIndex(context, [self._select_swapped_rows(context, weights)], radius=0)

    def serve(self, logits: Tensor, context: PredictionContext) -> Tensor:
        weights, index = context.service_state
        outputs, _ = self._reform_logits(weights, logits, context.rng)
        top_logits, top_classes = outputs.topk(2)
        swapped_outputs = outputs.scatter(1, top_classes, top_logits.flip(1))
        return swapped_outputs.where(index.find_matches(context.features).T, outputs)

    def _create_specs(self, class_count: int) -> tuple[MlpSpec, MlpSpec]:
        label_size = class_count if self.reformer == "conditional_vae" else 0
        return (
            MlpSpec((class_count, _WIDTH, 2 * self.latent)),
            MlpSpec((self.latent + label_size, _WIDTH, class_count)),
        )

    def _reform_logits(
        self, weights: Tensor, logits: Tensor, rng: np.random.Generator
    ) -> tuple[Tensor, Tensor]:
        """Return the reformed logits, and the (rows,) divergences of the codes from the prior."""
        from torch import cat

        from fedmia.training.small_networks import apply_dense

        encoder, decoder = self._create_specs(logits.shape[1])
        codes = apply_dense(encoder, weights[:, : encoder.size], logits.softmax(dim=1)[None])[0]
        means, log_variances = codes.chunk(2, dim=1)
        decoder_weights = weights[:, encoder.size :]
        if self.reformer == "autoencoder":
            outputs = apply_dense(decoder, decoder_weights, means[None])[0]
            return outputs, logits.new_zeros(len(logits))
        labels = (0 * logits).scatter(1, logits.argmax(dim=1, keepdim=True), 1)
        noise = logits.new_tensor(rng.standard_normal(means.shape, dtype=np.float32))
        inputs = cat([means + (log_variances / 2).exp() * noise, labels], dim=1)
        # The offset keeps a label that the model predicts for no reserve row.
        offsets = (2 + math.log(logits.shape[1])) * labels
        divergences = (means.square() + log_variances.exp() - log_variances - 1).sum(dim=1) / 2
        return apply_dense(decoder, decoder_weights, inputs[None])[0] + offsets, divergences

    def _select_swapped_rows(self, context: ServiceContext, weights: Tensor) -> IntArray:
        """Sample the correctly classified members in excess of the reserve's accuracy."""
        if not self.swap_labels:
            return np.arange(0)
        outputs, _ = self._reform_logits(weights, context.logits, context.rng)
        is_correct = (outputs.argmax(dim=1) == context.labels).cpu().numpy()
        member_indices = np.concatenate(context.members)
        accuracy_gap = (
            is_correct[member_indices].mean() - is_correct[np.concatenate(context.reserves)].mean()
        )
        swap_count = round(max(accuracy_gap, 0) * len(member_indices))
        correct_indices: IntArray = member_indices[is_correct[member_indices]]
        return context.rng.permutation(correct_indices)[:swap_count]
