"""Model stacking."""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

import numpy as np
from pydantic import Field

from fedmia.defenses.base import PredictionContext
from fedmia.defenses.service_context import Predictor, ServiceContext
from fedmia.defenses.sharded import ShardedService
from fedmia.models.mlp import MlpSpec

if TYPE_CHECKING:
    from torch import Tensor

_LEARNING_RATE = 0.1
_STEP_COUNT = 200


class ModelStacking(ShardedService):
    """A reconstruction of model stacking (Salem et al. 2019). Two federated models train on one
    third of the members each. The service answers with a logistic regression on their
    probabilities, which it fits on the last third."""

    kind: str = "model_stacking"
    penalty: float = Field(1.0, ge=0)
    """The weight of half the regression's squared coefficients, relative to its summed loss."""

    def fit_service(self, context: ServiceContext) -> Predictor:
        from torch import cat
        from torch.nn.functional import cross_entropy

        from fedmia.training.small_networks import apply_dense, fit_with_adam

        *base_shards, regression_shard = context.split_members(3)
        base_models = context.train_models(base_shards)
        class_count = context.logits.shape[1]
        spec = MlpSpec((2 * class_count, class_count))
        weights = context.logits.new_zeros(1, spec.size)

        def compute_inputs(features: Tensor) -> Tensor:
            return cat([predict(features).softmax(dim=1) for predict in base_models], dim=1)[None]

        row_indices = np.concatenate(regression_shard).tolist()
        inputs = compute_inputs(context.features[row_indices])
        labels = context.labels[row_indices]

        def compute_loss(current_weights: Tensor) -> Tensor:
            logits = apply_dense(spec, current_weights, inputs)[0]
            squared_norm = current_weights[:, :-class_count].square().sum()
            return cross_entropy(logits, labels, reduction="sum") + self.penalty * squared_norm / 2

        fit_with_adam(weights, compute_loss, _LEARNING_RATE, _STEP_COUNT)
        return lambda features: apply_dense(spec, weights, compute_inputs(features))[0]

    def serve(self, logits: Tensor, context: PredictionContext) -> Tensor:
        return cast(Predictor, context.service_state)(context.features)
