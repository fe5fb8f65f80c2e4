"""The membership game for tables in which a subject can have several rows."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import cast

import numpy as np

from fedmia.core.arrays import IntArray
from fedmia.game.evaluation_set import EvaluationScope, EvaluationSet
from fedmia.game.game import Game
from fedmia.game.split import MembershipSplit


@dataclass(frozen=True, eq=False)
class GameBySubject(Game):
    """A game on subjects. A subject's rows have one role and one client, and share its weight."""

    @cached_property
    def _subject_game(self) -> Game:
        population = self.population.aggregate_by_subject()
        return Game(population, self.settings, self.partition, self.seed)

    @property
    def _subject_ids(self) -> IntArray:
        return cast(IntArray, self.population.subjects)

    def sample_split(self, trial: int) -> MembershipSplit:
        return _expand_to_rows(self._subject_game.sample_split(trial), self._subject_ids)

    def prefetch_splits(self, trials: range, worker_count: int) -> None:
        self._subject_game.prefetch_splits(trials, worker_count)

    def create_evaluation_set(
        self, trial: int, split: MembershipSplit, scope: EvaluationScope
    ) -> EvaluationSet:
        subject_scope = EvaluationScope(self._scale_row_limit(scope.candidates), scope.participant)
        subject_set = self._subject_game.create_evaluation_set(
            trial, self._subject_game.sample_split(trial), subject_scope
        )
        row_indices = self.select_candidates(scope.candidates)
        subject_indices = np.searchsorted(subject_set.row_indices, self._subject_ids[row_indices])
        return EvaluationSet(
            row_indices,
            _expand_to_rows(subject_set.split, subject_indices),
            partial(_select_target_clients, subject_set, subject_indices),
        )

    def select_candidates(self, max_count: int | None) -> IntArray:
        """Return all row indices of a sample of subjects that has `max_count` rows on average."""
        subject_ids = self._subject_game.select_candidates(self._scale_row_limit(max_count))
        return np.flatnonzero(np.isin(self._subject_ids, subject_ids))

    def _scale_row_limit(self, max_row_count: int | None) -> int | None:
        """Convert a limit on rows to a limit on subjects."""
        if not max_row_count:
            return max_row_count
        subject_count = int(self._subject_ids.max() + 1)
        return max(2, max_row_count * subject_count // len(self._subject_ids))


def _select_target_clients(subject_set: EvaluationSet, subject_indices: IntArray) -> IntArray:
    return subject_set.target_client_ids[subject_indices]


def _expand_to_rows(split: MembershipSplit, subject_indices: IntArray) -> MembershipSplit:
    """Convert a split of subjects to a split of rows, given each row's index into `split`."""
    return MembershipSplit(
        roles=split.roles[subject_indices],
        groups=split.groups[subject_indices],
        clients=split.clients[subject_indices],
        weights=split.weights[subject_indices] / np.bincount(subject_indices)[subject_indices],
        client_count=split.client_count,
    )
