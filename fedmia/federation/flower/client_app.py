"""Flower's `ClientApp`. A node runs one client at a time and stores its state in the `Context`."""

import pickle
from dataclasses import dataclass, replace
from typing import Self, cast

import numpy as np
import torch
from flwr.app import (
    Array,
    ArrayRecord,
    ConfigRecord,
    Context,
    Error,
    Message,
    MessageType,
    RecordDict,
)
from flwr.clientapp import ClientApp

from fedmia.core import user_code
from fedmia.core.arrays import IntArray
from fedmia.core.errors import TrainingError
from fedmia.core.randomness import StreamId, create_rng
from fedmia.core.state_guard import StateGuard
from fedmia.federation.flower.global_generators import seed_global_generators
from fedmia.federation.flower.instructions import (
    InstructionKey,
    list_instructions,
    require_consumed,
    track_reads,
)
from fedmia.federation.flower.messages import ensure_task_identity
from fedmia.federation.flower.server import disable_flower_logging
from fedmia.federation.flower.transports import create_in_process_transport
from fedmia.federation.spec import ClientKey, FederationSpec
from fedmia.training.device import choose_device, use_reproducible_kernels, use_single_core
from fedmia.training.trainer import Trainer

_PAYLOAD_KEY = "fedmia.payload"
ROUND_KEY = "fedmia.round"
CLIENT_STATE_KEY = "fedmia.client-state"

_INITIALIZE_ACTION = "initialize"
_READ_STATE_ACTION = "read_state"
INITIALIZE_MESSAGE_TYPE = f"{MessageType.QUERY}.{_INITIALIZE_ACTION}"
READ_STATE_MESSAGE_TYPE = f"{MessageType.QUERY}.{_READ_STATE_ACTION}"

TRAINING_ERROR_CODE = 100
"""The reply code of a `TrainingError`, such as divergence, which fails only its cell."""
_CLIENT_ERROR_CODE = 101

client_app = ClientApp()


@dataclass(frozen=True)
class ClientPayload:
    """The data that a node needs to run one client. It contains no other client's rows."""

    client_id: int
    trainer: Trainer
    """A trainer on the CPU whose table has only this client's members and reserve."""
    federation: FederationSpec
    """The federation, with row indices into that reduced table."""
    device_type: str

    @classmethod
    def from_federation(cls, client_id: int, trainer: Trainer, federation: FederationSpec) -> Self:
        """Extract one client's rows from `trainer` and re-index `federation` accordingly."""
        member_indices = federation.members[client_id]
        reserve_indices = federation.reserves.get(client_id, np.arange(0))
        members: list[IntArray] = [np.arange(0)] * len(federation.members)
        members[client_id] = np.arange(len(member_indices))
        reserves = {client_id: len(member_indices) + np.arange(len(reserve_indices))}
        row_indices = np.append(member_indices, reserve_indices)
        return cls(
            client_id,
            trainer.to_device(torch.device("cpu"), row_indices),
            replace(federation, members=members, reserves=reserves),
            trainer.device.type,
        )

    def to_content(self) -> RecordDict:
        """Serialize the payload as the content of an `INITIALIZE_MESSAGE_TYPE` message."""
        return RecordDict({_PAYLOAD_KEY: ConfigRecord({"pickle": pickle.dumps(self)})})


class _Node:
    """One client, restored from the node's `Context.state` for one message."""

    def __init__(self, node_state: RecordDict) -> None:
        serialized_payload = cast(bytes, node_state.config_records[_PAYLOAD_KEY]["pickle"])
        self.payload: ClientPayload = pickle.loads(serialized_payload)
        self._node_state = node_state
        self._client_key = ClientKey(0, self.payload.client_id)
        trainer = self.payload.trainer.to_device(choose_device(self.payload.device_type))
        self._transport = create_in_process_transport(trainer, [self.payload.federation])
        arrays = node_state.array_records.get(CLIENT_STATE_KEY, ArrayRecord()).items()
        self._transport.states.import_client(
            self.payload.client_id,
            {name: torch.tensor(array.numpy(), device=trainer.device) for name, array in arrays},
        )

    def train_round(self, request: RecordDict, round_number: int) -> RecordDict:
        with use_single_core(), use_reproducible_kernels(self._transport.stack.device, strict=True):
            replies = self._transport.exchange({self._client_key: request}, round_number)
        client_state = self._transport.states.export_client(self.payload.client_id)
        self._node_state[CLIENT_STATE_KEY] = ArrayRecord(
            {name: Array(tensor.cpu().numpy()) for name, tensor in client_state.items()}
        )
        return cast(RecordDict, replies[self._client_key])

    def read_state(self, name: str) -> ArrayRecord:
        [state] = self._transport.read_client_states(name, [self._client_key])
        return ArrayRecord({name: Array(state.cpu().numpy())})


@client_app.query(_INITIALIZE_ACTION)
def _handle_initialize(message: Message, context: Context) -> Message:
    """Assign a client to this node and discard the previous client's state."""
    context.state = RecordDict({_PAYLOAD_KEY: message.content[_PAYLOAD_KEY]})
    return Message(RecordDict(), reply_to=message)


@client_app.query(_READ_STATE_ACTION)
def _handle_read_state(message: Message, context: Context) -> Message:
    """Return one client state to the simulator. No mod or observer receives the reply."""
    name = str(message.content.config_records[CLIENT_STATE_KEY]["name"])
    state = _Node(context.state).read_state(name)
    return Message(RecordDict({CLIENT_STATE_KEY: state}), reply_to=message)


@client_app.train()
def _handle_train(message: Message, context: Context) -> Message:
    node = _Node(context.state)
    request = message.content
    round_number = cast(int, request.config_records[ROUND_KEY]["round"])
    del request[ROUND_KEY]
    try:
        if node.payload.federation.settings.mods:
            return Message(_train_with_mods(node, request, round_number, context), reply_to=message)
        return Message(node.train_round(request, round_number), reply_to=message)
    except TrainingError as error:
        return Message(Error(TRAINING_ERROR_CODE, str(error)), reply_to=message)
    except Exception as error:  # Flower's runtime would omit the file and line.
        reason = user_code.describe_exception(error)
        return Message(Error(_CLIENT_ERROR_CODE, reason), reply_to=message)


def _train_with_mods(
    node: _Node, request: RecordDict, round_number: int, context: Context
) -> RecordDict:
    """Run the mods around one round of training, in a separate `Context`.

    That context has the same node and partition IDs on every executor, and none of fedmia's state.
    """
    client_id = node.payload.client_id
    federation = node.payload.federation
    mods = [user_code.load(reference) for reference in federation.settings.mods]
    app = ClientApp(mods=mods)
    # Under central DP a mod reads updates without noise, and must not pass one to another client.
    guard = StateGuard(mods if federation.central else [])
    has_trained = False
    received_keys: list[InstructionKey] = []
    read_keys = track_reads(request)

    @app.train()
    def train_once(message: Message, context: Context) -> Message:
        nonlocal has_trained
        if has_trained:  # The accountant charges for one call per round.
            raise TrainingError(
                "federation.mods: a client may train only once per round, but a mod called "
                "call_next again. Call it once per message."
            )
        has_trained = True
        received_keys.extend(list_instructions(message.content))
        return Message(node.train_round(message.content, round_number), reply_to=message)

    mod_keys = [key for key in context.state if key not in (_PAYLOAD_KEY, CLIENT_STATE_KEY)]
    mod_state = RecordDict({key: context.state.pop(key) for key in mod_keys})
    node_config = {"partition-id": client_id, "num-partitions": len(federation.members)}
    mod_context = Context(context.run_id, client_id, dict(node_config), mod_state, {})
    stream_index = (round_number - 1) * len(federation.members) + client_id
    rng = create_rng(federation.seed, StreamId.MOD, federation.trial, stream_index)
    ensure_task_identity()
    with disable_flower_logging(), seed_global_generators(rng):
        reply = app(Message(request, client_id, MessageType.TRAIN), mod_context)
    guard.require_unchanged()
    require_consumed(received_keys, read_keys)
    context.state.update(mod_context.state)
    if reply.has_error():
        raise RuntimeError(reply.error.reason)
    return reply.content
