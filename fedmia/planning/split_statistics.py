"""Summarizes the membership splits of all trials of a game before any training."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from fedmia.core.arrays import BoolArray
from fedmia.core.errors import InputError, format_list
from fedmia.game.evaluation_set import EvaluationScope
from fedmia.game.game import Game
from fedmia.game.split import Role, list_comparisons
from fedmia.privacy.shift_bound import compute_shift

_MIN_CANDIDATE_MEMBERS = 30
_MAX_ROUNDING_SHIFT = 0.02


@dataclass(frozen=True)
class SplitStatistics:
    """The properties of a game's splits that calibration and validation depend on."""

    client_sizes: tuple[int, ...]
    """The distinct nonzero member counts of a client, in ascending order."""
    typical_member_count: int
    """The mean per client in the last warm-up trial, which is independent of counted trials."""
    max_member_count: int
    """The maximum over trials of the total member count."""
    min_client_count: int
    """The minimum over trials of the number of clients that have members."""
    min_reserve_size: int
    """The minimum number of reserve rows at a client that has members."""
    comparisons: Mapping[EvaluationScope, frozenset[str]]
    """For each scope, the comparisons that occur in at least one counted trial."""
    warnings: tuple[str, ...]


def compute_split_statistics(
    game: Game, trials: range, scopes: frozenset[EvaluationScope]
) -> SplitStatistics:
    """Sample the split of every trial and summarize the splits.

    Args:
        game: The game to sample from.
        trials: The trial numbers. Negative numbers are warm-up trials.
        scopes: The evaluation scopes of the cell's attacks.

    Raises:
        InputError: If a scope has no comparison in any counted trial.
    """
    client_sizes: set[int] = set()
    comparisons: dict[EvaluationScope, set[str]] = {
        scope: set() for scope in (EvaluationScope(), *scopes)
    }
    empty_mask = np.zeros(game.partition.clients, dtype=bool)
    unscored_mask = np.zeros(game.partition.clients, dtype=bool)
    max_member_count = 0
    min_client_count = game.partition.clients
    min_reserve_size = len(game.population.table)
    candidate_member_counts = []
    for trial in trials:
        split = game.sample_split(trial)
        member_counts = split.member_counts
        client_sizes.update(member_counts.tolist())
        max_member_count = max(max_member_count, int(member_counts.sum()))
        min_client_count = min(min_client_count, int(np.count_nonzero(member_counts)))
        reserve_counts = split.count_by_client(split.roles == int(Role.RESERVE))
        min_reserve_size = int(reserve_counts[member_counts > 0].min(initial=min_reserve_size))
        scored_counts = split.count_by_client(
            (split.roles == int(Role.MEMBER)) & (split.weights > 0)
        )
        empty_mask |= member_counts == 0
        unscored_mask |= (member_counts > 0) & (scored_counts == 0)
        if trial < 0:
            continue
        for scope in comparisons:
            scope_split = split
            if scope != EvaluationScope():
                scope_split = game.create_evaluation_set(trial, split, scope).split
            comparisons[scope].update(list_comparisons(scope_split))
            if len(scope_split.roles) < len(split.roles):
                member_weights = scope_split.get_role_weights(Role.MEMBER)
                candidate_member_counts.append(int(np.count_nonzero(member_weights)))
    for scope, names in comparisons.items():
        if not names:
            raise InputError(_format_no_comparison_error(scope, len(game.population.table)))
    member_counts = game.sample_split(-1).member_counts
    return SplitStatistics(
        client_sizes=tuple(sorted(client_sizes - {0})),
        typical_member_count=round(member_counts[member_counts > 0].mean()),
        max_member_count=max_member_count,
        min_client_count=min_client_count,
        min_reserve_size=min_reserve_size,
        comparisons={scope: frozenset(names) for scope, names in comparisons.items()},
        warnings=tuple(_list_warnings(game, empty_mask, unscored_mask, candidate_member_counts)),
    )


def _format_no_comparison_error(scope: EvaluationScope, row_count: int) -> str:
    if scope.candidates and scope.candidates < row_count:
        participant_remedy = (
            ", or give members to a client besides the participant" if scope.participant else ""
        )
        return (
            f"candidates: {scope.candidates} rows contain no members with non-members to compare. "
            f"Increase candidates{participant_remedy}."
        )
    if scope.participant:
        return (
            "attacks: no members remain to attack after the participant's records are excluded. "
            "Increase federation.clients, or use another observer."
        )
    return "game: no row is left to be a non-member. Decrease game.members."


def _list_warnings(
    game: Game, empty_mask: BoolArray, unscored_mask: BoolArray, candidate_member_counts: list[int]
) -> Iterator[str]:
    for client_mask, description in (
        (empty_mask, "has no members and does not train"),
        (unscored_mask, "has no held-out records, so it trains but is not scored"),
    ):
        if client_mask.any():
            clients = format_list(np.flatnonzero(client_mask))
            kind = game.settings.kind
            yield f"In some trials of the {kind} game, client {clients} {description}."
    if game.settings.kind == "shifted":
        yield from _list_rounding_warnings(game)
    min_count = min(candidate_member_counts, default=_MIN_CANDIDATE_MEMBERS)
    if min_count < _MIN_CANDIDATE_MEMBERS:
        yield (
            f"In some trials only {min_count} members are among the candidates. "
            f"Increase candidates."
        )


def _list_rounding_warnings(game: Game) -> Iterator[str]:
    """Warn if whole rows cannot represent the shifted game's weights in the first trial."""
    split = game.sample_split(0)
    mixtures = game.get_mixtures(0)
    for role, name, requested_weights in (
        (Role.MEMBER, "members", mixtures.member_weights),
        (Role.OUTSIDER, "non-members", mixtures.non_member_weights),
    ):
        weights = np.bincount(split.groups, split.get_role_weights(role), len(requested_weights))
        if compute_shift(weights, requested_weights) > _MAX_ROUNDING_SHIFT:
            yield (
                f"The shifted game has too few {name} to match their weights. The results report "
                f"the realized shift. Change game.members, or exclude small groups."
            )
