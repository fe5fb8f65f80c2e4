"""Finds the records whose gradient best explains an update."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedmia.attacks.inversion.gradients import InputDependentGradients
from fedmia.models.mlp import ModelSpec
from fedmia.training.optimizers import Adam

# These were chosen on `digits` and `rand`, over SGD, Adam, record-level DP and sparsification.
_LEARNING_RATE = 0.4
_LABEL_RATE_FACTOR = 0.7
_INITIAL_DEVIATION = 0.3
_EVIDENCE_WEIGHT = 0.4
"""Below 1, because the residuals of an update's entries are not independent."""
_MIN_RESIDUAL = 1e-4
_SIGN_WIDTH = 0.5
"""The width of the smoothed sign that models Adam, relative to the gradient's root mean square."""


@dataclass(frozen=True)
class FeaturePrior:
    """All that the server knows of the model's inputs, as (features,) tensors."""

    means: Tensor
    deviations: Tensor
    minima: Tensor
    maxima: Tensor

    def standardize_features(self, features: Tensor) -> Tensor:
        """Return `features` in standard deviations from the mean, and 0 for a constant feature."""
        return ((features - self.means) / self.deviations).where(self.deviations > 0, 0)


@dataclass(frozen=True)
class GradientMatcher:
    """Maximizes the posterior of records and soft labels, given a stack of updates.

    The prior is an independent Gaussian per feature. The likelihood is Gaussian with an unknown
    scale and an unknown variance, so the result tends to the mean record as the noise grows.

    Attributes:
        model_spec: The architecture.
        class_count: The number of classes.
        prior: The distribution of the model's inputs.
        uses_adam: Whether the clients' optimizer is Adam, whose step is near the gradient's sign.
    """

    model_spec: ModelSpec
    class_count: int
    prior: FeaturePrior
    uses_adam: bool

    def match_updates(
        self,
        weights: Tensor,
        updates: Tensor,
        rngs: Sequence[np.random.Generator],
        *,
        record_count: int,
        step_count: int,
    ) -> Tensor:
        """Return (updates, record_count, features) reconstructed inputs of the model.

        Args:
            weights: The (updates, size) weights at which to evaluate the gradients.
            updates: (updates, trained_size), none of them zero.
            rngs: One generator per update, for the initial records.
            record_count: The number of records per update.
            step_count: The number of optimizer steps.
        """
        prior = self.prior
        widths = [len(prior.means), self.class_count]
        samples = np.stack([rng.standard_normal((record_count, sum(widths))) for rng in rngs])
        variables = _INITIAL_DEVIATION * torch.from_numpy(samples).to(weights.device, torch.float32)
        model = InputDependentGradients(self.model_spec, weights, record_count)
        target = _MatchingTarget(updates, self.model_spec)
        optimizer = Adam(1.0, variables)
        bounds = prior.standardize_features(torch.stack([prior.minima, prior.maxima]))
        for step in range(step_count):
            with torch.enable_grad():
                leaf = variables.detach().requires_grad_()
                standardized, label_logits = torch.split(leaf, widths, dim=2)
                gradients = model.compute_gradients(
                    prior.means + prior.deviations * standardized,
                    (_LABEL_RATE_FACTOR * label_logits).softmax(dim=2),
                )
                predictions = _compute_smoothed_signs(gradients) if self.uses_adam else gradients
                loss = target.compute_deviances(predictions).sum() + standardized.square().sum()
                [gradient] = torch.autograd.grad(loss, leaf)
            unit_step = torch.zeros_like(variables)
            optimizer.step(unit_step, gradient)
            rate = _LEARNING_RATE * (1 + math.cos(math.pi * step / step_count)) / 2
            variables.add_(unit_step, alpha=rate)[..., : widths[0]].clamp_(*bounds)
        return prior.means + prior.deviations * variables[..., : widths[0]]


class _MatchingTarget:
    """A stack of updates, up to a positive factor each."""

    def __init__(self, updates: Tensor, model_spec: ModelSpec) -> None:
        self._directions = updates / updates.norm(dim=1, keepdim=True)
        self._is_nonzero = updates != 0
        self._evidence_weights = _EVIDENCE_WEIGHT * self._is_nonzero.sum(dim=1)
        # Sparsification sends 0 for an entry below the smallest one that it sends. A tensor with
        # only zeros may not have been sent at all, so it says nothing.
        thresholds = self._directions.abs().where(self._is_nonzero, 1).amin(dim=1, keepdim=True)
        self._tolerances = thresholds * ~self._is_nonzero
        offset = 0
        for size in map(math.prod, model_spec.shapes.values()):
            entries = slice(offset, offset + size)
            is_sent = self._is_nonzero[:, entries].any(dim=1, keepdim=True)
            self._tolerances[:, entries].masked_fill_(~is_sent, math.inf)
            offset += size

    def compute_deviances(self, predictions: Tensor) -> Tensor:
        """Return −2 times each log-likelihood of (updates, trained_size) `predictions`."""
        products = (predictions * self._directions).sum(dim=1, keepdim=True)
        squared_norms = (predictions * self._is_nonzero).square().sum(dim=1, keepdim=True)
        scaled = predictions * (products.abs() / (squared_norms + 1e-15))
        residuals = ((scaled - self._directions).abs() - self._tolerances).relu()
        return self._evidence_weights * torch.log(residuals.square().sum(dim=1) + _MIN_RESIDUAL)


def _compute_smoothed_signs(gradients: Tensor) -> Tensor:
    mean_squares = gradients.detach().square().mean(dim=1, keepdim=True)
    return gradients * (gradients.square() + _SIGN_WIDTH**2 * mean_squares + 1e-20).rsqrt()
