"""An attack's advantage by stratum, and each record's exposure over trials."""

import math
from collections.abc import Mapping

import numpy as np

from fedmia.core.arrays import BoolArray, FloatArray, IntArray
from fedmia.game.split import COMPARISONS, MembershipSplit, Role


class TrialOutcomes:
    """Each row's role and decisions in one trial, encoded so that one pass totals a stratification.

    Args:
        split: The trial's split.
        predicted_members: The attack's (rows,) decisions, by comparison.
    """

    def __init__(self, split: MembershipSplit, predicted_members: Mapping[str, BoolArray]) -> None:
        self._weights = split.weights
        self._comparisons = list(predicted_members)
        self._shape = (len(Role), *[2] * len(predicted_members))
        codes = split.roles.astype(np.int8)
        for decisions in predicted_members.values():
            codes = 2 * codes + decisions
        self._codes = codes

    def compute_advantages(self, strata: IntArray, stratum_count: int) -> dict[str, FloatArray]:
        """Return the (strata,) advantages by comparison; NaN for a stratum without members.

        A stratum's members are compared with its non-members, or else with all non-members.

        Args:
            strata: Each row's stratum index, or −1 for a row in no stratum.
            stratum_count: The number of strata.
        """
        code_count = math.prod(self._shape)
        bins = np.multiply(strata, code_count, dtype=np.intp)
        bins += self._codes + code_count
        totals = np.bincount(bins, self._weights, (stratum_count + 1) * code_count)
        totals = totals.reshape(-1, *self._shape)
        advantages = {}
        for axis, comparison in enumerate(self._comparisons, start=2):
            # (strata + 1, roles, decision) totals.
            weights = np.einsum(totals, range(totals.ndim), [0, 1, axis])
            with np.errstate(invalid="ignore"):
                rates = weights[1:, :, 1] / weights[1:].sum(axis=2)
            role = COMPARISONS[comparison]
            fprs = np.where(np.isnan(rates[:, role]), weights[:, role, 1].sum(), rates[:, role])
            advantages[comparison] = rates[:, Role.MEMBER] - fprs
        return advantages


class ExposureCounter:
    """Counts each record's true and false positives over trials."""

    def __init__(self, row_count: int) -> None:
        self._counts = np.zeros((4, row_count), dtype=np.int32)

    def add(self, predicted_members: BoolArray, split: MembershipSplit, comparison: str) -> None:
        """Add one trial's (rows,) decisions, with the non-members of `comparison` in `split`."""
        is_member = split.get_role_weights(Role.MEMBER) > 0
        is_non_member = split.comparisons[comparison] > 0
        masks = (
            is_member,
            is_member & predicted_members,
            is_non_member,
            is_non_member & predicted_members,
        )
        for counts, mask in zip(self._counts, masks, strict=True):
            counts += mask

    def to_columns(self) -> dict[str, IntArray | FloatArray]:
        """Return the (rows,) columns of the exposure table. `exposure` is a record's TPR − FPR."""
        member_counts, true_positives, non_member_counts, false_positives = self._counts
        with np.errstate(invalid="ignore"):
            exposure = true_positives / member_counts - false_positives / non_member_counts
        return {
            "times_member": member_counts,
            "times_found": true_positives,
            "times_non_member": non_member_counts,
            "times_accused": false_positives,
            "exposure": exposure,
        }
