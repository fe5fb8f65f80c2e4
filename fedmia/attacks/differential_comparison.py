"""BlindMI (Hui et al. 2021), which needs no reference model. It is unrelated to `blind`."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

import numpy as np
from pydantic import Field

from fedmia.attacks.base import Access, Attack
from fedmia.attacks.query_views import QueryView
from fedmia.core.arrays import BoolArray, FloatArray
from fedmia.data.table import Table
from fedmia.models.mlp import ModelSpec

if TYPE_CHECKING:
    from torch import Tensor

_SET_SIZE = 20
_KERNEL_VARIANCES = (
    *(10.0**exponent for exponent in range(-6, 7)),
    *(5, 15, 20, 25, 30, 35),
)


class DifferentialComparison(Attack):
    """The record's outputs resemble those of likely members more than those of generated
    non-members, by maximum mean discrepancy (BlindMI, Hui et al. 2021)."""

    kind: str = "differential_comparison"
    access: ClassVar[Access] = "queries"
    uses_candidate_subset: ClassVar[bool] = True
    batches: int = Field(4, ge=1, le=1000)
    """The number of batches of 20 sampled rows that each record is compared with."""
    noise: float = Field(0.5, gt=0)
    """On tables, the standard deviation that generates non-members, relative to a feature's range.
    Images pass through an edge filter instead."""

    def check_compatibility(
        self, table: Table, model_spec: ModelSpec, group_count: int
    ) -> str | None:
        return self.find_unused_settings("on images", "noise") if table.image_shape else None

    def observe(self, view: QueryView) -> FloatArray:
        context = view.context
        # The batches are sampled rows and not other records, whose outputs may depend on a client.
        sample_count = (1 + self.batches) * _SET_SIZE
        row_indices = view.labels.new_tensor(view.rng.choice(len(context.table), sample_count))
        inputs = context.table_features[row_indices]
        inputs[:_SET_SIZE] = self._generate_non_members(inputs[:_SET_SIZE], view)
        non_members, *batches = np.split(
            _extract_points(view.predict_auxiliary(inputs), context.table_labels[row_indices]),
            1 + self.batches,
        )
        points = _extract_points(view.predict(view.features), view.labels)
        return compute_differential_scores(points, batches, non_members)

    def _generate_non_members(self, features: Tensor, view: QueryView) -> Tensor:
        from torch.nn.functional import conv2d, pad

        context = view.context
        if context.table.image_shape is None:
            noise = features.new_tensor(view.rng.normal(0, self.noise, features.shape))
            return features + noise * context.feature_spans
        sobel_kernel = np.outer([1, 2, 1], [-1, 0, 1])
        kernels = features.new_tensor(np.stack([sobel_kernel, sobel_kernel.T])[:, None])
        channels = features.reshape(-1, 1, *context.table.image_shape[1:])
        edges = conv2d(pad(channels, [1] * 4, mode="replicate"), kernels).abs().mean(dim=1)
        return edges.view_as(features).minimum(context.feature_spans) + features.min()


def compute_differential_scores(
    points: FloatArray, batches: list[FloatArray], non_members: FloatArray
) -> FloatArray:
    """Return the decrease in the squared MMD when each point moves from members to non-members.

    Args:
        points: (records, 3) probabilities: the label's and the two largest.
        batches: (rows, 3) arrays of unknown membership. Each yields one set of likely members,
            and the scores are averaged over those sets.
        non_members: The (rows, 3) probabilities of generated non-members.
    """
    non_member_sums = _sum_kernel(points, non_members)
    scores = np.zeros(len(points))
    for batch in batches:
        members = batch[_select_likely_members(batch, non_members)]
        sums = (_sum_kernel(points, members), non_member_sums)
        scores += _compute_move_losses(*sums, members, non_members)
    return scores / len(batches)


def _select_likely_members(batch: FloatArray, non_members: FloatArray) -> BoolArray:
    """Remove the rows whose move increases the MMD, until none does or none would remain."""
    member_mask = np.ones(len(batch), dtype=bool)
    while member_mask.sum() > 1:
        members = batch[member_mask]
        own_sums = _sum_kernel(members, members)
        # A row's move is evaluated against the set of the other members.
        losses = _compute_move_losses(
            own_sums - len(_KERNEL_VARIANCES),
            _sum_kernel(members, non_members),
            members,
            non_members,
            is_in_members=True,
        )
        if (losses >= 0).all() or (losses < 0).all():
            break
        member_mask[member_mask] = losses >= 0
    return member_mask


def _compute_move_losses(
    member_sums: FloatArray,
    non_member_sums: FloatArray,
    members: FloatArray,
    non_members: FloatArray,
    *,
    is_in_members: bool = False,
) -> FloatArray:
    """Return MMD²(M + x, N) − MMD²(M, N + x) from each x's kernel sums over M and N.

    M is `members`, without x if `is_in_members`.
    """
    diagonal = len(_KERNEL_VARIANCES)
    member_count = len(members) - is_in_members
    non_member_count = len(non_members)
    member_increments = 2 * member_sums + diagonal
    member_total = _sum_kernel(members, members).sum() - is_in_members * member_increments
    non_member_total = _sum_kernel(non_members, non_members).sum()
    cross_total = _sum_kernel(members, non_members).sum() - is_in_members * non_member_sums
    before = (
        (member_total + member_increments) / (member_count + 1) ** 2
        + non_member_total / non_member_count**2
        - 2 * (cross_total + non_member_sums) / ((member_count + 1) * non_member_count)
    )
    after = (
        member_total / member_count**2
        + (non_member_total + 2 * non_member_sums + diagonal) / (non_member_count + 1) ** 2
        - 2 * (cross_total + member_sums) / (member_count * (non_member_count + 1))
    )
    return np.asarray(before - after)


def _sum_kernel(points: FloatArray, others: FloatArray) -> FloatArray:
    """Return the (points,) sums of the multi-scale Gaussian kernel over `others`."""
    distances = sum(
        np.square(column[:, None] - other_column, dtype=np.float32)
        for column, other_column in zip(points.T, others.T, strict=True)
    )
    sums = np.zeros(len(points))
    for variance in _KERNEL_VARIANCES:
        # The lower limit avoids slow underflow.
        sums += np.exp(np.maximum(distances / np.float32(-2 * variance), -50)).sum(axis=1)
    return sums


def _extract_points(logits: Tensor, labels: Tensor) -> FloatArray:
    probabilities = logits.softmax(dim=1)
    columns = (probabilities.gather(1, labels[:, None]), probabilities.topk(2).values)
    return np.column_stack([column.cpu().numpy() for column in columns])
