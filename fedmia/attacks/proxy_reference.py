"""A weaker attacker, whose reference models cannot repeat the true federation."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar, Literal

import numpy as np
from pydantic import Field

from fedmia.attacks.base import Access, Attack, History, PreviousTrial
from fedmia.attacks.context import AttackContext
from fedmia.attacks.query_views import QueryView
from fedmia.core.arrays import BoolArray, FloatArray, IntArray
from fedmia.data.table import Table
from fedmia.game.split import MembershipSplit, Role
from fedmia.models.mlp import ModelSpec

if TYPE_CHECKING:
    from torch import Tensor


class ProxyReference(Attack):
    """An offline reference attack whose reference models the attacker trains itself, on synthetic
    rows or on subpopulations other than the record's."""

    kind: str = "proxy_reference"
    access: ClassVar[Access] = "queries"
    uses_candidate_subset: ClassVar[bool] = True
    rows: Literal["synthetic", "other_groups"] = "synthetic"
    """The references' training rows. A synthetic row samples each column independently from its
    class. "other_groups" calibrates a record on models that saw no row of its group."""
    method: Literal["lira_offline", "rmia", "reference"] = "lira_offline"
    """The attack that calibrates the record's margin against the references."""
    models: int = Field(8, ge=2, le=256, multiple_of=2)
    """The number of reference models. With "other_groups", each record uses half of them."""

    def check_compatibility(
        self, table: Table, model_spec: ModelSpec, group_count: int
    ) -> str | None:
        if self.rows == "other_groups" and group_count < 2:
            return f"with rows='other_groups' requires at least 2 groups, got {group_count}"
        return None

    def observe(self, view: QueryView) -> FloatArray:
        reference_margins = view.context.get_or_compute(
            (self.kind, self.rows, self.models), lambda: self._compute_reference_margins(view)
        )
        margins = view.compute_margins(view.predict(view.features))
        return np.column_stack([margins, reference_margins.numpy()])

    def decide(self, statistics: FloatArray, history: History) -> FloatArray:
        references = History(history.table, history.row_indices, history.seed, self.models, {})
        zeros = np.zeros(len(statistics), dtype=np.int64)
        for margins in statistics[:, 1:].T:
            roles = np.where(np.isnan(margins), Role.UNUSED, Role.HELD_OUT)
            split = MembershipSplit(roles, zeros, zeros, np.zeros(len(roles)), 1)
            references.add(PreviousTrial(np.nan_to_num(margins), split))
        return Attack.from_config(self.method).decide(statistics[:, 0], references)

    def _compute_reference_margins(self, view: QueryView) -> Tensor:
        """Return (records, models) margins, with NaN where a model saw the record's group."""
        import torch

        context = view.context
        rng = context.create_rng()
        seen_masks = np.zeros((self.models, len(view.labels)), dtype=bool)
        if self.rows == "synthetic":
            datasets = (synthesize_rows(context, rng) for _ in range(self.models))
            models = [
                context.train_references(*dataset, [np.arange(context.member_count)], index)[0]
                for index, dataset in enumerate(datasets)
            ]
        else:
            row_masks = self._sample_group_masks(context.groups, rng)
            seen_masks = row_masks[:, context.row_indices]
            row_sets = [
                rng.permutation(np.flatnonzero(mask))[: context.member_count] for mask in row_masks
            ]
            models = context.train_references(
                context.table_features, context.table_labels, row_sets
            )
        margins = [view.compute_margins(model.compute_logits(view.features)) for model in models]
        return torch.from_numpy(np.where(seen_masks, np.nan, margins).T)

    def _sample_group_masks(self, groups: IntArray, rng: np.random.Generator) -> BoolArray:
        """Return (models, table rows) masks. Each pair of models divides the groups in halves.

        The halves must not depend on a trial's member groups, which they would otherwise reveal.
        """
        halves = [rng.permutation(groups.max() + 1) % 2 for _ in range(self.models // 2)]
        return np.stack([half[groups] == side for half in halves for side in (0, 1)])


def synthesize_rows(context: AttackContext, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Return the features and labels of as many synthetic rows as the federation has members.

    Each column of a row is copied from its own random row of the same class (Shokri et al. 2017).
    The indicators of one categorical column stay together.
    """
    table = context.table
    labels = rng.choice(table.labels, context.member_count)
    column_names = [name.partition("=")[0] for name in table.feature_names]
    column_indices = np.unique(column_names, return_inverse=True)[1]
    class_sizes = np.bincount(table.labels)
    class_starts = class_sizes.cumsum() - class_sizes
    ranks = rng.integers(class_sizes[labels, None], size=(len(labels), column_indices.max() + 1))
    source_rows = np.argsort(table.labels, kind="stable")[class_starts[labels, None] + ranks]
    features = np.take_along_axis(table.features, source_rows[:, column_indices], axis=0)
    return context.table_features.new_tensor(features), context.table_labels.new_tensor(labels)
