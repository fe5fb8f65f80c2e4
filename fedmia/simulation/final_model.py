"""Exposes a trial's final model to the attacks, and measures its utility."""

import weakref
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch

from fedmia.core.arrays import FloatArray, IntArray
from fedmia.core.errors import TrainingError
from fedmia.core.randomness import StreamId, create_rng
from fedmia.core.user_code import is_user_class
from fedmia.defenses.attack_variants import SERVING_VARIANT, AttackVariant
from fedmia.federation.views import InformedView, ModelView, WeightsView
from fedmia.game.evaluation_set import EvaluationScope, EvaluationSet
from fedmia.game.split import Role
from fedmia.planning.attack_instances import AttackInstance
from fedmia.planning.plan import CellPlan
from fedmia.simulation.query_attacks import QueryAttackRun
from fedmia.simulation.service import PredictionService
from fedmia.simulation.serving_clients import assign_serving_clients
from fedmia.simulation.trial_models import TrialModels
from fedmia.simulation.utility import Utility, measure_split_utility


@dataclass(frozen=True)
class FinalModel:
    """One trial's trained model. It caches the predictions that several attacks share."""

    cell_plan: CellPlan
    trial: int
    models: TrialModels
    table_logits: FloatArray | None
    """The (rows, classes) logits of the whole table, if they are equal for all variants."""
    _views: dict[object, ModelView] = field(default_factory=dict)
    _query_statistics: dict[object, FloatArray] = field(default_factory=dict)

    def compute_attack_statistics(self, attack_instance: AttackInstance) -> FloatArray:
        """Call the attack's `observe` with the view that its observer and access level allow."""
        attack = attack_instance.attack
        variant = attack_instance.variant
        via_service = attack.observer == "service"
        if attack.access in ("labels", "queries", "network"):
            return self._run_query_attack(attack_instance, via_service)
        view = self._get_view(attack_instance.scope, variant, via_service)
        if attack.requires_training_loss:
            member_mask = self._get_evaluation_set(EvaluationScope()).split.roles == Role.MEMBER
            mean_loss = float(self._get_client_view(via_service).losses[member_mask].mean())
            view = InformedView(view.logits, view.labels, mean_loss, task=view.task)
        elif attack.access == "weights":
            evaluation_set = self._get_evaluation_set(attack_instance.scope)
            row_indices = self._get_row_selector(evaluation_set)
            norms = self.models.compute_layer_norms(
                self.models.trainer.features[row_indices],
                self.models.trainer.labels[row_indices],
                variant,
                self._get_client_ids(evaluation_set, variant),
            )
            arrays = [norm.cpu().numpy() for norm in norms]
            view = WeightsView(view.logits, view.labels, *arrays, task=view.task)
        return attack.observe(view)

    def measure_utility(self) -> dict[str, Utility]:
        """Return `measure_split_utility` of the clients' predictions after output defenses."""
        view = self._get_client_view(via_service=True)
        split = self._get_evaluation_set(EvaluationScope()).split
        return measure_split_utility(self.models.trainer.task, view.logits, view.labels, split)

    @cached_property
    def _service(self) -> PredictionService:
        # A weak proxy, because a reference cycle would keep every trial's tensors in memory.
        final_model = weakref.proxy(self)
        return PredictionService(
            self.cell_plan,
            self.models.trainer,
            self.trial,
            lambda: final_model._get_client_view(via_service=False).logits,
        )

    def _get_client_view(self, via_service: bool) -> ModelView:
        """Return the predictions for all rows, each as its client computes it."""
        return self._get_view(EvaluationScope(), self.models.client_variant, via_service)

    def _get_view(
        self, scope: EvaluationScope, variant: AttackVariant, via_service: bool
    ) -> ModelView:
        via_service = via_service and bool(self._service.defenses)
        key = (scope if variant.uses_client_state else scope.candidates, variant, via_service)
        if key not in self._views:
            self._views[key] = self._compute_view(scope, variant, via_service)
        return self._views[key]

    def _compute_view(
        self, scope: EvaluationScope, variant: AttackVariant, via_service: bool
    ) -> ModelView:
        game = self.cell_plan.game
        trainer = self.models.trainer
        evaluation_set = self._get_evaluation_set(scope)
        row_indices = self._get_row_selector(evaluation_set)
        # All attacks get the same output for a record, unless its input depends on the scope.
        if via_service and scope != EvaluationScope() and not variant.uses_client_state:
            full_view = self._get_view(EvaluationScope(), variant, via_service)
            labels = full_view.labels[row_indices]
            return ModelView(full_view.logits[row_indices], labels, task=full_view.task)
        if self.table_logits is None:
            client_ids = self._get_client_ids(evaluation_set, variant)
            outputs = self.models.compute_logits(trainer.features[row_indices], variant, client_ids)
            logits = outputs.cpu().numpy()
        else:
            logits = self.table_logits[row_indices]
        if not np.isfinite(logits).all():
            raise TrainingError(
                f"the model of trial {self.trial} diverged; lower training.learning_rate"
            )
        if via_service:
            rng = create_rng(game.seed, StreamId.SERVICE, self.trial)
            # A copy, because `serve` may modify its argument.
            outputs = torch.tensor(logits, device=trainer.device)
            logits = self._service.serve(trainer.features[row_indices], outputs, rng).cpu().numpy()
        labels = game.population.table.targets[row_indices]
        return ModelView(logits, labels, task=self.models.trainer.task)

    def _run_query_attack(self, attack_instance: AttackInstance, via_service: bool) -> FloatArray:
        """Run an attack once for all observers that receive the same answers."""
        attack = attack_instance.attack
        # A defense that keeps the label still matters if a later one does not.
        changes_answers = via_service and any(
            attack.access != "labels" or not defense.keeps_label
            for defense in self._service.defenses
        )
        # A user's `observe` may read any setting.
        shared_settings = {"observer": "model", "per_class": False}
        key = (
            attack if is_user_class(type(attack)) else attack.model_copy(update=shared_settings),
            attack_instance.scope,
            attack_instance.variant,
            changes_answers,
        )
        if key not in self._query_statistics:
            service = self._service if changes_answers else None
            run = QueryAttackRun(self.cell_plan, self.trial, self.models, attack_instance, service)
            self._query_statistics[key] = run.compute_statistics()
        return self._query_statistics[key]

    def _get_row_selector(self, evaluation_set: EvaluationSet) -> IntArray | slice:
        is_subset = len(evaluation_set.row_indices) < len(self.models.trainer.labels)
        # A copy, because torch warns about a read-only array.
        return evaluation_set.row_indices.copy() if is_subset else slice(None)

    def _get_evaluation_set(self, scope: EvaluationScope) -> EvaluationSet:
        return self.cell_plan.game.get_evaluation_set(self.trial, scope)

    def _get_client_ids(
        self, evaluation_set: EvaluationSet, variant: AttackVariant
    ) -> IntArray | None:
        if variant == SERVING_VARIANT:
            return assign_serving_clients(self.cell_plan.game, self.trial)
        return evaluation_set.target_client_ids if variant.uses_client_state else None
