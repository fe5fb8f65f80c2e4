"""MemGuard."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from pydantic import Field

from fedmia.defenses.base import Defense, PredictionContext
from fedmia.models.mlp import MlpSpec

if TYPE_CHECKING:
    from torch import Tensor

_CLASSIFIER_WIDTH = 32
_CLASSIFIER_LEARNING_RATE = 0.02
_CLASSIFIER_STEP_COUNT = 100
_MAX_CLASSIFIER_INPUTS = 5
_MAX_ROWS_PER_ROLE = 1000
_SEARCH_STEP_COUNT = 40
_SEARCH_STEP_SIZE = 0.3
_LABEL_WEIGHT = 10.0
_DISTORTION_WEIGHT = 0.1


class MemGuard(Defense):
    """The service perturbs each prediction until the defender's membership classifier cannot
    distinguish members from the reserve. The label never changes (Jia et al. 2019)."""

    kind: str = "mem_guard"
    uses_reserve: ClassVar[bool] = True
    budget: float = Field(0.8, ge=0, le=2)
    """The maximum expected L1 distortion of a prediction's probabilities."""

    def serve(self, logits: Tensor, context: PredictionContext) -> Tensor:
        classifier = fit_membership_classifier(*context.get_training_logits(), context.rng)
        perturbed_logits = _perturb_logits(logits, classifier)
        differences = perturbed_logits.softmax(dim=1) - logits.softmax(dim=1)
        distortions = differences.abs().sum(dim=1, keepdim=True)
        uniform = logits.new_tensor(context.rng.random((len(logits), 1)))
        return perturbed_logits.where(uniform * distortions < self.budget, logits)


def fit_membership_classifier(
    member_logits: Tensor,
    reserve_logits: Tensor,
    rng: np.random.Generator,
    encode_outputs: Callable[[Tensor], Tensor] = lambda log_probabilities: log_probabilities / 4,
) -> Callable[[Tensor], Tensor]:
    """Return a function from (rows, classes) logits to (rows, 1) log odds of membership.

    The classifier's inputs are `encode_outputs` of the top log-probabilities.
    """
    from torch.nn.functional import softplus

    from fedmia.training.small_networks import apply_dense, fit_with_adam

    spec = MlpSpec((min(member_logits.shape[1], _MAX_CLASSIFIER_INPUTS), _CLASSIFIER_WIDTH, 1))
    weights = member_logits.new_tensor(spec.create_initial_weights(rng))[None]

    def extract_features(logits: Tensor) -> Tensor:
        return encode_outputs(logits.log_softmax(dim=1).topk(spec.features).values[None])

    def sample_features(logits: Tensor) -> Tensor:
        return extract_features(logits[rng.permutation(len(logits))[:_MAX_ROWS_PER_ROLE].tolist()])

    member_features = sample_features(member_logits)
    reserve_features = sample_features(reserve_logits)

    def compute_loss(current_weights: Tensor) -> Tensor:
        member_loss = softplus(-apply_dense(spec, current_weights, member_features)).mean()
        return member_loss + softplus(apply_dense(spec, current_weights, reserve_features)).mean()

    fit_with_adam(weights, compute_loss, _CLASSIFIER_LEARNING_RATE, _CLASSIFIER_STEP_COUNT)
    return lambda logits: apply_dense(spec, weights, extract_features(logits))[0]


def _perturb_logits(logits: Tensor, classifier: Callable[[Tensor], Tensor]) -> Tensor:
    """Return, per row, the label-preserving descent iterate whose log odds are closest to 0."""
    import torch

    labels = logits.argmax(dim=1, keepdim=True)
    probabilities = logits.softmax(dim=1)
    best_logits = logits
    min_abs_log_odds = classifier(logits).abs()
    iterate = logits
    for _ in range(_SEARCH_STEP_COUNT):
        with torch.enable_grad():
            iterate = iterate.detach().requires_grad_()
            abs_log_odds = classifier(iterate).abs()
            label_logits = iterate.gather(1, labels)
            margins = label_logits - iterate.scatter(1, labels, -math.inf).amax(dim=1, keepdim=True)
            distortions = (iterate.softmax(dim=1) - probabilities).abs().sum(dim=1, keepdim=True)
            losses = (
                abs_log_odds + _LABEL_WEIGHT * (-margins).relu() + _DISTORTION_WEIGHT * distortions
            )
            [gradient] = torch.autograd.grad(losses.sum(), iterate)
        iterate = iterate.detach()
        abs_log_odds = abs_log_odds.detach()
        is_improved = (margins > 0) & (abs_log_odds < min_abs_log_odds)
        best_logits = iterate.where(is_improved, best_logits)
        min_abs_log_odds = abs_log_odds.where(is_improved, min_abs_log_odds)
        iterate = iterate - _SEARCH_STEP_SIZE * torch.nn.functional.normalize(gradient, dim=1)
    return best_logits
