"""Rejects the settings that `federation.train`, personalization and SCAFFOLD would not honor."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from fedmia.config.cells import Cell
from fedmia.core import user_code
from fedmia.core.errors import InputError, TrainingError, format_list
from fedmia.federation.shared_layout import create_layout
from fedmia.federation.spec import FederationSpec
from fedmia.federation.strategies import FedProx, Scaffold
from fedmia.models.mlp import ModelSpec
from fedmia.training.hooks import HOOK_NAMES
from fedmia.training.settings import TrainingSettings
from fedmia.training.user_signature import match_parameters

if TYPE_CHECKING:
    from fedmia.training.trainer import Trainer

_ROUND_HOOKS = ("initial_memory", "begin_round", "end_round", "change_update")
"""The hooks that run before and after `federation.train`."""


def find_federation_errors(cell: Cell, min_client_count: int) -> Iterator[str]:
    """Yield an error message per conflict.

    Args:
        cell: The cell.
        min_client_count: The smallest number of clients with members in any trial.

    Raises:
        InputError: If `federation.train` has a signature that cannot be served.
    """
    federation = cell.scenario.federation
    if federation.train:
        parameters = match_parameters(user_code.load(federation.train))
        yield from _find_bypassed_defenses(cell)
        yield from _find_ignored_settings(cell, set(parameters.values()))
    if isinstance(federation.strategy, Scaffold):
        for reason in _find_scaffold_conflicts(cell, min_client_count):
            yield f"federation.strategy: scaffold {reason}"
    for defense in cell.defense.defenses:
        if federation.is_personalized and (defense.front or defense.attack_variants):
            yield (
                f"defenses: {defense.kind} cannot be combined with federation.local_layers or "
                f"fine_tune_epochs, because the attacks vary only one kind of client state"
            )


def count_personal_values(cell: Cell, model_spec: ModelSpec) -> int:
    """Return the number of weights and control variates that are stored per client.

    Raises:
        InputError: If `federation.local_layers` does not fit the model.
    """
    federation = cell.scenario.federation
    layout = create_layout(model_spec, federation.local_layers)
    # The server's attacks keep a second copy of each variate.
    model_count = bool(federation.fine_tune_epochs) + 2 * isinstance(federation.strategy, Scaffold)
    return layout.size - layout.shared_size + model_count * layout.size


def check_training_function(trainer: Trainer, federation: FederationSpec) -> None:
    """Run `federation.train` for one round of the largest client.

    Raises:
        InputError: If it fails, keeps state under client-level DP, or does not train the module.
    """
    from fedmia.federation.flower.transports import create_in_process_transport
    from fedmia.training.device import use_single_core

    client_indices = federation.member_counts.argmax(keepdims=True)
    settings = federation.settings.model_copy(update={"local_layers": ()})
    plain_federation = replace(federation, settings=settings, local=None, central=None)
    # The guarded run comes first, because the function may store data only in its first call.
    for spec in [plain_federation] if federation.sends_counts else [federation, plain_federation]:
        transport = create_in_process_transport(trainer.without_defenses(), [spec])
        sent_weights = transport.stack.create_initial_weights(trainer.model_spec)
        try:
            with use_single_core():
                [(_, weights)] = transport.train(client_indices, sent_weights, 1)
        except TrainingError as error:
            message = str(error)
            prefix = "" if message.startswith("federation.train") else "federation.train: "
            raise InputError(prefix + message) from None
    if trainer.settings.learning_rate and np.array_equal(weights, sent_weights):
        raise InputError(
            "federation.train: the module's weights are unchanged after a round. Train the module "
            "that is passed, in place; the return value is ignored."
        )


def _find_bypassed_defenses(cell: Cell) -> Iterator[str]:
    for defense in cell.defense.defenses:
        hook_names = [
            name for name in HOOK_NAMES if name not in _ROUND_HOOKS and defense.overrides_hook(name)
        ]
        if defense.stage == "step":
            yield (
                f"defenses: federation.train would bypass the per-record clipping and noise of "
                f'{defense.kind}; use unit = "client", central_dp or distributed_dp'
            )
        elif hook_names or defense.front:
            yield (
                f"defenses: federation.train would bypass {defense.kind}, which acts within local "
                f"training ({format_list(hook_names or ['front'])}); implement it in your function"
            )


def _find_ignored_settings(cell: Cell, passed_values: set[str]) -> Iterator[str]:
    federation = cell.scenario.federation
    training = cell.scenario.training
    defaults = TrainingSettings()
    is_scaffold = isinstance(federation.strategy, Scaffold)
    if training.optimizer != defaults.optimizer and not is_scaffold:
        yield (
            "training.optimizer: has no effect with federation.train, which creates its own "
            "optimizer. Remove it, and set training.learning_rate."
        )
    is_proximal = isinstance(federation.strategy, FedProx) and federation.strategy.proximal_mu > 0
    has_rate = (
        training.learning_rate != TrainingSettings(optimizer=training.optimizer).learning_rate
    )
    for is_set, key, value, parameter in (
        (has_rate, "training.learning_rate", "learning_rate", "lr"),
        ((federation.local_epochs or 1) > 1, "federation.local_epochs", "epochs", "epochs"),
        (federation.fine_tune_epochs > 1, "federation.fine_tune_epochs", "epochs", "epochs"),
        (is_proximal, "federation.strategy.proximal_mu", "proximal_mu", "proximal_mu"),
    ):
        if is_set and value not in passed_values:
            yield f"{key}: has no effect, because federation.train has no parameter '{parameter}'"


def _find_scaffold_conflicts(cell: Cell, min_client_count: int) -> Iterator[str]:
    federation = cell.scenario.federation
    aggregate_defense = cell.defense.get_stage_defense("aggregate")
    if federation.train:
        yield "corrects every local step, which federation.train would bypass"
    elif cell.scenario.training.optimizer != "sgd":
        yield f"requires training.optimizer='sgd', got '{cell.scenario.training.optimizer}'"
    if federation.mods:
        yield "derives the control variates from the replies, which federation.mods could change"
    hides_counts = federation.secure_aggregation or "client" in cell.defense.privacy_units
    if federation.local_epochs and hides_counts:
        yield (
            "needs each client's step count, which secure aggregation and client-level DP hide. "
            "Set federation.local_steps instead of local_epochs."
        )
    if aggregate_defense and getattr(aggregate_defense, "clip", None) == "adaptive":
        yield "requires a fixed clip, which the clients apply before they update their variates"
    if aggregate_defense and min_client_count < (federation.clients or 0):
        yield (
            f"under {aggregate_defense.kind} requires members at all {federation.clients} clients, "
            f"got {min_client_count} such clients in some trials"
        )
