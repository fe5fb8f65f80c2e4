"""Under personalization: each client's own model, and an attacker's fit of the local layers."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Self, cast

import numpy as np
import torch
from torch import Tensor

from fedmia.core.arrays import IntArray
from fedmia.core.randomness import StreamId
from fedmia.core.stopwatch import Stopwatch
from fedmia.defenses.attack_variants import SERVING_VARIANT
from fedmia.federation.client_state import LOCAL_LAYER_STATE
from fedmia.federation.flower.transports import create_in_process_transport
from fedmia.federation.rounds import RoundListener
from fedmia.federation.shared_layout import create_layout
from fedmia.federation.spec import ClientKey, FederationSpec
from fedmia.federation.strategies import FedAvg
from fedmia.federation.transport import Transport
from fedmia.federation.views import RoundViews, ServerView
from fedmia.planning.plan import CellPlan
from fedmia.storage.trial_cache import Arrays
from fedmia.training.analyzers.dense import create_analyzer
from fedmia.training.client_models import map_by_client, predict_by_client
from fedmia.training.trainer import Trainer

_SHADOW_LAYERS_KEY = "shadow_layers"
_SHADOW_STREAM = (StreamId.PERSONALIZATION, 0)
_FINE_TUNING_STREAM = (StreamId.PERSONALIZATION, 1)


class PersonalModels:
    """One federation's global model with each client's local layers, after any fine-tuning.

    Fine-tuning is repeated on demand, because its result would take one model per client to store.

    Args:
        trainer: The cell's trainer.
        federation: The trial.
        weights: The (size,) global model.
        local_weights: The clients' (clients, local size) local layers, if there are any.

    Attributes:
        variant: The variant under which utility is measured.
    """

    def __init__(
        self,
        trainer: Trainer,
        federation: FederationSpec,
        weights: Tensor,
        local_weights: Tensor | None,
    ) -> None:
        self._trainer = trainer
        self._layout = create_layout(trainer.model_spec, federation.settings.local_layers)
        self.variant = SERVING_VARIANT
        self._weights = weights
        self._local_weights = local_weights
        self._tuned_weights: Tensor | None = None
        if federation.settings.fine_tune_epochs:
            self._tuned_weights = self._fine_tune(federation)

    @classmethod
    def from_transport(
        cls, trainer: Trainer, transport: Transport, federation_index: int, weights: Tensor
    ) -> Self:
        """Return the models that the clients would have if training ended at (size,) `weights`."""
        federation = transport.stack.federations[federation_index]
        return cls(trainer, federation, weights, read_local_layers(transport, federation_index))

    def select_weights(self, client_ids: Tensor) -> Tensor:
        """Return the (models, size) personal models of the (models,) `client_ids`."""
        if self._tuned_weights is not None:
            return self._tuned_weights[client_ids]
        weights = self._weights.repeat(len(client_ids), 1)
        if self._local_weights is not None:
            weights[:, self._layout.local_indices] = self._local_weights[client_ids]
        return weights

    def compute_logits(self, features: Tensor, client_ids: IntArray) -> Tensor:
        """Return the (records, classes) logits of each record under the model of its client."""
        return predict_by_client(
            self._trainer.model_spec, self.select_weights, client_ids, features
        )

    def map_records(
        self, function: Callable[[Tensor, Tensor], Sequence[Tensor]], client_ids: IntArray
    ) -> list[Tensor]:
        """Join the results of `function(weights, record_indices)` of all clients by record."""
        return map_by_client(function, self.select_weights, client_ids, self._trainer.device)

    def compute_layer_norms(
        self, features: Tensor, labels: Tensor, client_ids: IntArray
    ) -> list[Tensor]:
        """Return the analyzer's `compute_layer_norms` of each record under its client's model."""

        def analyze_records(weights: Tensor, indices: Tensor) -> Sequence[Tensor]:
            analyzer = create_analyzer(self._trainer.model_spec, weights)
            return analyzer.compute_layer_norms(features[indices], labels[indices])

        return self.map_records(analyze_records, client_ids)

    def _fine_tune(self, federation: FederationSpec) -> Tensor:
        settings = federation.settings
        # Nothing is sent, so the defenses of an update do not apply. It trains on the members.
        hooks = [
            hook
            for hook in self._trainer.hooks
            if not (hook.overrides_hook("change_update") or hook.overrides_hook("prepare"))
        ]
        trainer = self._trainer.with_hooks(hooks)
        local_federation = _create_local_federation(
            replace(federation, training_stream=_FINE_TUNING_STREAM),
            trainer,
            local_layers=(),
            local_epochs=settings.fine_tune_epochs,
            local_steps=None,
        )
        transport = create_in_process_transport(trainer, [local_federation])
        weights = self.select_weights(torch.arange(len(federation.members), device=trainer.device))
        client_ids = np.flatnonzero(federation.member_counts)
        for stack_ids, tuned_weights in transport.train(
            client_ids, weights, settings.rounds + 1, model_indices=client_ids
        ):
            weights[stack_ids] = tuned_weights
        return weights


class ShadowClients:
    """A `RoundListener` that gives the attackers local layers, which they never receive.

    Per federation, a simulated client trains from each global model on the whole table, regardless
    of membership, and keeps only its local layers. That is post-processing of the global models.

    Args:
        trainer: The cell's trainer.
        federations: The trials.
        step_counts: The number of steps per round of each federation's shadow client.
        listener: Receives each round's views, with the shadow client's local layers.

    Attributes:
        stopwatch: The time of the shadow clients' training, which is the attackers' cost.
    """

    def __init__(
        self,
        trainer: Trainer,
        federations: Sequence[FederationSpec],
        step_counts: Sequence[int],
        listener: RoundListener | None,
    ) -> None:
        self.stopwatch = Stopwatch()
        self._listener = listener
        self._layout = create_layout(trainer.model_spec, federations[0].settings.local_layers)
        self.needs_each_update = bool(listener and listener.needs_each_update)
        members: list[IntArray] = [np.arange(len(trainer.labels))]
        shadow_federations = [
            _create_local_federation(
                FederationSpec(
                    settings=spec.settings,
                    seed=spec.seed,
                    trial=spec.trial,
                    members=members,
                    mechanisms={},
                    learning_rate=spec.learning_rate,
                    probe_step_counts=spec.probe_step_counts,
                    training_stream=_SHADOW_STREAM,
                ),
                trainer,
                local_epochs=None,
                local_steps=step_count,
            )
            for spec, step_count in zip(federations, step_counts, strict=True)
        ]
        self._transport = create_in_process_transport(
            trainer.without_defenses(), shadow_federations
        )
        self._client_indices = np.arange(len(federations))

    @property
    def local_weights(self) -> Tensor:
        """The (federations, local size) current local layers of the shadow clients."""
        return self._transport.states.read_stack(LOCAL_LAYER_STATE, self._client_indices)

    def on_round_end(self, round_number: int, views: Sequence[RoundViews]) -> None:
        # Like a real client, it starts the round with the layers that it had after the last one.
        if self._listener:
            completed_views = list(map(self._complete_views, views, self.local_weights))
            self._listener.on_round_end(round_number, completed_views)
        sent_weights = torch.stack([round_views.participant.sent for round_views in views])
        with self.stopwatch:
            for _ in self._transport.train(self._client_indices, sent_weights, round_number):
                pass

    def _complete_views(self, views: RoundViews, local_weights: Tensor) -> RoundViews:
        layout = self._layout
        sent = layout.with_local(views.participant.sent, local_weights)
        next_model = layout.with_local(views.participant.next_model, local_weights)
        if isinstance(views.server, ServerView):  # Isolation subtracts from a complete model.
            layout.clear_local(views.server.updates)
        return replace(
            views,
            participant=replace(views.participant, sent=sent, next_model=next_model),
            server=replace(cast(Any, views.server), sent=sent),
        )


def create_shadow_clients(
    trainer: Trainer,
    cell_plans: Sequence[CellPlan],
    federations: Sequence[FederationSpec],
    listener: RoundListener | None,
) -> ShadowClients | None:
    """Return shadow clients with the steps of a typical client, if any attack needs them."""
    settings = federations[0].settings
    if not (settings.local_layers and cell_plans[0].attack_instances):
        return None
    step_counts = [
        settings.create_base_mechanism(
            max(1, cell_plan.split_statistics.typical_member_count), trainer.settings.batch_size
        ).steps_per_round
        for cell_plan in cell_plans
    ]
    return ShadowClients(trainer, federations, step_counts, listener)


def export_local_layers(transport: Transport, shadow_clients: ShadowClients | None) -> list[Arrays]:
    """Return, per federation, the arrays that `load_personal_models` reads."""
    trial_arrays: list[Arrays] = [{} for _ in transport.stack.federations]
    for federation_index, arrays in enumerate(trial_arrays):
        if (local_weights := read_local_layers(transport, federation_index)) is not None:
            arrays[LOCAL_LAYER_STATE] = local_weights.cpu().numpy()
    if shadow_clients:
        shadow_weights = shadow_clients.local_weights.cpu().numpy()
        for arrays, local_weights in zip(trial_arrays, shadow_weights, strict=True):
            arrays[_SHADOW_LAYERS_KEY] = local_weights
    return trial_arrays


def load_personal_models(
    cell_plan: CellPlan, trainer: Trainer, trial: int, weights: Tensor, arrays: Arrays
) -> tuple[Tensor, PersonalModels | None]:
    """Restore a trial from its (size,) global `weights` and its stored `arrays`.

    Returns:
        The model of an attacker who has only the shared part, and the clients' own models. Without
        personalization, `weights` and `None`.
    """
    scenario = cell_plan.cell.scenario
    if not scenario.federation.is_personalized:
        return weights, None
    tensors = {
        key: torch.tensor(arrays[key], device=weights.device)
        for key in (LOCAL_LAYER_STATE, _SHADOW_LAYERS_KEY)
        if key in arrays
    }
    federation = cell_plan.create_federation(trial, cell_plan.game.sample_split(trial))
    # The trainer may be that of another cell of the stack.
    if scenario.training.learning_rate != trainer.settings.learning_rate:
        federation = replace(federation, learning_rate=scenario.training.learning_rate)
    models = PersonalModels(trainer, federation, weights, tensors.get(LOCAL_LAYER_STATE))
    if _SHADOW_LAYERS_KEY in tensors:
        layout = create_layout(trainer.model_spec, scenario.federation.local_layers)
        weights = layout.with_local(weights, tensors[_SHADOW_LAYERS_KEY])
    return weights, models


def read_local_layers(transport: Transport, federation_index: int) -> Tensor | None:
    """Return one federation's (clients, local size) local layers, or `None` if it has none."""
    stack = transport.stack
    if not stack.settings.local_layers:
        return None
    keys = [ClientKey(federation_index, client_id) for client_id in range(stack.client_count)]
    return transport.read_client_states(LOCAL_LAYER_STATE, keys)


def _create_local_federation(
    federation: FederationSpec, trainer: Trainer, **changed_settings: object
) -> FederationSpec:
    """Return `federation` without DP and without the corrections of its strategy."""
    settings = federation.settings.model_copy(update={"strategy": FedAvg(), **changed_settings})
    mechanisms = {
        size: settings.create_base_mechanism(size, trainer.settings.batch_size)
        for size in set(federation.member_counts.tolist()) - {0}
    }
    return replace(federation, settings=settings, mechanisms=mechanisms, local=None, central=None)
