"""Runs the attacks that evaluate a trial's final model at inputs of their own choice."""

from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from fedmia.attacks.context import AttackContext
from fedmia.attacks.query_views import LabelView, NetworkView, QueryView
from fedmia.core.arrays import FloatArray, IntArray
from fedmia.core.randomness import StreamId, create_rng
from fedmia.planning.attack_instances import AttackInstance
from fedmia.planning.plan import CellPlan
from fedmia.simulation.service import PredictionService
from fedmia.simulation.trial_models import TrialModels
from fedmia.training.frozen_model import FrozenModel


class QueryAttackRun:
    """One run of an attack whose `access` is "labels", "queries" or "network".

    Args:
        cell_plan: The cell.
        trial: The trial number.
        models: The trial's models.
        attack_instance: The attack.
        service: The output defenses that the answers pass through, if any.
    """

    def __init__(
        self,
        cell_plan: CellPlan,
        trial: int,
        models: TrialModels,
        attack_instance: AttackInstance,
        service: PredictionService | None,
    ) -> None:
        game = cell_plan.game
        evaluation_set = game.get_evaluation_set(trial, attack_instance.scope)
        self._cell_plan = cell_plan
        self._trial = trial
        self._models = models
        self._attack = attack_instance.attack
        self._variant = attack_instance.variant
        self._service = service
        # A copy, because torch warns about a read-only array.
        self._row_indices = evaluation_set.row_indices.copy()
        self._client_ids = None
        if self._variant.uses_client_state:
            self._client_ids = evaluation_set.target_client_ids
        self._service_rng = create_rng(game.seed, StreamId.SERVICE, trial, 1)
        self._client_rng = create_rng(game.seed, StreamId.QUERIES, trial, 1)

    def compute_statistics(self) -> FloatArray:
        """Return the result of the attack's `observe`."""
        if self._attack.access == "network":
            return self._observe_networks()
        if self._attack.access == "queries":
            view = QueryView(
                **self._create_record_fields(),
                predict=self._predict_records,
                predict_auxiliary=self._predict_auxiliary,
            )
            return self._attack.observe(view)
        label_view = LabelView(
            **self._create_record_fields(),
            classify=lambda inputs: _select_labels(self._predict_records(inputs)),
            classify_auxiliary=lambda inputs: _select_labels(self._predict_auxiliary(inputs)),
        )
        return self._attack.observe(label_view)

    def _observe_networks(self) -> FloatArray:
        """Attack the global model, or each personal model for the records that target it."""
        models = self._models
        if not models.personal_models or self._client_ids is None:
            return self._observe_network(models.weights)
        statistics = None
        for client_id in np.unique(self._client_ids).tolist():
            client_ids = torch.tensor([client_id], device=models.trainer.device)
            # The attack gets all records, because a client's subset would reveal its group.
            values = self._observe_network(models.personal_models.select_weights(client_ids)[0])
            statistics = np.empty_like(values) if statistics is None else statistics
            statistics[self._client_ids == client_id] = values[self._client_ids == client_id]
        return cast(FloatArray, statistics)

    def _observe_network(self, weights: Tensor) -> FloatArray:
        models = self._models
        fields = self._create_record_fields()
        fields["features"] = models.transform_features(
            fields["features"], self._variant, self._client_ids
        )
        view = NetworkView(
            **fields,
            model=FrozenModel(models.trainer.model_spec, weights),
            transform_auxiliary=lambda features: models.transform_features(
                features, self._variant, self._sample_client_ids(len(features))
            ),
        )
        return self._attack.observe(view)

    def _create_record_fields(self) -> dict[str, Any]:
        """Return the fields of a `RecordView`."""
        trainer = self._models.trainer
        game = self._cell_plan.game
        return {
            "features": trainer.features[self._row_indices],
            "labels": trainer.labels[self._row_indices],
            "class_count": trainer.classes,
            "rng": create_rng(game.seed, StreamId.QUERIES, self._trial),
            "context": AttackContext(
                game, self._row_indices, trainer, self._cell_plan.public_setup
            ),
        }

    def _predict_records(self, inputs: Tensor) -> Tensor:
        return self._answer_queries(inputs, self._client_ids)

    def _predict_auxiliary(self, inputs: Tensor) -> Tensor:
        return self._answer_queries(inputs, self._sample_client_ids(len(inputs)))

    def _sample_client_ids(self, row_count: int) -> IntArray | None:
        """Sample clients uniformly, because the rows' own clients would reveal the groups."""
        if self._client_ids is None:
            return None
        return self._client_rng.integers(self._cell_plan.game.partition.clients, size=row_count)

    def _answer_queries(self, inputs: Tensor, client_ids: IntArray | None) -> Tensor:
        logits = self._models.compute_logits(inputs, self._variant, client_ids)
        return self._service.serve(inputs, logits, self._service_rng) if self._service else logits


def _select_labels(logits: Tensor) -> Tensor:
    return logits.contiguous().argmax(dim=1)
