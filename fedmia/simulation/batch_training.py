"""Trains trials as one stack of federations, and runs the round attacks on them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import torch
from torch import Tensor

from fedmia.attacks import RoundAttack
from fedmia.attacks.active.protocols import ActiveRun
from fedmia.core.errors import PrivacyError, TrainingError
from fedmia.core.stopwatch import Stopwatch
from fedmia.federation.rounds import run_rounds
from fedmia.federation.shared_layout import create_layout
from fedmia.federation.spec import ClientKey, FederationSpec
from fedmia.federation.transport import Transport
from fedmia.models.mlp import split_named_arrays
from fedmia.models.torch_module import TorchModuleSpec
from fedmia.planning.plan import CellPlan
from fedmia.simulation.checkpoints import CheckpointRecorder
from fedmia.simulation.personal_models import create_shadow_clients, export_local_layers
from fedmia.simulation.round_attacks import RoundAttackRunner
from fedmia.storage.trial_cache import Arrays, TrialArtifacts
from fedmia.training.input_transform import TRANSFORM_STATE
from fedmia.training.module_checks import find_behavior_errors, sample_records
from fedmia.training.trainer import Trainer

ESTIMATE_PREFIX = "estimate_"
SECONDS_KEY = "training_seconds"

TransportFactory = Callable[[Trainer, Sequence[FederationSpec]], Transport]


@dataclass(frozen=True)
class CellTrial:
    """One trial of one cell."""

    cell_plan: CellPlan
    trial: int
    attack_keys: Sequence[str]
    """The key in `TrialArtifacts.auxiliary_arrays` of each of `cell_plan.round_attacks`."""


def train_trials(
    trainer: Trainer, trials: Sequence[CellTrial], create_transport: TransportFactory
) -> list[TrialArtifacts]:
    """Train `trials`, whose cells may differ only in numbers, and return their artifacts.

    If the device runs out of memory, each half of `trials` is trained separately.

    Raises:
        torch.OutOfMemoryError: If a single trial does not fit on the device.
    """
    midpoint = len(trials) // 2
    try:
        return _train_stack(trainer, trials, create_transport)
    except torch.OutOfMemoryError:
        if not midpoint:
            raise
    return [
        *train_trials(trainer, trials[:midpoint], create_transport),
        *train_trials(trainer, trials[midpoint:], create_transport),
    ]


def _train_stack(
    trainer: Trainer, trials: Sequence[CellTrial], create_transport: TransportFactory
) -> list[TrialArtifacts]:
    cell_plan = trials[0].cell_plan
    cell_plans = [item.cell_plan for item in trials]
    federations = _create_federations(trainer, trials)
    transport = create_transport(trainer, federations)
    instances = cell_plan.round_attacks
    runners = []
    if passive_instances := [instance for instance in instances if not instance.attack.active]:
        runners.append(RoundAttackRunner(passive_instances, cell_plans, trainer, transport))
    listener = next(iter(runners), None)
    recorder = CheckpointRecorder(trainer, transport, cell_plans, listener)
    shadow_clients = create_shadow_clients(trainer, cell_plans, federations, listener)
    stopwatch = Stopwatch()
    with stopwatch:
        weights = run_rounds(trainer, transport, shadow_clients or listener, after_round=recorder)
    observation_seconds = sum(
        observer.stopwatch.seconds for observer in (recorder, shadow_clients, *runners) if observer
    )
    _verify_trained_modules(cell_plan, trainer, weights)
    trial_arrays = export_local_layers(transport, shadow_clients)
    _add_transform_weights(trial_arrays, cell_plan, trainer, transport, weights)
    for attack in dict.fromkeys(instance.attack for instance in instances):
        if attack.active:
            transport = create_transport(trainer, federations)
            runners.append(
                _run_active_attack(cast(RoundAttack, attack), cell_plans, trainer, transport)
            )
    for federation_index, (item, arrays) in enumerate(zip(trials, trial_arrays, strict=True)):
        arrays[SECONDS_KEY] = (stopwatch.seconds - observation_seconds) / len(trials)
        arrays |= recorder.create_arrays(federation_index, item.attack_keys)
        for runner in runners:
            for instance, statistics in runner.get_statistics(federation_index).items():
                arrays[item.attack_keys[instances.index(instance)]] = statistics.astype(np.float32)
    shapes = cell_plan.model_spec.shapes
    return [
        TrialArtifacts(split_named_arrays(trial_weights, shapes), arrays)
        for trial_weights, arrays in zip(weights.cpu().numpy(), trial_arrays, strict=True)
    ]


def _create_federations(trainer: Trainer, trials: Sequence[CellTrial]) -> list[FederationSpec]:
    federations = [
        item.cell_plan.create_federation(item.trial, item.cell_plan.game.sample_split(item.trial))
        for item in trials
    ]
    rates = [item.cell_plan.cell.scenario.training.learning_rate for item in trials]
    if set(rates) == {trainer.settings.learning_rate}:
        return federations
    return [
        replace(federation, learning_rate=rate)
        for federation, rate in zip(federations, rates, strict=True)
    ]


def _add_transform_weights(
    trial_arrays: Sequence[Arrays],
    cell_plan: CellPlan,
    trainer: Trainer,
    transport: Transport,
    weights: Tensor,
) -> None:
    """Add, per federation, the clients' input transforms and the attackers' estimates."""
    stack = transport.stack
    if trainer.input_transform:
        for federation_index, arrays in enumerate(trial_arrays):
            keys = [ClientKey(federation_index, client) for client in range(stack.client_count)]
            states = transport.read_client_states(TRANSFORM_STATE, keys)
            arrays[TRANSFORM_STATE] = states.cpu().numpy()
    for variant in cell_plan.cell.defense.attack_variants:
        if estimator := variant.create_estimator(trainer, stack.federations):
            estimator.fit_final(weights)
            for arrays, estimate in zip(trial_arrays, estimator.weights.cpu().numpy(), strict=True):
                arrays[ESTIMATE_PREFIX + variant.name] = estimate


def _run_active_attack(
    attack: RoundAttack, cell_plans: Sequence[CellPlan], trainer: Trainer, transport: Transport
) -> RoundAttackRunner:
    """Train the federations of one cell again under the protocol of `attack`."""
    cell_plan = cell_plans[0]
    instances = [instance for instance in cell_plan.round_attacks if instance.attack == attack]
    runner = RoundAttackRunner(instances, cell_plans, trainer, transport)
    shadow_clients = create_shadow_clients(trainer, cell_plans, transport.stack.federations, runner)
    active_run = ActiveRun(
        trainer,
        transport,
        shadow_clients or runner,
        observer=attack.observer,
        candidate_rows=cell_plan.game.select_candidates(instances[0].scope.candidates),
    )
    attack.run_protocol(active_run)
    if active_run.training_count != 1:
        raise TrainingError(
            f"{attack.kind}.run_protocol must train once, not {active_run.training_count} times"
        )
    return runner


def _verify_trained_modules(cell_plan: CellPlan, trainer: Trainer, weights: Tensor) -> None:
    """A module may start to mix records or to keep state only once it is trained."""
    model_spec = cell_plan.model_spec
    units = cell_plan.cell.defense.privacy_units
    if units and isinstance(model_spec, TorchModuleSpec) and not model_spec.is_stacked:
        records = sample_records(trainer.features)
        layout = create_layout(model_spec, cell_plan.cell.scenario.federation.local_layers)
        for trial_weights in weights.cpu():
            for error in find_behavior_errors(
                model_spec, trial_weights, records, units, layout.local_names
            ):
                raise PrivacyError(f"model.factory: at the trained weights, {error}")
