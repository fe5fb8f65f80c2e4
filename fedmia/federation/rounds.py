"""The round loop of every executor. Federations with equal settings advance in lockstep."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, cast

import numpy as np
import torch
from torch import Tensor

from fedmia.core.arrays import FloatArray, IntArray
from fedmia.core.errors import TrainingError
from fedmia.federation.aggregation import UpdateAccumulator
from fedmia.federation.client import InProcessTransport
from fedmia.federation.discrete_mean import DiscreteMean
from fedmia.federation.noisy_mean import AdaptiveMean, DistributedMean, NoisyMean
from fedmia.federation.scaffold import ServerVariates
from fedmia.federation.server_optimizers import ServerOptimizer
from fedmia.federation.shared_layout import create_layout
from fedmia.federation.spec import ClientKey
from fedmia.federation.stack import FederationStack
from fedmia.federation.strategies import FedProx, Scaffold
from fedmia.federation.transport import Content, Server, Transport
from fedmia.federation.views import RoundViews
from fedmia.models.mlp import ModelSpec
from fedmia.training.trainer import Trainer

_AGGREGATE_NODE_ID = 1
"""The ID of the only node that a strategy sees when it receives the precomputed mean."""


class RoundListener(Protocol):
    """Receives the observers' views after every round."""

    @property
    def needs_each_update(self) -> bool:
        """Whether the listener requires a `ServerView`. Otherwise it receives a `SumView`."""

    def on_round_end(self, round_number: int, views: Sequence[RoundViews]) -> None:
        """Process one round. `views` has one entry per federation."""


def run_rounds(
    trainer: Trainer,
    transport: Transport,
    round_listener: RoundListener | None = None,
    *,
    compute_perturbation: Callable[[Tensor], Tensor] | None = None,
    after_round: Callable[[int, Tensor], None] | None = None,
    noisy_mean: NoisyMean | None = None,
) -> Tensor:
    """Train the federations of `transport` from their initial weights through all rounds.

    Args:
        trainer: Provides the model specification.
        transport: The connection to the clients.
        round_listener: Receives every round's views.
        compute_perturbation: Maps a (size,) global model to the (size,) vector that a malicious
            server adds to it before each round.
        after_round: Called with the round number and the new (federations, size) global weights.
        noisy_mean: An unused result of `create_noisy_mean`, for a caller that reads its state.

    Returns:
        The final (federations, size) weights, on the trainer's device. Here and in the callbacks,
        local layers have their public initial values.

    Raises:
        TrainingError: If a client diverges or the strategy violates the protocol.
        ClientError: If a client fails or does not reply.
    """
    is_batched = isinstance(transport, InProcessTransport) and (
        not transport.stack.settings.strategy.needs_each_update
    )
    runner_class = _BatchedRunner if is_batched else _MessageRunner
    noisy_mean = noisy_mean or create_noisy_mean(transport.stack, trainer.model_spec)
    runner = runner_class(trainer, transport, round_listener, noisy_mean)
    for round_number in transport.stack.federations[0].rounds:
        if compute_perturbation:
            perturbations = torch.stack([*map(compute_perturbation, runner.complete_weights)])
            runner.set_weights(runner.layout.clear_local(runner.weights + perturbations))
        sent_weights = runner.complete_weights
        accumulator = runner.run_round(transport.stack.sample_clients(round_number), round_number)
        if round_listener:
            views = accumulator.create_views(sent_weights, runner.complete_weights)
            round_listener.on_round_end(round_number, views)
        if after_round:
            after_round(round_number, runner.complete_weights)
    return runner.complete_weights


def create_noisy_mean(stack: FederationStack, model_spec: ModelSpec) -> NoisyMean | None:
    """Return the executor of `stack.central` for one training run, or `None` without it."""
    if stack.central is None:
        return None
    mechanism = stack.central.first
    layout = create_layout(model_spec, stack.settings.local_layers)
    if mechanism.discretization:
        return DiscreteMean(stack, layout)
    if mechanism.shares:
        return DistributedMean(stack, layout)
    return (AdaptiveMean if mechanism.adaptive_clip else NoisyMean)(stack, layout)


class _RoundRunner(ABC):
    """Holds the (federations, size) global `weights`, and advances them by one round.

    Local layers are 0 in `weights` and in every reply, so no norm, mean or noise includes them.
    """

    def __init__(
        self,
        trainer: Trainer,
        transport: Transport,
        round_listener: RoundListener | None,
        noisy_mean: NoisyMean | None,
    ) -> None:
        self._transport = transport
        self._stack = transport.stack
        self._settings = transport.stack.settings
        self._round_listener = round_listener
        self._noisy_mean = noisy_mean
        self._model_spec = trainer.model_spec
        self.layout = create_layout(trainer.model_spec, self._settings.local_layers)
        self.weights = self._stack.create_initial_weights(trainer.model_spec)
        self._initial_local_weights = self.layout.select_local(self.weights)
        self.layout.clear_local(self.weights)
        self._stores_updates = (
            bool(round_listener and round_listener.needs_each_update)
            and not self._settings.secure_aggregation
            and not (noisy_mean and noisy_mean.hides_updates)
        )
        self._variates = None
        if isinstance(self._settings.strategy, Scaffold):
            self._variates = ServerVariates(
                self._stack, trainer.model_spec, removes_corrections=self._stores_updates
            )

    @property
    def complete_weights(self) -> Tensor:
        """`weights` with the initial values of the local layers."""
        return self.layout.with_local(self.weights, self._initial_local_weights)

    def set_weights(self, weights: Tensor) -> None:
        self.weights = weights

    @abstractmethod
    def run_round(self, client_indices: IntArray, round_number: int) -> UpdateAccumulator:
        """Train the sampled clients, replace `weights`, and return the round's updates."""

    def _create_accumulator(self, client_indices: IntArray, round_number: int) -> UpdateAccumulator:
        if self._noisy_mean:
            self._noisy_mean.begin_round(self.weights, round_number)
        return UpdateAccumulator(
            self._stack,
            self.weights,
            client_indices,
            noisy_mean=self._noisy_mean,
            variates=self._variates,
            has_listener=self._round_listener is not None,
            store_updates=self._stores_updates,
        )

    def _compute_means(self, accumulator: UpdateAccumulator, round_number: int) -> Tensor:
        means = accumulator.compute_noisy_mean(round_number)
        if self._variates:
            self._variates.end_round(self.weights - means)
        return means


class _BatchedRunner(_RoundRunner):
    """Runs an averaging strategy as tensor operations, without messages."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        strategy = self._settings.strategy
        self._optimizer = ServerOptimizer(strategy, self._model_spec.trained_size)
        self._proximal_mu = strategy.proximal_mu if isinstance(strategy, FedProx) else 0.0

    def run_round(self, client_indices: IntArray, round_number: int) -> UpdateAccumulator:
        accumulator = self._create_accumulator(client_indices, round_number)
        transport = cast(InProcessTransport, self._transport)
        variates = self._variates.values if self._variates else None
        for replies in transport.train(
            client_indices, self.weights, round_number, self._proximal_mu, server_variates=variates
        ):
            accumulator.add_replies(*replies)
        means = self._compute_means(accumulator, round_number)
        self.weights = self._optimizer.compute_next_weights(self.weights, means, round_number)
        return accumulator


class _MessageRunner(_RoundRunner):
    """Drives one instance of the framework's strategy per federation."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._adapter = self._transport.adapter
        self._servers = list(
            map(self._adapter.create_server, self._stack.federations, self.weights.cpu().numpy())
        )

    def set_weights(self, weights: Tensor) -> None:
        super().set_weights(weights)
        for server, server_weights in zip(self._servers, weights.cpu().numpy(), strict=True):
            server.set_weights(server_weights)

    def run_round(self, client_indices: IntArray, round_number: int) -> UpdateAccumulator:
        client_keys = self._stack.to_keys(client_indices)
        if self._stack.central:
            accumulator = self._run_with_mean_reply(client_keys, round_number)
        else:
            accumulator = self._run_with_client_replies(client_keys, round_number)
        self.weights = self._stack_on_device([server.weights for server in self._servers])
        return accumulator

    def _run_with_mean_reply(
        self, client_keys: list[ClientKey], round_number: int
    ) -> UpdateAccumulator:
        """Pass the strategy only the noisy mean."""
        requests = [
            server.open_round(round_number, [_AGGREGATE_NODE_ID])[_AGGREGATE_NODE_ID]
            for server in self._servers
        ]
        client_requests = {key: requests[key.federation_index] for key in client_keys}
        replies = self._exchange(client_requests, round_number)
        accumulator = self._create_accumulator(self._stack.to_indices(client_keys), round_number)
        self._accumulate_replies(replies, accumulator)
        mean_weights = self._compute_means(accumulator, round_number).cpu().numpy()
        for server, weights in zip(self._servers, mean_weights, strict=True):
            reply = self._adapter.create_reply(weights, 1)
            server.close_round(round_number, {_AGGREGATE_NODE_ID: reply})
        return accumulator

    def _run_with_client_replies(
        self, client_keys: list[ClientKey], round_number: int
    ) -> UpdateAccumulator:
        """Pass the strategy one reply per client."""
        sampled_ids: list[list[int]] = [[] for _ in self._servers]
        for federation_index, client_id in client_keys:
            sampled_ids[federation_index].append(client_id)
        requests = {}
        for federation_index, server in enumerate(self._servers):
            client_ids = sampled_ids[federation_index]
            for client_id, request in server.open_round(round_number, client_ids).items():
                requests[ClientKey(federation_index, client_id)] = request
                if self._round_listener and self._settings.runs_user_code:
                    self._require_global_model(request, server)
        replies = self._exchange(requests, round_number)
        accumulator = self._create_accumulator(self._stack.to_indices(replies), round_number)
        # This must precede the strategy, which may clear the replies.
        if self._round_listener or self._variates:
            self._accumulate_replies(replies, accumulator)
            self._compute_means(accumulator, round_number)
        replies_by_server: list[dict[int, Content]] = [{} for _ in self._servers]
        for (federation_index, client_id), reply in replies.items():
            replies_by_server[federation_index][client_id] = reply
        for server, server_replies in zip(self._servers, replies_by_server, strict=True):
            server.close_round(round_number, server_replies)
        return accumulator

    def _exchange(
        self, requests: Mapping[ClientKey, Content], round_number: int
    ) -> dict[ClientKey, Content]:
        if self._variates:
            variates = self._variates.values.cpu().numpy()
            requests = {
                key: self._adapter.add_variate(request, variates[key.federation_index])
                for key, request in requests.items()
            }
        return self._transport.exchange(requests, round_number)

    def _require_global_model(self, request: Content, server: Server) -> None:
        if not np.array_equal(self._adapter.read_weights(request), server.weights, equal_nan=True):
            raise TrainingError(
                "federation.strategy sends a client weights that differ from the global model, "
                "which round attacks do not support. Send the global model in configure_train, or "
                "remove the round attacks."
            )

    def _accumulate_replies(
        self, replies: Mapping[ClientKey, Content], accumulator: UpdateAccumulator
    ) -> None:
        if not replies:
            return
        client_indices = self._stack.to_indices(replies)
        weights = self._stack_on_device([*map(self._adapter.read_weights, replies.values())])
        if self._noisy_mean:
            self._noisy_mean.enforce_clip(client_indices, weights)
        accumulator.add_replies(client_indices, weights)

    def _stack_on_device(self, weights: list[FloatArray]) -> Tensor:
        return torch.from_numpy(np.stack(weights)).to(self._stack.device)
