"""Conversion between flat weights and the arrays of Flower messages."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from flwr.app import Array, ArrayRecord, RecordDict
from flwr.supercore.task_identity import TaskIdentity

from fedmia.core.arrays import FloatArray
from fedmia.core.errors import TrainingError
from fedmia.federation.settings import FederationSettings
from fedmia.federation.shared_layout import SharedLayout, create_layout
from fedmia.models.mlp import ModelSpec, split_named_arrays


@dataclass(frozen=True)
class MessageCodec:
    """Encodes (size,) weights as an `ArrayRecord` and decodes them again.

    A record has no local layers, and they decode as 0.
    """

    shapes: dict[str, tuple[int, ...]]
    """The shape of each array by name, in the order of the flat weights."""
    trained_size: int
    """The number of trained weights. The remainder is state, such as running statistics."""
    layout: SharedLayout

    @classmethod
    def from_spec(cls, model_spec: ModelSpec, settings: FederationSettings) -> Self:
        """Use one named array per parameter for user code, and otherwise one array, for speed."""
        layout = create_layout(model_spec, settings.local_layers)
        return cls(
            layout.shared_shapes if settings.runs_user_code else {"weights": (layout.shared_size,)},
            model_spec.trained_size,
            layout,
        )

    def encode_weights(self, weights: FloatArray) -> ArrayRecord:
        """Split (size,) `weights` into named arrays."""
        arrays = split_named_arrays(self.layout.select_shared(weights), self.shapes)
        return ArrayRecord({name: Array(array) for name, array in arrays.items()})

    def decode_weights(self, record: ArrayRecord) -> FloatArray:
        """Concatenate the arrays of `record` into (size,) float32 weights.

        Raises:
            TrainingError: If their names or shapes differ from `shapes`.
        """
        actual_shapes = {name: tuple(array.shape) for name, array in record.items()}
        if actual_shapes != self.shapes:
            raise TrainingError(
                f"a message contains arrays with shapes {actual_shapes}, expected {self.shapes}. "
                f"Strategies and mods must preserve the names and shapes."
            )
        arrays = [record[name].numpy().ravel() for name in self.shapes]
        shared_weights = np.concatenate(arrays, dtype=np.float32)
        if not self.layout.has_local_layers:
            return shared_weights
        weights = np.zeros(self.layout.size, dtype=np.float32)
        weights[self.layout.shared_indices] = shared_weights
        return weights

    def sort_arrays(self, record: ArrayRecord) -> ArrayRecord:
        """Return `record` in the model's order, because some strategies pair arrays by index."""
        known_names = [name for name in self.shapes if name in record]
        unknown_names = sorted(set(record) - set(known_names))
        return ArrayRecord({name: record[name] for name in known_names + unknown_names})

    def read_weights(self, content: RecordDict) -> FloatArray:
        """Decode the record `arrays` of a request or a reply."""
        return self.decode_weights(content.array_records.get("arrays", ArrayRecord()))


def ensure_task_identity() -> None:
    """Set the `TaskIdentity` that a `Message` requires, unless Flower's runtime has set it."""
    # Flower has no public API for this.
    try:
        _ = TaskIdentity.run_id
    except RuntimeError:
        TaskIdentity.task_id = 1
        TaskIdentity.run_id = 1
        TaskIdentity.node_id = 1
