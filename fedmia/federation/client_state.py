"""State that clients retain between rounds and never send to the server."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from fedmia.core.arrays import BoolArray, FloatArray, IntArray
from fedmia.core.randomness import StreamId, create_rng
from fedmia.federation.shared_layout import create_layout
from fedmia.federation.spec import ClientKey
from fedmia.federation.stack import FederationStack
from fedmia.federation.strategies import Scaffold
from fedmia.training.hooks import SubstituteDataset
from fedmia.training.input_transform import TRANSFORM_STATE
from fedmia.training.job_stack import RaggedRows
from fedmia.training.trainer import MEMORY_STATE, Trainer

LOCAL_LAYER_STATE = "local_layers"
"""The name of the client state that holds the weights of `federation.local_layers`."""
VARIATE_STATE = "control_variate"
"""The name of the client state of SCAFFOLD."""

type _Initializer = Callable[[ClientKey], FloatArray]


class _RowBuffer:
    """The rows of all clients in one tensor, which grows only as clients first train."""

    def __init__(self, client_count: int) -> None:
        self.values = torch.empty(0)
        self.offsets = np.zeros(client_count, dtype=np.int64)
        self.counts = np.zeros(client_count, dtype=np.int64)
        self._row_count = 0

    def append(self, client_indices: IntArray, tensors: Sequence[Tensor]) -> None:
        counts = np.array([len(tensor) for tensor in tensors])
        start = self._row_count
        self._row_count += int(counts.sum())
        if self._row_count > len(self.values):
            capacity = max(self._row_count, 3 * len(self.values) // 2)
            values = tensors[0].new_empty(capacity, *tensors[0].shape[1:])
            if start:
                values[:start] = self.values[:start]
            self.values = values
        self.values[start : self._row_count] = torch.cat(list(tensors))
        self.offsets[client_indices] = start + counts.cumsum() - counts
        self.counts[client_indices] = counts


class ClientStateStore:
    """Named tensors per client index. A declared state is initialized when it is first read."""

    def __init__(self, trainer: Trainer, stack: FederationStack) -> None:
        self._stack = stack
        self._initializers: dict[str, _Initializer] = {}
        model_spec = trainer.model_spec
        if transform := trainer.input_transform:
            initialize = partial(transform.initialize_weights, model_spec.features)
            self._initializers[TRANSFORM_STATE] = partial(
                self._sample_state, StreamId.INPUT_TRANSFORM, initialize
            )
        for hook in trainer.hooks:
            if hook.overrides_hook("initial_memory"):
                initialize = partial(hook.initial_memory, trainer.classes)
                self._initializers[MEMORY_STATE] = partial(
                    self._sample_state, StreamId.MEMORY, initialize
                )
        if stack.settings.local_layers:
            layout = create_layout(model_spec, stack.settings.local_layers)

            @cache
            def create_local_weights(federation_index: int) -> FloatArray:
                weights = stack.federations[federation_index].create_initial_weights(model_spec)
                return layout.select_local(weights)

            self._initializers[LOCAL_LAYER_STATE] = lambda key: create_local_weights(
                key.federation_index
            )
        if isinstance(stack.settings.strategy, Scaffold):
            self._initializers[VARIATE_STATE] = lambda _: np.zeros(model_spec.size, np.float32)
        self._buffers = {
            name: _RowBuffer(len(stack) * stack.client_count)
            for name in (*self._initializers, *SubstituteDataset._fields)
        }
        self._dataset_pool = torch.arange(0)

    def read_stack(self, name: str, client_indices: IntArray) -> Tensor:
        """Return a (clients, size) copy of one state."""
        buffer = self._buffers[name]
        new_indices = client_indices[buffer.counts[client_indices] == 0]
        if len(new_indices):
            arrays = list(map(self._initializers[name], self._stack.to_keys(new_indices)))
            states = torch.from_numpy(np.stack(arrays)).to(self._stack.device)
            buffer.append(new_indices, states.split(1))  # type: ignore[no-untyped-call]
        return buffer.values.index_select(0, self._get_offsets(name, client_indices))

    def read_stacks(self, client_indices: IntArray) -> dict[str, Tensor]:
        """Return a (clients, size) copy of each declared state."""
        return {name: self.read_stack(name, client_indices) for name in self._initializers}

    def write_stacks(self, client_indices: IntArray, stacks: Mapping[str, Tensor]) -> None:
        """Store the modified result of `read_stacks`."""
        for name, states in stacks.items():
            offsets = self._get_offsets(name, client_indices)
            self._buffers[name].values.index_copy_(0, offsets, states)

    def has_dataset(self, client_indices: IntArray) -> BoolArray:
        """Return whether each client has a substitute dataset."""
        return self._buffers["features"].counts[client_indices] > 0

    def add_datasets(self, client_indices: IntArray, datasets: Sequence[SubstituteDataset]) -> None:
        """Store one substitute dataset per client."""
        for index, name in enumerate(SubstituteDataset._fields):
            self._buffers[name].append(client_indices, [dataset[index] for dataset in datasets])

    def get_datasets(self, client_indices: IntArray) -> tuple[SubstituteDataset, RaggedRows]:
        """Return all clients' substitute datasets as one, and the given clients' rows in it."""
        buffer = self._buffers["features"]
        if len(self._dataset_pool) != len(buffer.values):
            self._dataset_pool = torch.arange(len(buffer.values), device=self._stack.device)
        rows = RaggedRows(self._dataset_pool, buffer.offsets, buffer.counts)
        tensors = (self._buffers[name].values for name in SubstituteDataset._fields)
        return SubstituteDataset(*tensors), rows[client_indices]

    def export_client(self, client_index: int) -> dict[str, Tensor]:
        """Return everything that one client has stored, for `import_client`."""
        return {
            name: buffer.values.narrow(0, int(buffer.offsets[client_index]), row_count)
            for name, buffer in self._buffers.items()
            if (row_count := int(buffer.counts[client_index]))
        }

    def import_client(self, client_index: int, tensors: Mapping[str, Tensor]) -> None:
        """Restore the result of `export_client` in a new store."""
        for name, tensor in tensors.items():
            self._buffers[name].append(np.array([client_index]), [tensor])

    def _get_offsets(self, name: str, client_indices: IntArray) -> Tensor:
        return torch.from_numpy(self._buffers[name].offsets[client_indices]).to(self._stack.device)

    def _sample_state(
        self,
        stream_id: StreamId,
        initialize: Callable[[np.random.Generator], FloatArray],
        client_key: ClientKey,
    ) -> FloatArray:
        federation_index, client_id = client_key
        federation = self._stack.federations[federation_index]
        return initialize(create_rng(federation.seed, stream_id, federation.trial, client_id))
