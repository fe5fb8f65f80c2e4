"""The white-box attack on idiosyncratic weights (after Leino and Fredrikson 2020)."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from pydantic import Field

from fedmia.attacks.base import Access
from fedmia.attacks.context import AttackContext, AuxiliaryRows
from fedmia.attacks.learned import StackedScores
from fedmia.attacks.query_views import NetworkView
from fedmia.core.arrays import FloatArray
from fedmia.privacy.observers import Observer

if TYPE_CHECKING:
    from torch import Tensor


class WeightDisplacement(StackedScores):
    """A classifier on how much more the model's weights support the record's class than those of
    proxies that are trained on sampled rows (after Leino and Fredrikson 2020)."""

    kind: str = "weight_displacement"
    access: ClassVar[Access] = "network"
    observers: ClassVar[tuple[Observer, ...]] = ("model", "participant", "server")
    uses_candidate_subset: ClassVar[bool] = True
    proxies: int = Field(2, ge=0, le=64)
    """The number of proxies of the whole network. With 0, only the output layer has a proxy."""
    epochs: int = Field(16, ge=1, le=10_000)
    """The number of epochs of the output layer's proxy."""
    auxiliary_rows: int = Field(2000, ge=1)
    """The maximum number of sampled rows that a proxy trains on."""

    def observe(self, view: NetworkView) -> FloatArray:
        context = view.context
        model = view.model
        auxiliary_rows = context.sample_auxiliary_rows(self.auxiliary_rows)
        inputs = view.transform_auxiliary(context.table_features[auxiliary_rows.row_indices])
        heads_by_epoch = context.train_students(
            model.compute_embeddings(inputs),
            context.table_labels[auxiliary_rows.row_indices],
            auxiliary_rows.row_sets,
            self.epochs,
            is_linear=True,
        )
        [heads] = deque(heads_by_epoch, maxlen=1)
        embeddings = model.compute_embeddings(view.features)
        proxy_logits = [auxiliary_rows.compute_logits(heads, embeddings)]
        if self.proxies:
            proxy_logits.append(
                context.get_or_compute(
                    self, lambda: self._predict_with_proxies(context, auxiliary_rows)
                )
            )
        logits = model.compute_logits(view.features)
        return np.column_stack(
            [compute_displacements(logits, proxy, view.labels) for proxy in proxy_logits]
        )

    def _predict_with_proxies(
        self, context: AttackContext, auxiliary_rows: AuxiliaryRows
    ) -> Tensor:
        """Return the records' mean logits under proxies of the whole network."""
        proxies = context.train_references(
            context.table_features[auxiliary_rows.row_indices],
            context.table_labels[auxiliary_rows.row_indices],
            auxiliary_rows.row_sets * self.proxies,
        )
        features = context.table_features[context.row_indices]
        fold_count = len(auxiliary_rows.row_sets)
        first_logits, *other_logits = (
            auxiliary_rows.compute_logits(proxies[start : start + fold_count], features)
            for start in range(0, len(proxies), fold_count)
        )
        return sum(other_logits, first_logits) / self.proxies


def compute_displacements(logits: Tensor, proxy_logits: Tensor, labels: Tensor) -> FloatArray:
    """Return (W_y − V_y)·h + b_y − c_y, from the (records, classes) logits Wh + b and Vh + c.

    The mean over the classes is subtracted, because a softmax does not determine it.
    """
    differences = logits - proxy_logits
    return (differences.gather(1, labels[:, None])[:, 0] - differences.mean(dim=1)).cpu().numpy()
