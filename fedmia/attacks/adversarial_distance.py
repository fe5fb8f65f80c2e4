"""The adversarial distance attack (Del Grosso et al. 2022), by DeepFool steps."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, ClassVar, Literal

import numpy as np
from pydantic import Field

from fedmia.attacks.base import Access, Attack
from fedmia.attacks.query_views import NetworkView
from fedmia.core.arrays import FloatArray
from fedmia.privacy.observers import Observer

if TYPE_CHECKING:
    from torch import Tensor

    from fedmia.training.frozen_model import FrozenModel

# The order of each norm, and of its dual.
_NORM_ORDERS = {"l1": (1, math.inf), "l2": (2, 2), "linf": (math.inf, 1)}
# A step ends on the linearized boundary, so the label is tested slightly beyond it.
_OVERSHOOT = 1.02
_MAX_STEP_LENGTH = 1e6
_MIN_GRADIENT_NORM = 1e-20


class AdversarialDistance(Attack):
    """The norm of a perturbation that changes the label, relative to the features' ranges, and 0
    for a misclassified record (Del Grosso et al. 2022)."""

    kind: str = "adversarial_distance"
    access: ClassVar[Access] = "network"
    observers: ClassVar[tuple[Observer, ...]] = ("model", "participant", "server")
    uses_candidate_subset: ClassVar[bool] = True
    norm: Literal["l1", "l2", "linf"] = "l2"
    """The norm of the perturbation."""
    steps: int = Field(20, ge=1, le=10_000)
    """The maximum number of gradient steps per record."""
    classes: int = Field(10, ge=1)
    """The number of most probable other classes, among which the nearest is the target."""

    def observe(self, view: NetworkView) -> FloatArray:
        spans = view.context.feature_spans
        return np.concatenate(
            [
                self._measure_distances(view.model, view.features[chunk], view.labels[chunk], spans)
                for chunk in view.model.list_chunks(len(view.labels))
            ]
        )

    def _measure_distances(
        self, model: FrozenModel, features: Tensor, labels: Tensor, spans: Tensor
    ) -> FloatArray:
        from torch.linalg import vector_norm

        coefficients = self._select_boundaries(model, features, labels, spans)
        perturbations = features.new_zeros(features.shape)
        indices = labels.new_tensor(np.arange(len(labels)))
        for _ in range(self.steps):
            offsets = perturbations[indices] * spans
            logits, backpropagate = model.linearize(features[indices] + _OVERSHOOT * offsets)
            is_correct = logits.argmax(dim=1) == labels[indices]
            pending = labels.new_tensor(np.flatnonzero(is_correct.cpu().numpy()))
            if not len(pending):
                break
            gaps = (logits * coefficients[indices]).sum(dim=1)[pending]
            gradients = backpropagate(coefficients[indices])[pending] * spans
            indices = indices[pending]
            perturbations[indices] -= self._compute_steps(gaps, gradients)
        distances: Tensor = vector_norm(perturbations, _NORM_ORDERS[self.norm][0], dim=1)
        return distances.cpu().numpy()

    def _select_boundaries(
        self, model: FrozenModel, features: Tensor, labels: Tensor, spans: Tensor
    ) -> Tensor:
        """Return (records, classes) coefficients: 1 for the label and −1 for the nearest class."""
        logits, backpropagate = model.linearize(features)
        label_coefficients = logits.new_zeros(logits.shape).scatter_(1, labels[:, None], 1)
        other_logits = logits.scatter(1, labels[:, None], -math.inf)
        other_classes = other_logits.topk(min(self.classes, logits.shape[1] - 1)).indices
        distances = logits.new_empty(other_classes.shape)
        for rank, classes in enumerate(other_classes.T):
            coefficients = label_coefficients.scatter(1, classes[:, None], -1)
            dual_norms = self._compute_dual_norms(backpropagate(coefficients) * spans)
            distances[:, rank] = (logits * coefficients).sum(dim=1) / dual_norms
        nearest_classes = other_classes.gather(1, distances.argmin(dim=1, keepdim=True))
        return label_coefficients.scatter_(1, nearest_classes, -1)

    def _compute_steps(self, gaps: Tensor, gradients: Tensor) -> Tensor:
        """Return the shortest vectors whose inner products with `gradients` equal `gaps`."""
        dual_norms = self._compute_dual_norms(gradients)[:, None]
        if self.norm == "l2":
            directions = gradients / dual_norms
        elif self.norm == "linf":
            directions = gradients.sign()
        else:
            steepest = gradients.abs().argmax(dim=1, keepdim=True)
            signs = gradients.gather(1, steepest).sign()
            directions = gradients.new_zeros(gradients.shape).scatter_(1, steepest, signs)
        return directions * (gaps[:, None] / dual_norms).clamp(max=_MAX_STEP_LENGTH)

    def _compute_dual_norms(self, gradients: Tensor) -> Tensor:
        from torch.linalg import vector_norm

        norms: Tensor = vector_norm(gradients, _NORM_ORDERS[self.norm][1], dim=1)
        return norms.clamp(min=_MIN_GRADIENT_NORM)
