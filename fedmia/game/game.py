"""The membership games of Humphries et al. (2023), extended to a federation."""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from fedmia.core.arrays import BoolArray, IntArray
from fedmia.core.errors import InputError, format_list
from fedmia.core.process_pool import map_in_order
from fedmia.core.randomness import StreamId, create_rng
from fedmia.game.arrays import make_read_only, narrow_integers
from fedmia.game.cache import BoundedCache
from fedmia.game.evaluation_set import (
    PARTICIPANT,
    EvaluationScope,
    EvaluationSet,
    assign_target_clients,
)
from fedmia.game.partition import (
    allocate_evenly,
    allocate_proportionally,
    partition_by_group,
    partition_iid,
    partition_with_label_skew,
    sample_ranks,
)
from fedmia.game.population import Population, find_names
from fedmia.game.settings import GameSettings, Partition
from fedmia.game.shifted import (
    Mixtures,
    count_rows_by_group,
    interpolate_mixtures,
    resolve_mixtures,
)
from fedmia.game.split import MembershipSplit, Role, compute_record_weights, find_role_indices


class _CompactSplit(NamedTuple):
    """The random part of a split, in the narrowest dtypes: typically 2 or 3 bytes per row."""

    roles: IntArray
    client_ids: IntArray
    groups: IntArray | None
    """None unless the population's groups are permuted in each trial."""


_ENTRY_OVERHEAD_BYTES = 1024
# Summed over trials: from half a second of drawing to what the cache holds.
_MIN_PREFETCHED_ROWS = 10**7
_MAX_PREFETCHED_ROWS = 6 * 10**7
# Includes the role weights and the target clients, which are computed on first use.
_EVALUATION_SET_BYTES_PER_ROW = 64

# Together the caches hold at most 256 MiB per process, for any number of games.
_COMPACT_SPLITS = BoundedCache[_CompactSplit](
    192 * 2**20,
    lambda split: _ENTRY_OVERHEAD_BYTES + sum(array.nbytes for array in split if array is not None),
    evicts=False,
)
_EVALUATION_SETS = BoundedCache[EvaluationSet](
    64 * 2**20,
    lambda evaluation_set: (
        _ENTRY_OVERHEAD_BYTES + _EVALUATION_SET_BYTES_PER_ROW * len(evaluation_set.row_indices)
    ),
    evicts=True,
)


@dataclass(frozen=True, eq=False)
class Game:
    """Samples the members, non-members and client pools of each trial from a population."""

    population: Population
    settings: GameSettings
    partition: Partition
    seed: int

    def sample_split(self, trial: int) -> MembershipSplit:
        """Return the split of the whole table, which depends only on the game and `trial`.

        The random draw is cached, so a repeated call only recomputes the weights. Modifying the
        result does not change the cache.

        Args:
            trial: The trial number; negative for a warm-up trial.

        Raises:
            InputError: If the population cannot provide the requested groups or members.
        """
        compact_split = _COMPACT_SPLITS.get_or_create(self, trial, lambda: self._draw_split(trial))
        roles = compact_split.roles.copy()
        client_ids = compact_split.client_ids.astype(np.int32)
        groups = self.population.groups
        if compact_split.groups is not None:
            groups = compact_split.groups.astype(groups.dtype)
        counted_groups = self._select_counted_groups() if self.has_equal_group_weights else None
        weights = compute_record_weights(roles, client_ids, groups, counted_groups=counted_groups)
        return MembershipSplit(
            roles, make_read_only(groups), client_ids, weights, self.partition.clients
        )

    def prefetch_splits(self, trials: range, worker_count: int) -> None:
        """Draw the splits of `trials` into the cache in several processes, if there are many."""
        row_count = len(self.population.table)
        trials = trials[: _MAX_PREFETCHED_ROWS // row_count]
        if worker_count == 1 or len(trials) * row_count < _MIN_PREFETCHED_ROWS:
            return
        splits = map_in_order(self._draw_split, trials, workers=worker_count)
        for trial, split in zip(trials, splits, strict=True):
            _COMPACT_SPLITS.get_or_create(self, trial, partial(_CompactSplit, *split))

    def get_evaluation_set(self, trial: int, scope: EvaluationScope) -> EvaluationSet:
        """Return the rows in `scope` with their split in `trial`, as read-only arrays.

        The most recently used sets are cached, and shared by all callers.
        """
        return _EVALUATION_SETS.get_or_create(
            self, (trial, scope), lambda: self._create_read_only_set(trial, scope)
        )

    def create_evaluation_set(
        self, trial: int, split: MembershipSplit, scope: EvaluationScope
    ) -> EvaluationSet:
        """Restrict `split` to the rows in `scope`, and recompute their weights.

        Args:
            trial: The trial number.
            split: The result of `sample_split(trial)`.
            scope: The restrictions on the scored rows.
        """
        row_indices = self.select_candidates(scope.candidates)
        rng = create_rng(self.seed, StreamId.TARGET_CLIENTS, trial)
        if len(row_indices) < len(split.roles) or scope.participant:
            roles = split.roles[row_indices]
            groups = split.groups[row_indices]
            client_ids = split.clients[row_indices]
            if scope.participant:
                participant_mask = split.clients == PARTICIPANT
                if self.partition.kind == "group" and self.settings.kind != "iid":
                    participant_mask = np.isin(split.groups, split.groups[participant_mask])
                roles[participant_mask[row_indices]] = Role.UNUSED
            counted_groups = None
            if self.has_equal_group_weights:
                counted_groups = self._sample_counted_groups(split, row_indices, rng)
            has_held_out = int(Role.HELD_OUT) in split.roles
            weights = compute_record_weights(
                roles, client_ids, groups, counted_groups=counted_groups, has_held_out=has_held_out
            )
            split = MembershipSplit(roles, groups, client_ids, weights, split.client_count)
        return EvaluationSet(row_indices, split, partial(assign_target_clients, split, rng))

    def select_candidates(self, max_count: int | None) -> IntArray:
        """Return at most `max_count` sorted row indices, independent of trial and membership."""
        row_count = len(self.population.table)
        if max_count is None or max_count >= row_count:
            return np.arange(row_count)
        rng = create_rng(self.seed, StreamId.CANDIDATES)
        return np.sort(rng.choice(row_count, max_count, replace=False))

    def get_mixtures(self, trial: int) -> Mixtures:
        """Return the weights that the shifted game requests in `trial`."""
        if self.settings.shift is None:
            return resolve_mixtures(self.population, self.settings)
        member_groups = self._select_member_groups(trial)
        return interpolate_mixtures(self.population, self.settings.shift, member_groups)

    @property
    def samples_member_groups(self) -> bool:
        """Whether this is the formal mixture game, whose member groups the attacker cannot know."""
        return self.settings.kind == "mixture" and self.settings.has_random_member_groups

    @property
    def samples_shifted_groups(self) -> bool:
        """Whether this is a shifted game whose members favor other groups in each trial."""
        settings = self.settings
        has_shift = settings.kind == "shifted" and bool(settings.shift)
        return has_shift and settings.has_random_member_groups

    @property
    def has_equal_group_weights(self) -> bool:
        """Whether each randomly selected group is one client, so that groups weigh equally."""
        return self.samples_member_groups and self.partition.kind == "group"

    def _create_read_only_set(self, trial: int, scope: EvaluationScope) -> EvaluationSet:
        if scope == EvaluationScope():
            full_split = self.sample_split(trial)
        else:
            full_split = self.get_evaluation_set(trial, EvaluationScope()).split
        evaluation_set = self.create_evaluation_set(trial, full_split, scope)
        split = evaluation_set.split
        read_only_split = MembershipSplit(
            roles=make_read_only(split.roles),
            groups=make_read_only(split.groups),
            clients=make_read_only(split.clients),
            weights=make_read_only(split.weights),
            client_count=split.client_count,
        )
        return replace(
            evaluation_set,
            row_indices=make_read_only(evaluation_set.row_indices),
            split=read_only_split,
        )

    def _draw_split(self, trial: int) -> _CompactSplit:
        groups = self.population.get_trial_groups(self.seed, trial)
        rng = create_rng(self.seed, StreamId.MEMBERSHIP_SPLIT, trial)
        if self.settings.source_kind == "biased":
            roles, client_ids = self._sample_biased(groups, rng)
        elif self.settings.source_kind == "shifted":
            roles, client_ids = self._sample_shifted(groups, self.get_mixtures(trial), rng)
        else:
            roles, client_ids = self._sample_mixture(groups, self._select_member_groups(trial), rng)
        if self.settings.kind == "iid":
            control_rng = create_rng(self.seed, StreamId.CONTROL, trial)
            roles, client_ids = self._sample_iid_control(roles, control_rng)
        trial_groups = narrow_integers(groups) if self.population.reshuffled else None
        return _CompactSplit(roles, narrow_integers(client_ids), trial_groups)

    def _select_member_groups(self, trial: int) -> IntArray:
        requested_groups = self.settings.member_groups
        group_names = self.population.group_names
        if not isinstance(requested_groups, int):
            return find_names(requested_groups, group_names, "game.member_groups")
        if requested_groups > len(group_names):
            raise InputError(
                f"game.member_groups: cannot sample {requested_groups} of {len(group_names)} "
                f"groups; decrease it, or select groups by name with a list"
            )
        rng = create_rng(self.seed, StreamId.MEMBER_GROUPS, trial)
        return rng.permutation(len(group_names))[:requested_groups]

    def _sample_mixture(
        self, groups: IntArray, member_groups: IntArray, rng: np.random.Generator
    ) -> tuple[IntArray, IntArray]:
        """Return roles and client IDs. Rows outside `member_groups` are outsiders."""
        is_member_group = np.zeros(len(self.population.group_names), dtype=bool)
        is_member_group[member_groups] = True
        row_indices = np.flatnonzero(is_member_group[groups])
        if self.partition.kind == "group":
            shuffle = self.settings.has_random_member_groups
            pool_ids = partition_by_group(groups[row_indices], member_groups, rng, shuffle=shuffle)
        else:
            pool_ids = self._partition_rows(row_indices, rng)
        roles, client_ids = self._create_unassigned_rows(Role.OUTSIDER)
        roles[row_indices] = self._sample_pool_roles(
            groups[row_indices], pool_ids, self.settings.members, rng
        )
        client_ids[row_indices] = pool_ids
        return roles, client_ids

    def _sample_iid_control(
        self, source_roles: IntArray, rng: np.random.Generator
    ) -> tuple[IntArray, IntArray]:
        """Merge the members with as many outsiders, and resample the members from the union.

        Held-out records are added if there are too few outsiders.
        """
        member_indices = find_role_indices(source_roles, Role.MEMBER)
        non_member_indices = [
            rng.permutation(find_role_indices(source_roles, role))
            for role in (Role.OUTSIDER, Role.HELD_OUT)
        ]
        member_count = len(member_indices)
        row_indices = np.concatenate([member_indices, *non_member_indices])[: 2 * member_count]
        roles, client_ids = self._create_unassigned_rows(Role.UNUSED)
        pool_ids = self._partition_rows(row_indices, rng)
        client_ids[row_indices] = pool_ids
        roles[row_indices] = self._sample_pool_roles(None, pool_ids, member_count, rng)
        return roles, client_ids

    def _sample_biased(
        self, groups: IntArray, rng: np.random.Generator
    ) -> tuple[IntArray, IntArray]:
        """Sample a fraction `bias` of the members from the first group, and outsiders equally."""
        settings = self.settings
        group_names = self.population.group_names
        group_sizes = self.population.group_sizes
        if len(group_names) != 2:
            raise InputError(
                f"game.kind: the biased game requires 2 groups, got {len(group_names)}; define 2 "
                f"with subpopulations.values, subpopulations.cuts or subpopulations.groups"
            )
        member_groups = self._select_member_groups(0)
        first_group = 0 if settings.has_random_member_groups else member_groups[0]
        member_count = settings.members or max(
            1, round((settings.member_share or 0) * group_sizes.min())
        )
        first_count = round((settings.bias or 0) * member_count)
        member_counts = np.where(
            np.arange(2) == first_group, first_count, member_count - first_count
        )
        remaining_counts = group_sizes - member_counts
        outsiders_per_group = remaining_counts.min()
        if outsiders_per_group < 1:
            group = remaining_counts.argmin()
            raise InputError(
                f"game: group '{group_names[group]}' has {group_sizes[group]} rows, too few for "
                f"{member_counts[group]} members and 1 non-member; decrease game.members or "
                f"game.member_share"
            )
        client_groups = np.array([first_group, 1 - first_group])
        outsider_counts = np.full(2, outsiders_per_group)
        return self._sample_by_group(groups, member_counts, outsider_counts, client_groups, rng)

    def _sample_shifted(
        self, groups: IntArray, mixtures: Mixtures, rng: np.random.Generator
    ) -> tuple[IntArray, IntArray]:
        """Sample members and outsiders in the proportions of `mixtures`."""
        client_groups = mixtures.client_groups
        if self.partition.kind == "group" and self.partition.clients != len(client_groups):
            raise InputError(
                f"federation.clients: partition 'group' requires one client per group in the "
                f"shifted game, got {self.partition.clients}. Set federation.clients = "
                f"{len(client_groups)}."
            )
        counts = count_rows_by_group(self.population, self.settings, mixtures)
        return self._sample_by_group(groups, *counts, client_groups, rng)

    def _sample_by_group(
        self,
        groups: IntArray,
        member_counts: IntArray,
        outsider_counts: IntArray,
        client_groups: IntArray,
        rng: np.random.Generator,
    ) -> tuple[IntArray, IntArray]:
        """Sample (groups,) counts of members and outsiders, and partition only the members."""
        # Members have negative ranks.
        ranks = sample_ranks(groups, rng) - member_counts[groups]
        member_indices = np.flatnonzero(ranks < 0)
        roles, client_ids = self._create_unassigned_rows(Role.UNUSED)
        roles[ranks < outsider_counts[groups]] = Role.OUTSIDER
        roles[member_indices] = Role.MEMBER
        if self.partition.kind == "group":
            client_ids[member_indices] = partition_by_group(
                groups[member_indices], client_groups, rng, shuffle=False
            )
        else:
            client_ids[member_indices] = self._partition_rows(member_indices, rng)
        return roles, client_ids

    def _create_unassigned_rows(self, role: Role) -> tuple[IntArray, IntArray]:
        """Return roles filled with `role` and client IDs filled with -1."""
        row_count = len(self.population.table)
        return np.full(row_count, role, dtype=np.int8), np.full(row_count, -1, dtype=np.int32)

    def _partition_rows(self, row_indices: IntArray, rng: np.random.Generator) -> IntArray:
        partition = self.partition
        if partition.kind == "dirichlet":
            labels = self.population.table.labels[row_indices]
            return partition_with_label_skew(labels, partition.clients, partition.alpha, rng)
        return partition_iid(len(row_indices), partition.clients, rng)

    def _sample_pool_roles(
        self,
        groups: IntArray | None,
        client_ids: IntArray,
        member_count: int | None,
        rng: np.random.Generator,
    ) -> IntArray:
        """Divide each client's pool into members, held-out records and the reserve."""
        pool_sizes = np.bincount(client_ids, minlength=self.partition.clients)
        unreserved_counts = self._count_unreserved(pool_sizes)
        if member_count is None:
            member_counts = self._apply_member_share(pool_sizes)
        elif self.partition.kind == "dirichlet":
            member_counts = allocate_proportionally(member_count, unreserved_counts)
        else:
            member_counts = allocate_evenly(member_count, len(pool_sizes))
        self._validate_member_counts(member_counts, unreserved_counts, groups, client_ids)
        ranks = sample_ranks(client_ids, rng)
        is_non_member = ranks >= member_counts[client_ids]
        is_reserved = ranks >= unreserved_counts[client_ids]
        pool_roles = np.array([Role.MEMBER, Role.HELD_OUT, Role.RESERVE], dtype=np.int8)
        return pool_roles.take(is_non_member.astype(np.int8) + is_reserved)

    def _count_unreserved(self, pool_sizes: IntArray) -> IntArray:
        return pool_sizes - np.floor(self.settings.reserve * pool_sizes + 1e-9).astype(np.int64)

    def _apply_member_share(self, pool_sizes: IntArray) -> IntArray:
        requested_counts = np.rint((self.settings.member_share or 0) * pool_sizes).astype(np.int64)
        return np.minimum(np.maximum(requested_counts, 1), self._count_unreserved(pool_sizes))

    def _validate_member_counts(
        self,
        member_counts: IntArray,
        unreserved_counts: IntArray,
        groups: IntArray | None,
        client_ids: IntArray,
    ) -> None:
        is_too_small = member_counts > unreserved_counts
        if is_too_small.any():
            reported_clients = np.arange(len(unreserved_counts))
            source = "the merged rows"
            if groups is not None:
                if self.partition.kind == "group":
                    reported_clients = np.intersect1d(client_ids, np.flatnonzero(is_too_small))
                group_names = self.population.group_names
                reported_groups = np.unique(groups[np.isin(client_ids, reported_clients)])
                source = "group " + format_list(
                    f"'{group_names[group]}'" for group in reported_groups
                )
            raise InputError(
                f"game.members: {member_counts[reported_clients].sum()} members cannot be drawn "
                f"from {source}, with {unreserved_counts[reported_clients].sum()} rows outside "
                f"the reserve; decrease game.members"
            )
        # Label skew produces empty clients at random. In other partitions they are an input error.
        if self.partition.kind != "dirichlet" and not member_counts.all():
            raise InputError(
                f"federation.clients: {member_counts.sum()} members leave client "
                f"{format_list(np.flatnonzero(member_counts == 0), limit=5)} empty; decrease "
                f"federation.clients or increase game.members"
            )

    def _count_max_group_members(self) -> IntArray:
        """Return each group's maximum member count when that group is a client."""
        group_sizes = self.population.group_sizes
        if self.settings.members is None:
            return self._apply_member_share(group_sizes)
        return np.minimum(-(-self.settings.members // self.partition.clients), group_sizes)

    def _select_counted_groups(self) -> BoolArray:
        """Return the (groups,) mask of the groups that have a nonzero weight.

        A group too small to have held-out records as a client is excluded as outsiders too.
        """
        unreserved_counts = self._count_unreserved(self.population.group_sizes)
        has_held_out = unreserved_counts > self._count_max_group_members()
        return has_held_out if has_held_out.any() else ~has_held_out

    def _sample_counted_groups(
        self, split: MembershipSplit, row_indices: IntArray, rng: np.random.Generator
    ) -> BoolArray:
        """Return the (groups,) mask of the groups that have a nonzero weight in `row_indices`.

        A client's group is excluded if `row_indices` lacks its members or its held-out records, so
        an outsider group must be excluded with the same probability.
        """
        group_sizes = self.population.group_sizes
        member_counts = self._count_max_group_members()
        held_out_counts = np.maximum(self._count_unreserved(group_sizes) - member_counts, 0)
        candidate_counts = np.bincount(split.groups[row_indices], minlength=len(group_sizes))
        sampled_member_counts = rng.hypergeometric(
            member_counts, group_sizes - member_counts, candidate_counts
        )
        sampled_held_out_counts = rng.hypergeometric(
            held_out_counts,
            group_sizes - member_counts - held_out_counts,
            candidate_counts - sampled_member_counts,
        )
        is_retained = (sampled_member_counts > 0) & (
            (sampled_held_out_counts > 0) | (held_out_counts == 0)
        )
        is_client = np.isin(np.arange(len(group_sizes)), split.groups[split.clients >= 0])
        return np.asarray(self._select_counted_groups() & (is_client | is_retained))
