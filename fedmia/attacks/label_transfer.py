"""The label-only transfer attack (Li and Zhang 2021)."""

from collections import deque
from typing import ClassVar

import numpy as np
from pydantic import Field

from fedmia.attacks.base import Access, Attack
from fedmia.attacks.query_views import LabelView
from fedmia.core.arrays import FloatArray
from fedmia.tasks.classification import compute_softplus

_MISCLASSIFIED_LOSS = 100


class LabelTransfer(Attack):
    """A correct prediction, and a low loss on a student that is trained on the model's labels for
    sampled rows (Li and Zhang 2021)."""

    kind: str = "label_transfer"
    access: ClassVar[Access] = "labels"
    uses_candidate_subset: ClassVar[bool] = True
    epochs: int = Field(16, ge=1, le=10_000)
    """The student's number of epochs."""
    auxiliary_rows: int = Field(2000, ge=1)
    """The maximum number of sampled rows that a student trains on."""

    def observe(self, view: LabelView) -> FloatArray:
        context = view.context
        auxiliary_rows = context.sample_auxiliary_rows(self.auxiliary_rows)
        features = context.table_features[auxiliary_rows.row_indices]
        students_by_epoch = context.train_students(
            features, view.classify_auxiliary(features), auxiliary_rows.row_sets, self.epochs
        )
        [students] = deque(students_by_epoch, maxlen=1)
        margins = view.compute_margins(auxiliary_rows.compute_logits(students, view.features))
        is_correct = (view.classify(view.features) == view.labels).cpu().numpy()
        # The limit keeps every correct record above every misclassified one.
        losses = np.minimum(compute_softplus(-margins), _MISCLASSIFIED_LOSS - 1)
        return -np.where(is_correct, losses, _MISCLASSIFIED_LOSS)
