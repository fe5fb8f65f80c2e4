"""An attack on all rows of a subject."""

import numpy as np

from fedmia.attacks.base import History
from fedmia.attacks.references import LiraOffline
from fedmia.core.arrays import FloatArray


class SubjectMean(LiraOffline):
    """The sum of the `lira_offline` scores of the subject's k rows, divided by √k. It is a
    reconstruction of user-level inference (Song and Shmatikov 2019). Without `data.subject` it
    equals `lira_offline`."""

    kind: str = "subject_mean"

    def decide(self, statistics: FloatArray, history: History) -> FloatArray:
        scores = super().decide(statistics, history)
        if history.subjects is None:
            return scores
        subject_ids = history.subjects[history.row_indices]
        sums = np.bincount(subject_ids, scores)[subject_ids]
        return np.asarray(sums / np.sqrt(np.bincount(subject_ids)[subject_ids]))
