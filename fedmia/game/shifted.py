"""The shifted game's mixtures: how many members and non-members each group supplies."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from fedmia.core.arrays import FloatArray, IntArray
from fedmia.core.errors import InputError
from fedmia.game.partition import allocate_proportionally
from fedmia.game.population import Population, find_names
from fedmia.game.settings import GameSettings

_WEIGHT_RESOLUTION = 10**9


@dataclass(frozen=True)
class Mixtures:
    """The requested distributions of members and non-members over the groups."""

    member_weights: FloatArray
    """The (groups,) weights π."""
    non_member_weights: FloatArray
    """The (groups,) weights π'."""
    client_groups: IntArray
    """The (clients,) group of each client under the `group` partition."""
    capacity: float
    """The sample size to which `member_share` refers. Every group can supply its share of it."""


def interpolate_mixtures(population: Population, shift: float, member_groups: IntArray) -> Mixtures:
    """Move a fraction `shift` of each side's weight from all groups to that side's own groups.

    Raises:
        InputError: If `member_groups` leaves no other group.
    """
    group_count = len(population.group_names)
    is_member_group = np.isin(np.arange(group_count), member_groups)
    other_groups = np.flatnonzero(~is_member_group)
    if not len(other_groups):
        raise InputError(
            f"game.member_groups: game.shift requires at least 1 other group, got all "
            f"{group_count} groups as member groups; decrease game.member_groups"
        )
    common_weight = (1 - shift) / group_count
    return Mixtures(
        member_weights=common_weight + shift * is_member_group / len(member_groups),
        non_member_weights=common_weight + shift * ~is_member_group / len(other_groups),
        client_groups=np.concatenate([member_groups, other_groups]),
        # The same at every shift and in every trial, so that a sweep keeps its member count.
        capacity=population.group_sizes.min() * min(len(member_groups), len(other_groups)),
    )


def resolve_mixtures(population: Population, settings: GameSettings) -> Mixtures:
    """Match `member_weights` and `non_member_weights` to the population's groups.

    Raises:
        InputError: If a group name is unknown or repeated.
    """
    member_weights = _resolve_weights(population, settings.member_weights, "member_weights")
    non_member_weights = _resolve_weights(
        population, settings.non_member_weights, "non_member_weights"
    )
    max_weights = np.maximum(member_weights, non_member_weights)
    capacity = _compute_capacity(population.group_sizes, max_weights)
    return Mixtures(member_weights, non_member_weights, np.flatnonzero(member_weights), capacity)


def count_rows_by_group(
    population: Population, settings: GameSettings, mixtures: Mixtures
) -> tuple[IntArray, IntArray]:
    """Return the (groups,) member counts, and as many non-members as their weights allow.

    Raises:
        InputError: If a group has too few rows.
    """
    member_count = settings.members or max(
        1, round((settings.member_share or 0) * mixtures.capacity)
    )
    member_counts = _allocate_rows(member_count, mixtures.member_weights)
    remaining_counts = population.group_sizes - member_counts
    needs_non_member = mixtures.non_member_weights > 0
    source = "game.member_weights" if settings.shift is None else f"game.shift={settings.shift:g}"
    errors = [
        f"game: group '{population.group_names[group]}' has {population.group_sizes[group]} rows, "
        f"too few for {member_counts[group]} of the {member_count} members under {source}"
        f"{' and 1 non-member' if needs_non_member[group] else ''}; decrease game.members or "
        f"game.member_share"
        for group in np.flatnonzero(remaining_counts < needs_non_member)[:5]
    ]
    if errors:
        raise InputError(*errors)
    non_member_count = int(_compute_capacity(remaining_counts, mixtures.non_member_weights) + 1e-6)
    non_member_counts = _allocate_rows(non_member_count, mixtures.non_member_weights)
    return member_counts, np.minimum(non_member_counts, remaining_counts)


def _resolve_weights(
    population: Population, weights_by_name: Mapping[str, float] | None, key: str
) -> FloatArray:
    weights_by_name = weights_by_name or {}
    weights = np.zeros(len(population.group_names))
    indices = find_names(list(weights_by_name), population.group_names, f"game.{key}")
    weights[indices] = list(weights_by_name.values())
    return np.asarray(weights / weights.sum())


def _compute_capacity(row_counts: IntArray, weights: FloatArray) -> float:
    return float((row_counts[weights > 0] / weights[weights > 0]).min())


def _allocate_rows(total: int, weights: FloatArray) -> IntArray:
    return allocate_proportionally(total, np.rint(weights * _WEIGHT_RESOLUTION).astype(np.int64))
