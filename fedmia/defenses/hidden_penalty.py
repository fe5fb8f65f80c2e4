"""The requirements that defenses with a penalty on hidden layers share."""

from fedmia.data.table import Table
from fedmia.defenses.base import Defense
from fedmia.models.mlp import ModelSpec


class HiddenPenalty(Defense):
    """The base of defenses that call `Step.compute_hidden_outputs`."""

    def conflicts_with(self, other: Defense) -> bool:
        """Also reject an input transform, which the penalty's forward pass would bypass."""
        return super().conflicts_with(other) or other.front is not None

    def check_compatibility(self, table: Table, model_spec: ModelSpec) -> str | None:
        # A layer has two tensors, its weight and its bias.
        if not model_spec.is_stacked or len(model_spec.shapes) <= 2:
            return "requires the built-in mlp or cnn model, with a hidden layer"
        return None
