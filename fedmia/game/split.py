"""One trial's membership split: the role of every row, and its weight in the estimates."""

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from itertools import pairwise

import numpy as np

from fedmia.core.arrays import BoolArray, FloatArray, IntArray
from fedmia.game.arrays import make_read_only, narrow_integers


class Role(IntEnum):
    """A row's role in one trial. Compare it with an array, as in `split.roles == Role.MEMBER`.

    A client's pool is the set of rows assigned to it: its members, held-out records and reserve.
    """

    MEMBER = 0
    """In a client's training data."""
    HELD_OUT = 1
    """A non-member from a client's pool, so it has the same distribution as the members."""
    OUTSIDER = 2
    """A non-member in no pool. In the mixture game, it is from a group that did not train.
    In the biased and shifted games, every non-member is one."""
    RESERVE = 3
    """In a client's pool, for defenses that set `uses_reserve`. Not a member, and not scored."""
    UNUSED = 4
    """Not scored: outside the game, or already known to a participant that attacks."""


COMPARISONS = {"held_out": Role.HELD_OUT, "outsiders": Role.OUTSIDER}
"""The non-members' role for each value of the `against` column."""


@dataclass(frozen=True)
class MembershipSplit:
    """The role, group, client and weight of every row in one trial.

    An attack gets one per earlier trial, as `trial.draw` for each `trial` in `history.trials`.
    Every array has one entry per row that the attack scores, in the order of `trial.statistics`.
    That is the whole table, unless the attack scores a subset of candidates.

    Example:
        ```python
        member_weights = split.get_role_weights(Role.MEMBER)
        for non_member_weights in split.comparisons.values():
            advantage = (member_weights - non_member_weights) @ (scores > threshold)
        ```
    """

    roles: IntArray
    """The (rows,) `Role` values."""
    groups: IntArray
    """The (rows,) subpopulation indices."""
    clients: IntArray
    """The (rows,) ID of the client whose pool contains the row, or -1 if it is in no pool."""
    weights: FloatArray
    """The (rows,) weights in the estimates. They sum to 1 within each scored role (members,
    held-out records, outsiders), and are 0 for rows that are not scored."""
    client_count: int
    """The number of clients, including those that have no rows."""

    def get_role_weights(self, role: Role) -> FloatArray:
        """Return (rows,) `weights` with 0 for every row whose role is not `role`."""
        if role not in self._weights_by_role:
            weights = np.multiply(self.weights, self.roles == int(role), dtype=np.float64)
            self._weights_by_role[role] = make_read_only(weights)
        return self._weights_by_role[role]

    @cached_property
    def _weights_by_role(self) -> dict[Role, FloatArray]:
        return {}

    @cached_property
    def _comparison_names(self) -> list[str]:
        return list_comparisons(self)

    @property
    def comparisons(self) -> dict[str, FloatArray]:
        """The (rows,) non-member weights, keyed by "held_out" and "outsiders".

        A key is absent if that role has no scored rows, and both are if no member is scored.
        """
        return {name: self.get_role_weights(COMPARISONS[name]) for name in self._comparison_names}

    def count_by_client(self, row_mask: BoolArray) -> IntArray:
        """Count the selected rows in each client's pool.

        Args:
            row_mask: A (rows,) mask that selects only rows that are in a pool.

        Returns:
            The (clients,) row counts.
        """
        return np.bincount(self.clients.compress(row_mask), minlength=self.client_count)

    @property
    def member_counts(self) -> IntArray:
        """The (clients,) member counts."""
        return self.count_by_client(self.roles == int(Role.MEMBER))

    def get_rows_by_client(self, role: Role) -> list[IntArray]:
        """Return the indices of the rows that have `role`, as one sorted array per client.

        Args:
            role: `Role.MEMBER`, `Role.HELD_OUT` or `Role.RESERVE`, whose rows are in a pool.
        """
        row_indices = find_role_indices(self.roles, role)
        client_ids = self.clients[row_indices]
        sorted_indices = row_indices[np.argsort(narrow_integers(client_ids), kind="stable")]
        ends = np.cumsum(np.bincount(client_ids, minlength=self.client_count)).tolist()
        return [sorted_indices[start:end] for start, end in pairwise([0, *ends])]

    def get_members_by_client(self) -> list[IntArray]:
        """Return the members' row indices, as one sorted array per client."""
        return self.get_rows_by_client(Role.MEMBER)


def list_comparisons(split: MembershipSplit) -> list[str]:
    """Return the keys of `split.comparisons`, without computing their weights."""
    is_scored = split.weights != 0

    def has_scored_rows(role: Role) -> bool:
        return bool((is_scored & (split.roles == int(role))).any())

    if not has_scored_rows(Role.MEMBER):
        return []
    return [name for name, role in COMPARISONS.items() if has_scored_rows(role)]


def compute_held_out_weights(split: MembershipSplit) -> FloatArray:
    """Return the (rows,) weights of non-members that have the members' distribution.

    These are the held-out records. A split without them, as in the biased and shifted games, uses
    each group's non-members with that group's weight among the members. All weights are 0 if a
    group that has members has no non-member.
    """
    held_out_weights = split.get_role_weights(Role.HELD_OUT)
    if held_out_weights.any():
        return held_out_weights
    group_weights = np.bincount(split.groups, split.get_role_weights(Role.MEMBER))
    is_non_member = (split.roles == int(Role.OUTSIDER)) | (split.roles == int(Role.UNUSED))
    row_counts = np.bincount(split.groups, is_non_member)
    if not row_counts[group_weights > 0].all():
        return held_out_weights
    return np.asarray((group_weights / np.maximum(row_counts, 1))[split.groups] * is_non_member)


def find_role_indices(roles: IntArray, role: Role) -> IntArray:
    """Return the ascending indices of the entries of (rows,) `roles` that equal `role`."""
    # NumPy converts an `IntEnum` to int64, and would widen all of `roles` to compare them.
    return np.flatnonzero(roles == int(role))


def compute_record_weights(
    roles: IntArray,
    clients: IntArray,
    groups: IntArray,
    *,
    counted_groups: BoolArray | None,
    has_held_out: bool = False,
) -> FloatArray:
    """Compute weights under which ignoring the model has no advantage against held-out records.

    Members have equal weights, as do outsiders, and a client's held-out records share the total
    weight of its members. A pool that lacks either role gets weight 0, unless no pool has held-out
    records.

    Args:
        roles: The (rows,) `Role` values.
        clients: The (rows,) client IDs, or -1.
        groups: The (rows,) group indices.
        counted_groups: An optional (groups,) mask. The selected groups get equal total weights
            among the members and among the outsiders, and the other groups get 0.
        has_held_out: Whether these rows are a subset of a split that has held-out records.

    Returns:
        The (rows,) weights, which sum to 1 within each scored role.
    """
    member_indices = find_role_indices(roles, Role.MEMBER)
    held_out_indices = find_role_indices(roles, Role.HELD_OUT)
    outsider_indices = find_role_indices(roles, Role.OUTSIDER)
    member_weights = _compute_group_weights(groups, member_indices, counted_groups)
    outsider_weights = _compute_group_weights(groups, outsider_indices, counted_groups)
    held_out_weights = np.zeros(0)
    if has_held_out or len(held_out_indices):
        member_clients = clients[member_indices].astype(np.intp)
        held_out_clients = clients[held_out_indices].astype(np.intp)
        held_out_counts = np.bincount(held_out_clients, minlength=clients.max(initial=0) + 1)
        member_weights *= (held_out_counts > 0)[member_clients]
        totals = np.bincount(member_clients, member_weights, minlength=len(held_out_counts))
        held_out_weights = (totals / np.maximum(held_out_counts, 1))[held_out_clients]
    weights = np.zeros(len(roles))
    for row_indices, role_weights in (
        (member_indices, member_weights),
        (held_out_indices, held_out_weights),
        (outsider_indices, outsider_weights),
    ):
        weights[row_indices] = role_weights / (role_weights.sum() or 1)
    return weights


def _compute_group_weights(
    groups: IntArray, row_indices: IntArray, counted_groups: BoolArray | None
) -> FloatArray:
    """Return weights of `row_indices` that sum to 1 per counted group, or all 1 without groups."""
    if counted_groups is None:
        return np.ones(len(row_indices))
    role_groups = groups[row_indices]
    return np.asarray(counted_groups[role_groups] / np.bincount(role_groups)[role_groups])
