"""Attacks on models of text: on the weights of hashed words, and on an encoder's embeddings."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar, cast

import numpy as np
from pydantic import Field

from fedmia.attacks.base import Access, Attack
from fedmia.attacks.evidence import Evidence
from fedmia.attacks.round_attack import RoundAttack, ScoreAccumulator
from fedmia.core.arrays import FloatArray
from fedmia.data.table import Table
from fedmia.federation.views import ServerView
from fedmia.models.mlp import MlpSpec, ModelSpec
from fedmia.models.pretrained import PretrainedSpec
from fedmia.privacy.observers import Observer
from fedmia.tasks.base import ALL_TASKS, LABELED_TASKS, TaskName

if TYPE_CHECKING:
    from torch import Tensor

    from fedmia.attacks.query_views import NetworkView


class GradientSupport(RoundAttack):
    """The share of the record's words whose weights its client changed in any round, weighted by
    their rarity (a reconstruction of Melis et al. 2019)."""

    kind: str = "gradient_support"
    tasks: ClassVar[tuple[TaskName, ...]] = LABELED_TASKS

    def check_compatibility(
        self, table: Table, model_spec: ModelSpec, group_count: int
    ) -> str | None:
        if table.word_feature_count and isinstance(model_spec, MlpSpec):
            return None
        return "requires hashed words: set data.text, with model.kind = 'mlp'"

    def create_accumulator(self, target_client_ids: Tensor, client_count: int) -> ScoreAccumulator:
        return _SupportAccumulator(len(target_client_ids))


class _SupportAccumulator:
    """Marks each non-zero feature of each record once its target update has changed it."""

    def __init__(self, record_count: int) -> None:
        self._record_count = record_count
        self._entries: tuple[Tensor, ...] = ()

    def on_round_end(self, evidence: Evidence) -> None:
        if not self._entries:
            self._entries = evidence.features.nonzero(as_tuple=True)
            self._is_changed = self._entries[0] < 0
        if evidence.has_information:
            records, features = self._entries
            has_own_update = isinstance(evidence.view, ServerView)
            update_indices = evidence.target_indices[records] * has_own_update
            is_changed = evidence.changed_feature_mask[update_indices, features]
            self._is_changed |= is_changed & evidence.participation_mask[records]

    def compute_statistics(self) -> FloatArray:
        records, features = (indices.cpu().numpy() for indices in self._entries)
        # The inverse document frequency among the candidates, which ignore membership.
        rarities = np.log((1 + self._record_count) / np.bincount(features)[features])
        changed_rarities = rarities * self._is_changed.cpu().numpy()
        totals = np.bincount(records, rarities, self._record_count)
        changed_totals = np.bincount(records, changed_rarities, self._record_count)
        return np.asarray(changed_totals / np.where(totals > 0, totals, 1))


class EmbeddingSimilarity(Attack):
    """A high mean cosine between the embeddings of a text's nearby tokens (after Song and
    Raghunathan 2020)."""

    kind: str = "embedding_similarity"
    tasks: ClassVar[tuple[TaskName, ...]] = ALL_TASKS
    access: ClassVar[Access] = "network"
    observers: ClassVar[tuple[Observer, ...]] = ("model", "participant", "server")
    uses_candidate_subset: ClassVar[bool] = True
    window: int = Field(3, ge=1)
    """The largest distance between the two tokens of a pair."""

    def check_compatibility(
        self, table: Table, model_spec: ModelSpec, group_count: int
    ) -> str | None:
        if isinstance(model_spec, PretrainedSpec) and model_spec.has_text_input:
            return None
        return "requires a pretrained text model with model.trainable = 'lora' or 'all'"

    def observe(self, view: NetworkView) -> FloatArray:
        from fedmia.training.analyzers.pretrained import PretrainedGradientAnalyzer

        model_spec = cast(PretrainedSpec, view.model.model_spec)
        analyzer = PretrainedGradientAnalyzer(model_spec, view.model.weights)
        return analyzer.compute_token_similarities(view.features, self.window).cpu().numpy()
