"""MIAShield."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from pydantic import Field

from fedmia.defenses.base import PredictionContext
from fedmia.defenses.row_index import RowIndex
from fedmia.defenses.service_context import Predictor, ServiceContext
from fedmia.defenses.sharded import ShardedService

if TYPE_CHECKING:
    from torch import Tensor


class EnsembleExclusion(ShardedService):
    """A reconstruction of MIAShield (Jarin and Eshete 2023). The service averages the probabilities
    of one federated model per shard of the members, and excludes each model whose shard contains
    the query."""

    kind: str = "ensemble_exclusion"
    shards: int = Field(5, ge=2, le=100)
    """The number of shards. Each costs one more training run per trial."""
    radius: float = Field(0.0, ge=0)
    """The maximum L2 distance between a query and the member that it matches, with each feature
    divided by its range. 0 requires equality."""

    def fit_service(self, context: ServiceContext) -> tuple[list[Predictor], RowIndex]:
        shards = context.split_members(self.shards)
        index = RowIndex(context, [np.concatenate(shard) for shard in shards], self.radius)
        return context.train_models(shards), index

    def serve(self, logits: Tensor, context: PredictionContext) -> Tensor:
        from torch import stack

        predictors, index = context.service_state
        is_excluded = index.find_matches(context.features)
        is_excluded &= ~is_excluded.all(dim=0)  # A duplicated record can be in every shard.
        outputs = stack([predict(context.features) for predict in predictors]).log_softmax(dim=2)
        log_sums = outputs.masked_fill(is_excluded[..., None], -np.inf).logsumexp(dim=0)
        return log_sums.log_softmax(dim=1)
