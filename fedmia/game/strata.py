"""The strata of a split: the sets of rows in which members and non-members are exchangeable.

Swapping the roles of two rows of one stratum leaves the probability of the split, every client's
size and every row's target client unchanged. Where a subject has several rows, read subjects for
rows. The shift bound requires this; see docs/method.md.
"""

from dataclasses import dataclass

import numpy as np

from fedmia.core.arrays import FloatArray, IntArray
from fedmia.game.evaluation_set import EvaluationSet
from fedmia.game.game import Game
from fedmia.game.split import COMPARISONS, MembershipSplit, Role, find_role_indices

_MAX_DENSE_CODES = 4096


@dataclass(frozen=True)
class StratumWeights:
    """The realized weights of one comparison, with one entry per stratum and client.

    A stratum's non-member weight is divided among its clients as its member weight is.
    """

    member_weights: FloatArray
    non_member_weights: FloatArray
    client_ids: IntArray
    """The client that trains on the entry's members. Arbitrary where either weight is 0."""


def compute_stratum_weights(
    game: Game, evaluation_set: EvaluationSet, comparison: str, *, is_client_specific: bool
) -> StratumWeights:
    """Sum the weights of the scored rows by stratum.

    Args:
        game: The game that sampled the split.
        evaluation_set: The scored rows of one trial.
        comparison: A key of `evaluation_set.split.comparisons`.
        is_client_specific: Whether the attack sees each row's target client.
    """
    split = evaluation_set.split
    if comparison == "outsiders" and game.settings.kind == "mixture":
        # No group has both members and outsiders.
        return StratumWeights(np.array([1.0, 0.0]), np.array([0.0, 1.0]), np.zeros(2, dtype=int))
    member_indices = find_role_indices(split.roles, Role.MEMBER)
    member_clients = split.clients[member_indices]
    member_weights = split.weights[member_indices]
    if comparison == "held_out":
        # A pool is sampled without regard to groups, and its two roles have equal total weights.
        pool_weights = np.bincount(member_clients, member_weights)
        return StratumWeights(pool_weights, pool_weights, np.arange(len(pool_weights)))
    strata, stratum_count = _assign_strata(game, evaluation_set, is_client_specific)
    non_member_weights = split.get_role_weights(COMPARISONS[comparison])
    non_member_totals = np.bincount(strata, non_member_weights, minlength=stratum_count)
    codes, entry_weights = _sum_by_code(
        strata[member_indices] * split.client_count + member_clients,
        member_weights,
        stratum_count * split.client_count,
    )
    entry_strata, client_ids = np.divmod(codes, split.client_count)
    member_totals = np.bincount(entry_strata, entry_weights, minlength=stratum_count)
    entry_shares = entry_weights / member_totals[entry_strata]
    # The last entry holds the strata without members.
    return StratumWeights(
        np.append(entry_weights, 0),
        np.append(
            entry_shares * non_member_totals[entry_strata],
            non_member_totals[member_totals == 0].sum(),
        ),
        np.append(client_ids, 0),
    )


def compute_swap_weight(
    split: MembershipSplit, comparison: str, subject_ids: IntArray | None = None
) -> float:
    """Return the largest member's weight plus the largest non-member's.

    Args:
        split: The split of the scored rows.
        comparison: A key of `COMPARISONS`.
        subject_ids: The (rows,) subject indices, if a subject's rows are sampled together.
    """
    role_weights = [split.get_role_weights(role) for role in (Role.MEMBER, COMPARISONS[comparison])]
    if subject_ids is not None:
        role_weights = [np.bincount(subject_ids, weights) for weights in role_weights]
    return float(sum(weights.max(initial=0) for weights in role_weights))


def _assign_strata(
    game: Game, evaluation_set: EvaluationSet, is_client_specific: bool
) -> tuple[IntArray, int]:
    """Return the (rows,) stratum indices and their count, in the biased or shifted game."""
    population = game.population
    strata = evaluation_set.split.groups.astype(np.int64, copy=False)
    stratum_count = len(population.group_names)
    if game.partition.kind == "dirichlet":
        # A member's client depends on its class, which for a subject is that of its first row.
        labels = population.table.labels
        if population.subjects is not None:
            labels = population.aggregate_by_subject().table.labels[population.subjects]
        strata = strata * len(population.table.classes) + labels[evaluation_set.row_indices]
        stratum_count *= len(population.table.classes)
    if is_client_specific:
        strata = strata * game.partition.clients + evaluation_set.target_client_ids
        stratum_count *= game.partition.clients
    if stratum_count > max(_MAX_DENSE_CODES, len(strata)):
        codes, strata = np.unique(strata, return_inverse=True)
        stratum_count = len(codes)
    return strata, stratum_count


def _sum_by_code(
    codes: IntArray, weights: FloatArray, code_count: int
) -> tuple[IntArray, FloatArray]:
    """Return the codes that have a positive total weight, and those totals."""
    distinct_codes = None
    if code_count > _MAX_DENSE_CODES:
        distinct_codes, codes = np.unique(codes, return_inverse=True)
    totals = np.bincount(codes, weights)
    indices = np.flatnonzero(totals)
    return (indices if distinct_codes is None else distinct_codes[indices]), totals[indices]
