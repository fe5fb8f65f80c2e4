"""The settings and the result of gradient inversion. Planning uses them without importing torch."""

from typing import ClassVar, NamedTuple, Self

import numpy as np
from pydantic import Field

from fedmia.attacks.base import Attack
from fedmia.core.arrays import FloatArray, IntArray
from fedmia.data.table import Table
from fedmia.federation.settings import FederationSettings
from fedmia.metrics.trial import ThresholdRule
from fedmia.models.mlp import ModelSpec
from fedmia.models.pretrained import PretrainedSpec
from fedmia.privacy.observers import Observer


class GradientInversion(Attack):
    """The server reconstructs records from one update per trial, by matching gradients. It gives no
    membership scores; its results are in `inversion.csv`."""

    kind: str = "gradient_inversion"
    observer: Observer = "server"
    """Only the server receives updates."""
    round: int = Field(1, ge=1)
    """The round whose update is inverted."""
    max_records: int = Field(64, ge=1, le=1000)
    """The largest number of records to reconstruct from an update."""
    steps: int = Field(500, ge=1, le=100_000)
    """The number of optimizer steps on the reconstructed records."""

    observers: ClassVar[tuple[Observer, ...]] = ("server",)
    uses_model: ClassVar[bool] = False
    """It has no scores that `combined` could use."""
    threshold: ClassVar[ThresholdRule] = "above_zero"
    """It learns no threshold, so `per_class` is refused."""

    @property
    def is_client_specific(self) -> bool:
        return True

    def check_federation(self, federation: FederationSettings) -> str | None:
        if self.round > federation.rounds:
            return f"round={self.round} is after federation.rounds={federation.rounds}"
        return None

    def check_compatibility(
        self, table: Table, model_spec: ModelSpec, group_count: int
    ) -> str | None:
        if isinstance(model_spec, PretrainedSpec):
            return "does not support a fine-tuned model; set model.trainable='head'"
        return None


class Reconstruction(NamedTuple):
    """The result of one trial. Both arrays are empty if the server received no non-zero update."""

    client_ids: IntArray
    """The clients that contributed to the update: one, or all of a round if they are summed."""
    records: FloatArray
    """The (records, features) reconstructed encoded features, in no order."""

    def to_array(self) -> FloatArray:
        """Return a float32 vector for the trial cache. Client IDs are small enough to be exact."""
        values = [np.array([len(self.client_ids)]), self.client_ids, self.records.ravel()]
        return np.concatenate(values, dtype=np.float32)

    @classmethod
    def from_array(cls, array: FloatArray, feature_count: int) -> Self:
        """Invert `to_array`."""
        client_ids, records = np.split(array[1:], [int(array[0])])
        return cls(client_ids.astype(np.int64), records.reshape(-1, feature_count))
