"""Passes each round of a batch of trials to the round attacks."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import cast

import numpy as np
import torch
from torch import Tensor

from fedmia.attacks import RoundAttack
from fedmia.attacks.evidence import Candidates, Evidence
from fedmia.attacks.inversion import GradientInversion
from fedmia.attacks.round_attack import ScoreAccumulator
from fedmia.core.arrays import FloatArray
from fedmia.core.stopwatch import Stopwatch
from fedmia.federation.spec import ClientKey
from fedmia.federation.transport import Transport
from fedmia.federation.views import ParticipantView, RoundViews
from fedmia.game.game import Game
from fedmia.planning.attack_instances import AttackInstance
from fedmia.planning.plan import CellPlan
from fedmia.simulation.inversion import InversionRunner
from fedmia.training.analyzers.dense import create_analyzer
from fedmia.training.input_transform import TRANSFORM_STATE, InputTransform, transform_all_rows
from fedmia.training.trainer import Trainer


class RoundAttackRunner:
    """A `RoundListener` that accumulates the statistics of round attacks.

    Args:
        attack_instances: Entries of `CellPlan.round_attacks`.
        cell_plans: The cell of each federation.
        trainer: The trainer of the federations.
        transport: The federations, and the source of client states for the variants that use them.
    """

    def __init__(
        self,
        attack_instances: Sequence[AttackInstance],
        cell_plans: Sequence[CellPlan],
        trainer: Trainer,
        transport: Transport,
    ) -> None:
        self.stopwatch = Stopwatch()
        self._setups = [cell_plan.public_setup for cell_plan in cell_plans]
        self._trainer = trainer
        self._transport = transport
        federations = transport.stack.federations
        self.needs_each_update = any(
            instance.attack.observer == "server" for instance in attack_instances
        )
        inversions = [
            item for item in attack_instances if isinstance(item.attack, GradientInversion)
        ]
        self._inversion_runner = InversionRunner(inversions, cell_plans, trainer, federations)
        attack_instances = [item for item in attack_instances if item not in inversions]

        @cache
        def select_records(game: Game, max_count: int | None) -> tuple[Tensor, Tensor]:
            row_indices = game.select_candidates(max_count)
            return trainer.features[row_indices], trainer.labels[row_indices]

        self._candidates = [
            {
                scope: Candidates(
                    *select_records(cell_plan.game, scope.candidates),
                    cell_plan.game.get_evaluation_set(federation.trial, scope).target_client_ids,
                )
                for scope in dict.fromkeys(instance.scope for instance in attack_instances)
            }
            for cell_plan, federation in zip(cell_plans, federations, strict=True)
        ]
        # Instances that differ only in their attack share one `Evidence` per round.
        self._attack_groups: dict[object, list[AttackInstance]] = defaultdict(list)
        for instance in attack_instances:
            key = (instance.attack.observer, instance.variant, instance.scope)
            self._attack_groups[key].append(instance)
        self._accumulators = [
            {
                instance: self._create_accumulator(instance, candidates[instance.scope])
                for instance in attack_instances
            }
            for candidates in self._candidates
        ]
        self._estimators = {}
        for variant in dict.fromkeys(instance.variant for instance in attack_instances):
            if estimator := variant.create_estimator(trainer, federations):
                self._estimators[variant] = estimator

    def on_round_end(self, round_number: int, views: Sequence[RoundViews]) -> None:
        """Update every attack's accumulator from `views`, which has one entry per federation."""
        with self.stopwatch:
            self._run_attacks(round_number, views)
            self._inversion_runner.on_round_end(round_number, views)

    def _run_attacks(self, round_number: int, views: Sequence[RoundViews]) -> None:
        for estimator in self._estimators.values():
            sent_weights = torch.stack([round_views.participant.sent for round_views in views])
            estimator.fit_round(sent_weights, round_number)
        for federation_index, round_views in enumerate(views):
            for attack_group in self._attack_groups.values():
                is_server = attack_group[0].attack.observer == "server"
                view = round_views.server if is_server else round_views.participant
                client_ids = [] if isinstance(view, ParticipantView) else view.clients
                candidates = self._create_candidates(attack_group[0], federation_index, client_ids)
                gradient_analyzer = create_analyzer(self._trainer.model_spec, view.sent)
                evidence = Evidence(
                    view, gradient_analyzer, candidates, self._setups[federation_index]
                )
                for instance in attack_group:
                    self._accumulators[federation_index][instance].on_round_end(evidence)

    def get_statistics(
        self, federation_index: int, instances: Sequence[AttackInstance] = ()
    ) -> dict[AttackInstance, FloatArray]:
        """Return one federation's statistics so far, for `instances` or else for all attacks."""
        accumulators = self._accumulators[federation_index]
        statistics = {
            instance: accumulators[instance].compute_statistics()
            for instance in instances or accumulators
        }
        return (
            statistics
            if instances
            else statistics | self._inversion_runner.arrays[federation_index]
        )

    def _create_accumulator(
        self, attack_instance: AttackInstance, candidates: Candidates
    ) -> ScoreAccumulator:
        target_client_ids = torch.tensor(candidates.target_client_ids, device=self._trainer.device)
        return cast(RoundAttack, attack_instance.attack).create_accumulator(
            target_client_ids, self._transport.stack.client_count
        )

    def _create_candidates(
        self, attack_instance: AttackInstance, federation_index: int, round_client_ids: list[int]
    ) -> Candidates:
        raw_candidates = self._candidates[federation_index][attack_instance.scope]
        raw_features = raw_candidates.features
        labels = raw_candidates.labels
        target_client_ids = raw_candidates.target_client_ids
        transform = cast(InputTransform, self._trainer.input_transform)
        if estimator := self._estimators.get(attack_instance.variant):
            estimated_weights = estimator.weights[federation_index]
            features = transform_all_rows(transform, estimated_weights, raw_features)
            return Candidates(features, labels, target_client_ids)
        if not attack_instance.variant.uses_client_state:
            return raw_candidates
        client_ids = np.union1d(target_client_ids, np.array(round_client_ids, dtype=np.int64))
        client_keys = [ClientKey(federation_index, client) for client in client_ids.tolist()]
        weights = self._transport.read_client_states(TRANSFORM_STATE, client_keys)
        weights = weights.to(raw_features.device)

        def compute_client_features(client: int) -> Tensor:
            client_weights = weights[int(np.searchsorted(client_ids, client))]
            return transform_all_rows(transform, client_weights, raw_features)

        transform_indices = np.searchsorted(client_ids, target_client_ids)
        features = transform.transform_rows(weights, transform_indices, raw_features)
        return Candidates(features, labels, target_client_ids, compute_client_features)
