"""GMIA (after Long et al. 2018): a reference test on the records that have no neighbors."""

from typing import ClassVar

import numpy as np
from pydantic import Field
from scipy.special import ndtr

from fedmia.attacks.base import Attack, History, PreviousTrial
from fedmia.attacks.references import LiraOffline, Reference, References
from fedmia.core.arrays import BoolArray, FloatArray
from fedmia.core.randomness import StreamId, create_rng
from fedmia.core.threads import use_single_blas_thread
from fedmia.federation.views import ModelView
from fedmia.game.split import Role
from fedmia.metrics.trial import ThresholdRule

ABSTENTION_SCORE = -1.0
"""The score of a record that is not selected. Every selected record has a higher one."""
_MAX_AUXILIARY_ROW_COUNT = 5000
_CHUNK_SIZE = 1024


class OutlierReference(Attack):
    """The record has no neighbors by its reference logits, and a significantly low loss for its
    reference losses (GMIA, after Long et al. 2018). The attack abstains on all other records."""

    kind: str = "outlier_reference"
    threshold: ClassVar[ThresholdRule] = "above_zero"
    uses_history: ClassVar[bool] = True
    uses_candidate_subset: ClassVar[bool] = True
    warmup: ClassVar[int] = 16
    distance: float = Field(0.1, ge=0, le=2)
    """The cosine distance below which two rows are neighbors. With 0, every record is selected."""
    neighbors: float = Field(0.1, gt=0)
    """A record is selected if its expected number of neighbors among the members is lower."""
    significance: float = Field(0.01, gt=0, lt=1)
    """The nominal false-positive rate among the selected records."""

    def observe(self, view: ModelView) -> FloatArray:
        # A softmax does not determine the mean logit, which would dominate the cosine.
        centered_logits = view.logits - view.logits.mean(axis=1, keepdims=True)
        return np.column_stack([view.label_margins, centered_logits])

    def decide(self, statistics: FloatArray, history: History) -> FloatArray:
        if not history.trials:
            return np.full(len(statistics), ABSTENTION_SCORE)
        margin_history = history.select_column(0)
        references = References(margin_history)
        # Select again only when the trial count has doubled.
        if history.attack_state.get("generation") != history.trial_count.bit_length():
            history.attack_state["generation"] = history.trial_count.bit_length()
            history.attack_state["outlier_mask"] = self._select_outliers(history, references)
        margins = statistics[:, 0]
        scores = Reference().calibrate_margins(margins, references) - (1 - self.significance)
        # The lowest of n reference losses is a test at level 1 / (n + 1), so the Gaussian tail must
        # also be significant.
        p_values = ndtr(-LiraOffline().calibrate_margins(margins, references))
        scores = np.where(p_values < self.significance, scores, np.minimum(scores, 0))
        is_selected = history.attack_state["outlier_mask"] & references.out_mask.any(axis=0)
        return np.where(is_selected, scores, ABSTENTION_SCORE)

    def _select_outliers(self, history: History, references: References) -> BoolArray:
        """Return the mask of the records with few neighbors among the other scored records."""
        vectors = _compute_unit_vectors(list(history.trials), references.out_mask)
        rng = create_rng(history.seed, StreamId.AUXILIARY_ROWS)
        auxiliary_indices = rng.permutation(len(vectors))[:_MAX_AUXILIARY_ROW_COUNT]
        auxiliary_vectors = vectors[auxiliary_indices]
        subject_ids = history.row_indices
        if history.subjects is not None:
            subject_ids = history.subjects[subject_ids]
        neighbor_counts = np.zeros(len(vectors))
        with use_single_blas_thread():
            for start in range(0, len(vectors), _CHUNK_SIZE):
                chunk = slice(start, start + _CHUNK_SIZE)
                distances = (1 - vectors[chunk] @ auxiliary_vectors.T).clip(min=0)
                is_other = subject_ids[chunk, None] != subject_ids[auxiliary_indices]
                neighbor_counts[chunk] = ((distances < self.distance) & is_other).sum(axis=1)
        member_count = (history.trials[-1].draw.roles == Role.MEMBER).mean() * len(history.table)
        return np.asarray(neighbor_counts * member_count / len(auxiliary_indices) < self.neighbors)


def _compute_unit_vectors(trials: list[PreviousTrial], out_mask: BoolArray) -> FloatArray:
    """Concatenate and normalize each record's reference logits.

    Where a reference is not OUT for a record, the mean of the record's OUT logits replaces it.
    """
    logits = np.stack([trial.statistics[:, 1:] for trial in trials], axis=1)
    mask = out_mask.T[:, :, None]
    out_counts = mask.sum(axis=1, keepdims=True, dtype=np.float32).clip(min=1)
    out_means = (logits * mask).sum(axis=1, keepdims=True) / out_counts
    vectors = np.where(mask, logits, out_means).reshape(len(logits), -1)
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-30))
