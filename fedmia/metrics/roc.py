"""Weighted ROC curves."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from fedmia.core.arrays import FloatArray
from fedmia.metrics.ranking import Ranking

FPR_GRID = np.logspace(-4, 0, 21)


@dataclass(frozen=True)
class Roc:
    """An ROC curve with one point per cutoff of `ranking`, starting at the origin."""

    ranking: Ranking
    tpr: FloatArray
    fpr: FloatArray
    non_member_weights: FloatArray
    """Each row's weight as a non-member."""

    @classmethod
    def from_scores(
        cls, scores: FloatArray, member_weights: FloatArray, non_member_weights: FloatArray
    ) -> Self:
        """Compute the curve of (rows,) `scores`.

        Args:
            scores: Each row's membership score.
            member_weights: Each row's weight as a member.
            non_member_weights: Each row's weight as a non-member.
        """
        ranking = Ranking.from_scores(scores)
        tpr = ranking.accumulate_weights(member_weights)
        return cls(ranking, tpr, ranking.accumulate_weights(non_member_weights), non_member_weights)

    @cached_property
    def resolution(self) -> float:
        """The smallest FPR that can be measured: 1 / the effective number of non-members."""
        # Unlike a dot product, `einsum` starts no BLAS threads.
        return float(np.einsum("i,i", self.non_member_weights, self.non_member_weights))

    @cached_property
    def advantages(self) -> FloatArray:
        """TPR − FPR, by cutoff."""
        return self.tpr - self.fpr

    @property
    def auc(self) -> float:
        """The area under the curve."""
        widths = self.fpr[1:] - self.fpr[:-1]
        return float(np.einsum("i,i", widths, self.tpr[1:] + self.tpr[:-1])) / 2

    @property
    def max_advantage(self) -> float:
        """The in-sample maximum of TPR − FPR, which is positive even for random scores."""
        return float(self.advantages.max())

    def compute_tpr(self, fpr: float) -> float:
        """Return the maximum TPR at or below `fpr`; NaN between 0 and `resolution`."""
        limit = fpr * (1 + 1e-9)
        if 0 < limit < self.resolution:
            return np.nan
        return float(self.tpr[self.fpr.searchsorted(limit, side="right") - 1])

    def compute_tprs(self, fprs: FloatArray) -> FloatArray:
        """Return `compute_tpr` of each of `fprs`."""
        return np.array([self.compute_tpr(fpr) for fpr in fprs.tolist()])
