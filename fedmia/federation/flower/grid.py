"""A `Transport` over Flower messages: on Flower's runtime, or in this process to run mods."""

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from typing import Protocol

import numpy as np
import torch
from flwr.app import ConfigRecord, Context, Error, Message, MessageType, RecordDict
from torch import Tensor

from fedmia.core.errors import ClientError, TrainingError
from fedmia.federation.flower.adapter import FlowerAdapter
from fedmia.federation.flower.client_app import (
    CLIENT_STATE_KEY,
    INITIALIZE_MESSAGE_TYPE,
    READ_STATE_MESSAGE_TYPE,
    ROUND_KEY,
    TRAINING_ERROR_CODE,
    ClientPayload,
    client_app,
)
from fedmia.federation.flower.messages import ensure_task_identity
from fedmia.federation.spec import ClientKey, FederationSpec
from fedmia.federation.stack import FederationStack
from fedmia.training.trainer import Trainer

JOIN_TIMEOUT_SECONDS = 60.0


class Grid(Protocol):
    """The methods of Flower's `Grid` that fedmia uses."""

    def get_node_ids(self) -> Iterable[int]:
        """Return the IDs of the connected nodes."""

    def send_and_receive(self, messages: Iterable[Message]) -> Iterable[Message]:
        """Deliver `messages` and return the replies, in any order."""


class LocalGrid:
    """A `Grid` that calls the `ClientApp` in this process."""

    def __init__(self, node_count: int) -> None:
        ensure_task_identity()
        self._node_ids = range(node_count)
        self._contexts: dict[int, Context] = defaultdict(
            lambda: Context(1, 1, {}, RecordDict(), {})
        )

    def get_node_ids(self) -> Iterable[int]:
        return self._node_ids

    def send_and_receive(self, messages: Iterable[Message]) -> Iterable[Message]:
        return [self._deliver_message(message) for message in messages]

    def _deliver_message(self, message: Message) -> Message:
        # A strategy's messages share their records, and a mod may modify them.
        try:
            return client_app(deepcopy(message), self._contexts[message.metadata.dst_node_id])
        except Exception as error:
            return Message(Error(0, repr(error)), reply_to=message)


class GridTransport:
    """A `Transport` that assigns each client to a node of `grid` on first use.

    The grid must have one node per client of all `federations`.
    """

    def __init__(self, grid: Grid, trainer: Trainer, federations: Sequence[FederationSpec]) -> None:
        self._grid = grid
        self._trainer = trainer
        self._federations = federations
        self.stack = FederationStack(federations, trainer.device)
        self._unassigned_node_ids = wait_for_nodes(grid, len(federations) * self.stack.client_count)
        self._node_ids: dict[ClientKey, int] = {}
        self.adapter = FlowerAdapter(trainer.model_spec, federations[0].settings)

    def exchange(
        self, requests: Mapping[ClientKey, RecordDict], round_number: int
    ) -> dict[ClientKey, RecordDict]:
        self._initialize_nodes(requests, round_number)
        round_record = ConfigRecord({"round": round_number})
        contents = {
            client_key: RecordDict({**request, ROUND_KEY: round_record})
            for client_key, request in requests.items()
        }
        return self._send_messages(MessageType.TRAIN, contents, round_number)

    def read_client_states(self, name: str, client_keys: Sequence[ClientKey]) -> Tensor:
        self._initialize_nodes(client_keys, None)
        queries = {
            client_key: RecordDict({CLIENT_STATE_KEY: ConfigRecord({"name": name})})
            for client_key in client_keys
        }
        replies = self._send_messages(READ_STATE_MESSAGE_TYPE, queries, None).values()
        states = [reply.array_records[CLIENT_STATE_KEY][name].numpy() for reply in replies]
        return torch.from_numpy(np.stack(states)).to(self._trainer.device)

    def _initialize_nodes(self, client_keys: Iterable[ClientKey], round_number: int | None) -> None:
        """Assign a node to each client that has none, and send it the client's payload."""
        contents = {}
        for client_key in client_keys:
            if client_key not in self._node_ids:
                self._node_ids[client_key] = self._unassigned_node_ids.pop()
                federation = self._federations[client_key.federation_index]
                payload = ClientPayload.from_federation(
                    client_key.client_id, self._trainer, federation
                )
                contents[client_key] = payload.to_content()
        self._send_messages(INITIALIZE_MESSAGE_TYPE, contents, round_number)

    def _send_messages(
        self, message_type: str, contents: Mapping[ClientKey, RecordDict], round_number: int | None
    ) -> dict[ClientKey, RecordDict]:
        """Return the replies in the order of `contents`, or raise for a missing or failed one."""
        messages = [
            Message(content, self._node_ids[client_key], message_type)
            for client_key, content in contents.items()
        ]
        unordered_replies = self._grid.send_and_receive(messages) if messages else ()
        replies = {reply.metadata.src_node_id: reply for reply in unordered_replies}
        # Flower's strategies would silently drop failed replies.
        for client_key in contents:
            federation = self._federations[client_key.federation_index]
            client_label = federation.describe_client(client_key.client_id, round_number)
            reply = replies.get(self._node_ids[client_key])
            if reply is None:
                raise ClientError(f"{client_label} did not reply")
            if reply.has_error() and reply.error.code == TRAINING_ERROR_CODE:
                raise TrainingError(reply.error.reason)
            if reply.has_error():
                cause = _extract_cause(reply.error.reason or "")
                raise ClientError(f"{client_label} failed: {cause}")
        return {client_key: replies[self._node_ids[client_key]].content for client_key in contents}


def wait_for_nodes(grid: Grid, min_node_count: int) -> list[int]:
    """Return the IDs of all connected nodes, once there are at least `min_node_count`.

    Raises:
        ClientError: If fewer nodes are connected after `JOIN_TIMEOUT_SECONDS`.
    """
    deadline = time.monotonic() + JOIN_TIMEOUT_SECONDS
    while True:
        node_ids = list(grid.get_node_ids())
        if len(node_ids) >= min_node_count:
            return node_ids
        if time.monotonic() > deadline:
            raise ClientError(
                f"only {len(node_ids)} of {min_node_count} nodes joined within the timeout of "
                f"{JOIN_TIMEOUT_SECONDS:g} s"
            )
        time.sleep(0.1)


def _extract_cause(reason: str) -> str:
    """Strip the two tracebacks in which Flower's runtime wraps a client's exception."""
    return reason.rpartition("occurred. Message: ")[2].removesuffix("'>").strip()
