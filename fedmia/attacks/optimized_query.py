"""LiRA at adversarially optimized queries (Wen et al. 2023)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from pydantic import Field

from fedmia.attacks.base import Access, Attack, History
from fedmia.attacks.context import AttackContext
from fedmia.attacks.query_views import QueryView
from fedmia.attacks.references import Lira, LiraOffline
from fedmia.core.arrays import BoolArray, FloatArray, IntArray

if TYPE_CHECKING:
    from torch import Tensor

    from fedmia.training.frozen_model import FrozenModel

_IN_TARGET_LOGIT = 10.0
_OUT_TARGET_LOGIT = 0.0


class OptimizedQuery(Attack):
    """The mean of `lira` at queries near the record, which are optimized to separate models that
    trained on it from models that did not (Wen et al. 2023)."""

    kind: str = "optimized_query"
    access: ClassVar[Access] = "queries"
    uses_history: ClassVar[bool] = True
    uses_candidate_subset: ClassVar[bool] = True
    warmup: ClassVar[int] = 16
    queries: int = Field(4, ge=1, le=32)
    """The number of queries per record. The paper has 10."""
    steps: int = Field(30, ge=0, le=10_000)
    """The number of Adam steps per query."""
    learning_rate: float = Field(0.05, gt=0)
    """Adam's learning rate, relative to a feature's range."""
    radius: float = Field(1 / 255, gt=0)
    """The largest change of a feature, relative to its range."""
    model_pairs: int = Field(4, ge=1, le=64)
    """The number of pairs of models that the attacker trains. A record is in one of each pair."""
    offline: bool = False
    """Whether a record's queries and its calibration use only models that did not train on it."""

    def observe(self, view: QueryView) -> FloatArray:
        queries = view.features.expand(self.queries, -1, -1)
        if self.steps:
            queries = view.context.get_or_compute(self, lambda: self._create_queries(view))
        return np.column_stack([view.compute_margins(view.predict(query)) for query in queries])

    def decide(self, statistics: FloatArray, history: History) -> FloatArray:
        # The previous trials did not influence the queries, so their margins are not overfitted.
        calibration = LiraOffline() if self.offline else Lira()
        scores = [
            calibration.decide(margins, history.select_column(index))
            for index, margins in enumerate(statistics.T)
        ]
        return np.asarray(np.mean(scores, axis=0))

    def _create_queries(self, view: QueryView) -> Tensor:
        """Return (queries, records, features) inputs, which do not depend on the trial."""
        context = view.context
        rng = context.create_rng()
        record_count = len(view.labels)
        first_masks = np.stack(
            [rng.permutation(record_count) % 2 == 0 for _ in range(self.model_pairs)]
        )
        in_masks = np.stack([first_masks, ~first_masks], axis=1)
        row_sets = [
            _sample_training_rows(context, mask, rng) for mask in in_masks.reshape(-1, record_count)
        ]
        models = context.train_references(context.table_features, context.table_labels, row_sets)
        in_weights = view.features.new_tensor(in_masks)
        queries = view.features.repeat(self.queries, 1, 1)
        for query in queries:
            pair_indices = rng.integers(self.model_pairs, size=self.steps)
            for chunk in models[0].list_chunks(record_count):
                schedule = [
                    (models[2 * index : 2 * index + 2], in_weights[index, :, chunk])
                    for index in pair_indices
                ]
                query[chunk] += self._optimize_offsets(
                    view.features[chunk], view.labels[chunk], context.feature_spans, schedule
                )
        return queries

    def _optimize_offsets(
        self,
        features: Tensor,
        labels: Tensor,
        spans: Tensor,
        schedule: Sequence[tuple[Sequence[FrozenModel], Tensor]],
    ) -> Tensor:
        """Take one step per entry of `schedule`: two models and their (2, records) IN masks."""
        from fedmia.training.optimizers import Adam

        offsets = features.new_zeros(features.shape)
        optimizer = Adam(self.learning_rate, offsets)
        label_indices = labels[:, None]
        for models, in_weights in schedule:
            inputs = features.addcmul(offsets, spans)
            gradients = features.new_zeros(features.shape)
            for model, is_in in zip(models, in_weights[:, :, None], strict=True):
                logits, backpropagate = model.linearize(inputs)
                targets = _OUT_TARGET_LOGIT + is_in * (_IN_TARGET_LOGIT - _OUT_TARGET_LOGIT)
                errors = logits.gather(1, label_indices) - targets
                if self.offline:
                    errors *= 1 - is_in
                coefficients = logits.new_zeros(logits.shape).scatter_(1, label_indices, errors)
                gradients.addcmul_(backpropagate(coefficients), spans)
            optimizer.step(offsets, gradients)
            offsets.clamp_(-self.radius, self.radius)
        return offsets * spans


def _sample_training_rows(
    context: AttackContext, record_mask: BoolArray, rng: np.random.Generator
) -> IntArray:
    """Return the selected records, and other rows up to the federation's member count."""
    other_indices = np.delete(np.arange(len(context.table)), context.row_indices)
    other_count = max(0, context.member_count - int(record_mask.sum()))
    return np.append(context.row_indices[record_mask], rng.permutation(other_indices)[:other_count])
