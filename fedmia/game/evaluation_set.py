"""The rows of a trial that one attack scores."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedmia.core.arrays import IntArray
from fedmia.game.split import MembershipSplit, Role

PARTICIPANT = 0
"""The ID of the client that attacks the others. Partitions are random, so any ID is equivalent."""


@dataclass(frozen=True)
class EvaluationScope:
    """The restrictions on the rows that an attack scores."""

    candidates: int | None = None
    """The maximum row count, or None for the whole table."""
    participant: bool = False
    """Whether the participant's pool and group are excluded from scoring."""


@dataclass(frozen=True)
class EvaluationSet:
    """The rows that an attack scores in one trial, with their membership and target clients."""

    row_indices: IntArray
    """The (candidates,) row indices into the table, in ascending order."""
    split: MembershipSplit
    """The split of those rows, with weights recomputed for the subset."""
    assign_targets: Callable[[], IntArray]
    """Samples `target_client_ids`. It is called at most once, on first use."""

    @property
    def target_client_ids(self) -> IntArray:
        """The (candidates,) ID of the client that each row is tested against.

        Each access returns a copy, because a tensor that shares a read-only array is writable.
        """
        return self._target_client_ids.copy()

    @cached_property
    def _target_client_ids(self) -> IntArray:
        return self.assign_targets()


def assign_target_clients(split: MembershipSplit, rng: np.random.Generator) -> IntArray:
    """Return the (rows,) ID of the client that each row is tested against.

    A row in a pool gets that pool's client. Any other row gets a client sampled in proportion to
    the members' weights, so that the target is independent of membership.
    """
    has_client = split.clients >= 0
    member_weights = split.get_role_weights(Role.MEMBER)
    client_weights = np.bincount(
        split.clients[has_client], member_weights[has_client], minlength=split.client_count
    )
    probabilities = client_weights / client_weights.sum() if client_weights.any() else None
    sampled_client_ids = rng.choice(split.client_count, len(has_client), p=probabilities)
    return np.where(has_client, split.clients, sampled_client_ids)
