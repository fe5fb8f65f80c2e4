"""The training protocols of active attackers."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from fedmia.core.arrays import FloatArray, IntArray
from fedmia.core.errors import TrainingError
from fedmia.federation.client_state import LOCAL_LAYER_STATE
from fedmia.federation.rounds import RoundListener, run_rounds
from fedmia.federation.shared_layout import create_layout
from fedmia.federation.spec import ClientKey
from fedmia.federation.transport import Content, Transport
from fedmia.federation.views import ParticipantView, RoundViews, ServerView
from fedmia.game.evaluation_set import PARTICIPANT
from fedmia.privacy.observers import Observer
from fedmia.training.trainer import Trainer


class MaliciousClientTransport:
    """A `Transport` in which the participant adds a perturbation to its reply.

    The perturbation is multiplied by the number of clients per round, to compensate for averaging.
    """

    def __init__(
        self,
        transport: Transport,
        trainer: Trainer,
        compute_perturbation: Callable[[Tensor], Tensor],
    ) -> None:
        self._transport = transport
        self._compute_perturbation = compute_perturbation
        self._device = trainer.device
        self._scale = transport.stack.settings.round_size
        self._layout = create_layout(trainer.model_spec, transport.stack.settings.local_layers)
        self.stack = transport.stack
        self.adapter = transport.adapter

    def read_client_states(self, name: str, client_keys: Sequence[ClientKey]) -> Tensor:
        return self._transport.read_client_states(name, client_keys)

    def exchange(
        self, requests: Mapping[ClientKey, Content], round_number: int
    ) -> dict[ClientKey, Content]:
        replies = self._transport.exchange(requests, round_number)
        for client_key, reply in replies.items():
            if client_key.client_id == PARTICIPANT:
                sent_weights = torch.from_numpy(self.adapter.read_weights(requests[client_key]))
                sent_weights = sent_weights.to(self._device)
                if self._layout.has_local_layers:
                    [local_weights] = self.read_client_states(LOCAL_LAYER_STATE, [client_key])
                    sent_weights = self._layout.with_local(
                        sent_weights, local_weights.to(self._device)
                    )
                perturbation = self._compute_perturbation(sent_weights)
                scaled_perturbation = self._scale * perturbation.cpu().numpy()
                weights = self.adapter.read_weights(reply) + scaled_perturbation
                replies[client_key] = self.adapter.replace_weights(reply, weights)
        return replies


class ActiveRun:
    """The training run of one active attack, as passed to `RoundAttack.run_protocol`.

    It starts from the same initial weights and members as the honest run. Other attacks and the
    reported accuracies use the honest run. `run_protocol` must call exactly one `train_*` method,
    once, and `score_round` then receives every round. `size` in a shape is the number of weights.

    Attributes:
        training_count: The number of `train_*` calls so far. The cell fails unless it is 1 when
            `run_protocol` returns.

    Example:
        ```python
        from typing import ClassVar

        import fedmia


        class SignAscent(fedmia.RoundAttack):
            kind: str = "sign_ascent"
            active: ClassVar[bool] = True
            step: float = 0.001

            def run_protocol(self, run):
                run.train_with_perturbation(
                    lambda weights: self.step * run.compute_candidate_gradient(weights).sign()
                )

            def score_round(self, evidence):
                return evidence.losses_before - evidence.losses_after


        attacks = [{"kind": "sign_ascent", "observer": "server"}]
        results = fedmia.run(fedmia.Scenario(data={"name": "digits"}, attacks=attacks, trials=3))
        ```
    """

    def __init__(
        self,
        trainer: Trainer,
        transport: Transport,
        round_listener: RoundListener,
        *,
        observer: Observer,
        candidate_rows: IntArray,
    ) -> None:
        self._trainer = trainer
        self._transport = transport
        self._round_listener = round_listener
        self._observer = observer
        self._candidate_trainer = trainer.to_device(trainer.device, candidate_rows)
        self.training_count = 0

    def compute_candidate_gradient(self, weights: Tensor) -> Tensor:
        """Compute the gradient of the total loss of all scored records, members or not.

        Args:
            weights: (size,) flat weights on the training device.

        Returns:
            The (size,) gradient. It is a sum, so its norm grows with the number of records.
        """
        return self._candidate_trainer.compute_gradient_sum(weights)

    def train_with_perturbation(self, compute_perturbation: Callable[[Tensor], Tensor]) -> None:
        """Run all rounds while the attacker perturbs the global model.

        The server adds the perturbation before each round, so `view.sent` includes it. The
        participant adds it to its reply in each round in which it is sampled, multiplied by the
        number of clients per round to compensate for averaging.

        Args:
            compute_perturbation: Maps the (size,) global weights to the (size,) perturbation, on
                the same device. Calls for several trials are interleaved, so it must not store
                state. It must not modify its argument.
        """
        self.training_count += 1
        transport = self._transport
        is_server = self._observer == "server"
        if not is_server:
            transport = MaliciousClientTransport(transport, self._trainer, compute_perturbation)
        run_rounds(
            self._trainer,
            transport,
            self._round_listener,
            compute_perturbation=compute_perturbation if is_server else None,
        )

    def train_in_isolation(self) -> None:
        """Run all rounds while the server sends each client that client's previous model.

        No models are aggregated. In every round's `ServerView`, `sent` is the initial model and
        `updates` are cumulative, so `evidence.losses_after` is the loss on the target client's
        current model, and `evidence.losses_before` the loss on the initial model.

        Raises:
            TrainingError: If the observer is not "server", or under secure aggregation.
        """
        self.training_count += 1
        secure_aggregation = self._transport.stack.settings.secure_aggregation
        if self._observer != "server" or secure_aggregation:
            raise TrainingError(
                f"train_in_isolation requires observer='server' without secure aggregation, got "
                f"observer='{self._observer}' and "
                f"federation.secure_aggregation={str(secure_aggregation).lower()}"
            )
        _run_isolated_rounds(self._trainer, self._transport, self._round_listener)


def _run_isolated_rounds(
    trainer: Trainer,
    transport: Transport,
    round_listener: RoundListener,
) -> None:
    """Isolate all clients in one run, which is possible because they do not interact."""
    adapter = transport.adapter
    federations = transport.stack.federations
    initial_tensors = transport.stack.create_initial_weights(trainer.model_spec)
    initial_arrays = initial_tensors.cpu().numpy()
    client_weights: dict[ClientKey, FloatArray] = {}
    servers = [
        adapter.create_server(federation, weights)
        for federation, weights in zip(federations, initial_arrays, strict=True)
    ]
    for round_number in federations[0].rounds:
        requests: dict[ClientKey, Content] = {}
        client_ids_by_federation = []
        for federation_index, server in enumerate(servers):
            sampled_ids = federations[federation_index].sample_participants(round_number).tolist()
            # The clients still receive the strategy's configuration, such as FedProx's μ.
            strategy_requests = server.open_round(round_number, sampled_ids) if sampled_ids else {}
            client_ids_by_federation.append(list(strategy_requests))
            for client_id, request in strategy_requests.items():
                client_key = ClientKey(federation_index, client_id)
                weights = client_weights.get(client_key, initial_arrays[federation_index])
                requests[client_key] = adapter.replace_weights(request, weights)
        for client_key, reply in transport.exchange(requests, round_number).items():
            client_weights[client_key] = adapter.read_weights(reply)
        views = []
        for federation_index, client_ids in enumerate(client_ids_by_federation):
            models = [
                client_weights[ClientKey(federation_index, client_id)] for client_id in client_ids
            ]
            views.append(
                _create_isolated_views(initial_tensors[federation_index], client_ids, models)
            )
        round_listener.on_round_end(round_number, views)


def _create_isolated_views(
    initial_weights: Tensor, client_ids: list[int], client_models: list[FloatArray]
) -> RoundViews:
    """Express the clients' models as updates of `initial_weights`."""
    models = torch.from_numpy(np.array(client_models, dtype=np.float32)).to(initial_weights.device)
    updates = initial_weights - models.view(len(client_ids), len(initial_weights))
    return RoundViews(
        ParticipantView(initial_weights, initial_weights, 0 * initial_weights),
        ServerView(initial_weights, client_ids, updates, None),
    )
