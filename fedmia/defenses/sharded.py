"""The requirements of defenses whose service answers from models of its own."""

from collections.abc import Iterator
from typing import ClassVar

from fedmia.defenses.base import Defense
from fedmia.federation.settings import FederationSettings


class ShardedService(Defense):
    """The base of defenses whose service ignores the final model, and instead queries federations
    that are trained on disjoint shards of the members."""

    keeps_label: ClassVar[bool] = False

    def conflicts_with(self, other: Defense) -> bool:
        """Reject the defenses that the shards' models would not apply."""
        return bool(other.stage or other.front) or other.changes_outputs()

    def find_conflicts(self, federation: FederationSettings) -> Iterator[str]:
        if federation.is_personalized:
            yield (
                f"defenses: {self.kind} answers from shared models, so it does not support "
                f"federation.local_layers or federation.fine_tune_epochs"
            )
