"""The server of every executor: a Flower strategy, driven one round at a time."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, cast

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp import strategy as flower_strategies
from flwr.serverapp.strategy import Bulyan, FedAvgM, MultiKrum
from flwr.serverapp.strategy.fedopt import FedOpt

from fedmia.core import user_code
from fedmia.core.arrays import FloatArray
from fedmia.core.errors import TrainingError
from fedmia.core.randomness import StreamId, create_rng
from fedmia.federation.flower.global_generators import seed_global_generators
from fedmia.federation.flower.instructions import require_supported_instructions
from fedmia.federation.flower.messages import MessageCodec, ensure_task_identity
from fedmia.federation.spec import FederationSpec
from fedmia.federation.strategies import Custom, Strategy

_MAX_POLL_COUNT = 4


class _SampledNodes:
    """A grid of only the round's sampled clients, so that the strategy selects among those."""

    def __init__(self, node_ids: Sequence[int]) -> None:
        self._node_ids = node_ids
        self._poll_count = 0

    def get_node_ids(self) -> list[int]:
        self._poll_count += 1
        if self._poll_count > _MAX_POLL_COUNT:  # Flower's strategies would poll forever.
            raise TrainingError(
                f"the strategy waits for more than the round's {len(self._node_ids)} clients. "
                f"Decrease its min_train_nodes and min_available_nodes."
            )
        return list(self._node_ids)


def build_strategy(settings: Strategy) -> Any:
    """Instantiate the built-in or custom Flower strategy that `settings` specifies."""
    if isinstance(settings, Custom):
        return user_code.load(settings.path)(**settings.args)
    return getattr(flower_strategies, settings.flower_name)(
        fraction_evaluate=0,
        min_train_nodes=1,
        min_available_nodes=1,
        **settings.model_dump(exclude={"kind"}),
    )


class FlowerServer:
    """A `Server` around a Flower strategy. On every executor, node IDs equal client IDs."""

    def __init__(
        self, federation: FederationSpec, codec: MessageCodec, initial_weights: FloatArray
    ) -> None:
        ensure_task_identity()
        self._federation = federation
        self._codec = codec
        self._requests: dict[int, Message] = {}
        with self._isolate_strategy_call(0):
            self._strategy = build_strategy(federation.settings.strategy)
        self.set_weights(initial_weights)

    def set_weights(self, weights: FloatArray) -> None:
        self.weights = weights
        self._arrays = self._codec.encode_weights(weights)
        if isinstance(self._strategy, FedAvgM):
            # It would otherwise include this change in the next pseudo-gradient.
            self._strategy.current_arrays = self._arrays

    def open_round(self, round_number: int, client_ids: Sequence[int]) -> dict[int, RecordDict]:
        grid = cast(Grid, _SampledNodes(client_ids))
        with self._isolate_strategy_call(2 * round_number - 1):
            requests = list(
                self._strategy.configure_train(round_number, self._arrays, ConfigRecord(), grid)
            )
        self._requests = {request.metadata.dst_node_id: request for request in requests}
        if len(self._requests) < len(requests) or not self._requests.keys() <= set(client_ids):
            # The accountant charges for one training request per client and round.
            node_ids = [request.metadata.dst_node_id for request in requests]
            raise TrainingError(
                f"configure_train may send at most one message to each client of the round, but "
                f"addressed the nodes {node_ids} with the clients {list(client_ids)} available"
            )
        settings = self._federation.settings
        if settings.runs_user_code and not settings.mods:
            for request in requests:
                require_supported_instructions(request.content)
        return {node_id: self._requests[node_id].content for node_id in sorted(self._requests)}

    def close_round(self, round_number: int, replies: Mapping[int, RecordDict]) -> None:
        for reply in replies.values():
            self._normalize_reply(reply)
        state = self._average_state(replies)
        messages = [
            Message(reply, reply_to=self._requests[client_id])
            for client_id, reply in replies.items()
        ]
        with self._isolate_strategy_call(2 * round_number):
            arrays, _ = self._strategy.aggregate_train(round_number, messages)
        if arrays is None:  # Flower would silently continue with the previous model.
            raise TrainingError(
                f"the strategy's aggregate_train returned no model in round {round_number}"
            )
        self.weights = self._codec.decode_weights(arrays)
        self._arrays = arrays
        if state is not None:
            self.weights[self._codec.trained_size :] = state
        has_other_dtype = any(array.dtype != "float32" for array in arrays.values())
        if state is not None or has_other_dtype:  # FedAdam returns float64.
            self.set_weights(self.weights)

    def _normalize_reply(self, reply: RecordDict) -> None:
        if "arrays" not in reply.array_records:
            return
        if self._federation.settings.mods:
            reply["arrays"] = self._codec.sort_arrays(reply.array_records["arrays"])
        if isinstance(self._strategy, MultiKrum | Bulyan):
            # Flower forms ‖x‖² + ‖y‖² − 2⟨x, y⟩, which cancels catastrophically in float32.
            arrays = reply.array_records["arrays"].items()
            reply["arrays"] = ArrayRecord(
                {name: Array(array.numpy().astype(np.float64)) for name, array in arrays}
            )

    def _average_state(self, replies: Mapping[int, RecordDict]) -> FloatArray | None:
        """Return the mean running statistics, or `None` if no server optimizer would alter them."""
        state_offset = self._codec.trained_size
        if state_offset == len(self.weights) or not isinstance(self._strategy, FedAvgM | FedOpt):
            return None
        states = [self._codec.read_weights(reply)[state_offset:] for reply in replies.values()]
        counts = [reply["metrics"]["num-examples"] for reply in replies.values()]
        return np.asarray(np.average(states, axis=0, weights=np.array(counts)))

    @contextmanager
    def _isolate_strategy_call(self, call_index: int) -> Iterator[None]:
        """Disable logging and, for user code, seed the global generators."""
        federation = self._federation
        seed_context: AbstractContextManager[None] = nullcontext()
        if federation.settings.runs_user_code:
            rng = create_rng(federation.seed, StreamId.STRATEGY, federation.trial, call_index)
            seed_context = seed_global_generators(rng)
        with disable_flower_logging(), seed_context:
            yield


@contextmanager
def disable_flower_logging() -> Iterator[None]:
    """Temporarily disable Flower's logger, which writes several lines per round."""
    logger = logging.getLogger("flwr")
    was_disabled = logger.disabled
    logger.disabled = True
    try:
        yield
    finally:
        logger.disabled = was_disabled
