"""The interfaces through which the round loop reaches a strategy and the clients."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from torch import Tensor

from fedmia.core.arrays import FloatArray
from fedmia.federation.spec import ClientKey, FederationSpec
from fedmia.federation.stack import FederationStack

type Content = Any
"""A request or a reply in the framework's native type. Only a `FrameworkAdapter` reads it."""


class Server(Protocol):
    """One federation's strategy, driven one round at a time."""

    weights: FloatArray
    """The current global model."""

    def set_weights(self, weights: FloatArray) -> None:
        """Replace the global model without calling the strategy's aggregation."""

    def open_round(self, round_number: int, client_ids: Sequence[int]) -> dict[int, Content]:
        """Return the request for each of `client_ids` that the strategy selects."""

    def close_round(self, round_number: int, replies: Mapping[int, Content]) -> None:
        """Aggregate `replies` into the next global model."""


class FrameworkAdapter(Protocol):
    """Converts between flat weights and a federated-learning framework's messages."""

    def create_server(self, federation: FederationSpec, initial_weights: FloatArray) -> Server:
        """Instantiate the federation's strategy."""

    def read_weights(self, content: Content) -> FloatArray:
        """Return the flat weights in a request or a reply, with 0 for the local layers."""

    def read_proximal_mu(self, request: Content) -> float:
        """Return FedProx's μ, or 0."""

    def read_variate(self, request: Content) -> FloatArray | None:
        """Return the server's control variate of SCAFFOLD, if the request has one."""

    def add_variate(self, request: Content, variate: FloatArray) -> Content:
        """Return a copy of `request` that also contains the server's control variate."""

    def replace_weights(self, content: Content, weights: FloatArray) -> Content:
        """Return a copy of a request or a reply that contains `weights`."""

    def create_reply(self, weights: FloatArray, reported_count: int) -> Content:
        """Return a client's complete reply: its weights and its aggregation weight."""


class Transport(Protocol):
    """The server's connection to its clients."""

    @property
    def stack(self) -> FederationStack:
        """The federations whose clients it reaches."""

    @property
    def adapter(self) -> FrameworkAdapter:
        """The format of the requests and replies."""

    def exchange(
        self, requests: Mapping[ClientKey, Content], round_number: int
    ) -> dict[ClientKey, Content]:
        """Return a valid reply to every request, in their order, so that sums are reproducible."""

    def read_client_states(self, name: str, client_keys: Sequence[ClientKey]) -> Tensor:
        """Return a (clients, size) state. Only the simulator calls this; no observer sees it."""
