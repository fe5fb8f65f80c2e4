"""Dropout."""

from typing import ClassVar

from pydantic import Field

from fedmia.data.table import Table
from fedmia.defenses.base import Defense
from fedmia.models.mlp import MlpSpec, ModelSpec
from fedmia.tasks.base import LABELED_TASKS, TaskName


class Dropout(Defense):
    """Drops hidden units in training, as Salem et al. (2019) proposed against this attack."""

    kind: str = "dropout"
    tasks: ClassVar[tuple[TaskName, ...]] = LABELED_TASKS
    rate: float = Field(0.5, ge=0, lt=1)
    """The probability that a unit is dropped."""
    spatial: bool = False
    """Whether to drop whole channels of a `cnn`'s convolutions (as a defense: Kaya et al. 2020)
    instead of an `mlp`'s hidden units."""

    @property
    def dropout(self) -> float:
        return self.rate

    def check_compatibility(self, table: Table, model_spec: ModelSpec) -> str | None:
        is_mlp = isinstance(model_spec, MlpSpec)
        if is_mlp and self.spatial:
            return 'requires model.kind = "cnn" if spatial is true'
        if not is_mlp and model_spec.is_stacked and not self.spatial:
            return "requires spatial = true on a cnn, where it drops whole channels"
        return None
