"""The client sampler that enforces a mechanism's participation limits."""

import numpy as np

from fedmia.core.arrays import IntArray
from fedmia.core.errors import TrainingError
from fedmia.core.randomness import StreamId, create_rng
from fedmia.privacy.components import ParticipationLimits


class CohortSampler:
    """Draws each round's cohort uniformly from the clients that `limits` allow.

    It stores only the latest round. A request for an earlier one repeats the draws from round 1.
    """

    def __init__(
        self, limits: ParticipationLimits, client_count: int, seed: int, trial: int
    ) -> None:
        self._limits = limits
        self._client_count = client_count
        self._seed = seed
        self._trial = trial
        self._reset()

    def sample_cohort(self, round_number: int) -> IntArray:
        """Return the sorted IDs of the round's clients.

        Raises:
            TrainingError: If the limits allow fewer clients than the cohort size.
        """
        return self.sample_senders(round_number, 0)

    def sample_senders(self, round_number: int, dropout_count: int) -> IntArray:
        """Return `sample_cohort` without `dropout_count` uniformly drawn clients."""
        if round_number < self._round_number:
            self._reset()
        while self._round_number < round_number:
            self._advance_round()
        return np.sort(self._shuffled_cohort[dropout_count:])

    def _reset(self) -> None:
        self._round_number = 0
        self._next_allowed_rounds = np.ones(self._client_count, dtype=np.int64)
        self._round_counts = np.zeros(self._client_count, dtype=np.int64)
        self._shuffled_cohort = np.arange(0)

    def _advance_round(self) -> None:
        limits = self._limits
        round_number = self._round_number + 1
        allowed_ids = np.flatnonzero(
            (self._next_allowed_rounds <= round_number) & (self._round_counts < limits.max_rounds)
        )
        if len(allowed_ids) < limits.cohort_size:
            raise TrainingError(
                f"round {round_number} requires {limits.cohort_size} clients, but "
                f"min_separation={limits.min_separation} and max_rounds={limits.max_rounds} allow "
                f"only {len(allowed_ids)}"
            )
        rng = create_rng(self._seed, StreamId.CLIENT_SAMPLING, self._trial, round_number)
        self._shuffled_cohort = rng.choice(allowed_ids, limits.cohort_size, replace=False)
        self._next_allowed_rounds[self._shuffled_cohort] = round_number + limits.min_separation
        self._round_counts[self._shuffled_cohort] += 1
        self._round_number = round_number
