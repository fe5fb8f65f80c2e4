"""The specification of one trial's federation, as data that any executor can run."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np

from fedmia.core.arrays import FloatArray, IntArray
from fedmia.core.randomness import StreamId, create_rng
from fedmia.federation.cohorts import CohortSampler
from fedmia.federation.settings import FederationSettings
from fedmia.models.mlp import ModelSpec
from fedmia.privacy.components import NoiseShares, ParticipationLimits
from fedmia.privacy.mechanism import Mechanism
from fedmia.training.canaries import CANARY_CLIP_MULTIPLE, Canaries, get_round_sign


class ClientKey(NamedTuple):
    """Identifies a client within a batch of federations that are trained together."""

    federation_index: int
    client_id: int


class InjectedCanaries(NamedTuple):
    """The gradient canaries that an audit includes in training."""

    coordinates: IntArray
    """The weight index of each canary."""
    host_client_id: int | None
    """The client whose gradients contain the canaries. If `None`, each canary is a client."""
    sign_duration: int = 1
    """The number of rounds after which the canaries' sign changes."""


@dataclass(frozen=True, kw_only=True)
class FederationSpec:
    """One trial's clients, their rows and their mechanisms.

    Clients are numbered from 0 and rounds from 1. A client without members is never sampled.
    """

    settings: FederationSettings
    seed: int
    trial: int
    members: list[IntArray]
    """The table row indices of the members, per client."""
    mechanisms: Mapping[int, Mechanism]
    """The local training mechanism, keyed by a client's member count."""
    local: Mechanism | None = None
    """Local DP: the clipping and noise that each client applies to its update."""
    central: Mechanism | None = None
    """Central or distributed DP: the clipping of each update, and the noise on the sum."""
    dataset_mechanisms: Mapping[int, Mechanism] = field(default_factory=dict)
    """The record-level mechanism that `Defense.prepare` runs, keyed like `mechanisms`."""
    public_counts: IntArray | None = None
    """The (clients,) counts that replace the true member counts under subject-level DP."""
    reserves: Mapping[int, IntArray] = field(default_factory=dict)
    """The reserve row indices by client ID, if a defense uses them."""
    injected_canaries: InjectedCanaries | None = None
    canary_rows: Mapping[int, IntArray] = field(default_factory=dict)
    """Row indices of data canaries by client ID. They affect no count, rate or step count."""
    learning_rate: float | None = None
    """Overrides the trainer's learning rate, in a stack of cells that differ in it."""
    probe_step_counts: Mapping[int, int] = field(default_factory=dict)
    """Overrides the mechanisms' step counts by round number, in a run that is only timed."""
    training_stream: tuple[StreamId, int] = (StreamId.LOCAL_TRAINING, 0)
    """The ID and index of the stream that seeds the batches and the noise."""

    @property
    def rounds(self) -> range:
        """The round numbers, from 1."""
        return range(1, self.settings.rounds + 1)

    @property
    def sends_counts(self) -> bool:
        """Whether replies contain the member count, which client-level DP must withhold."""
        return self.local is None and self.central is None

    def create_initial_weights(self, model_spec: ModelSpec) -> FloatArray:
        """Return the (size,) global weights before round 1."""
        rng = create_rng(self.seed, StreamId.INITIAL_WEIGHTS, self.trial)
        return model_spec.create_initial_weights(rng)

    def get_reported_count(self, client_id: int) -> int:
        """Return the client's aggregation weight: its member count, or 1 under client-level DP."""
        return int(self.member_counts[client_id]) if self.sends_counts else 1

    def sample_participants(self, round_number: int) -> IntArray:
        """Return the sorted IDs of the clients that train in a round.

        Central DP uses Poisson sampling, unless it has participation limits.
        """
        if self.central and self.central.participation:
            sender_ids = self.sample_senders(round_number)
            return sender_ids[self.member_counts[sender_ids] > 0]
        # Flower's sampling would use the global generator and round the client count down.
        eligible_ids = self._eligible_client_ids
        if self.central is None and self.settings.round_size >= len(eligible_ids):
            return eligible_ids
        rng = create_rng(self.seed, StreamId.CLIENT_SAMPLING, self.trial, round_number)
        if self.central is None:
            indices = rng.choice(len(eligible_ids), self.settings.round_size, replace=False)
            return eligible_ids[np.sort(indices)]
        is_sampled = rng.random(len(self.members)) < self.central.sampling_rate
        return eligible_ids[is_sampled[eligible_ids]]

    def sample_cohort(self, round_number: int) -> IntArray:
        """Return the sorted IDs that are drawn under `central.participation`, even empty ones."""
        return self._cohort_sampler.sample_cohort(round_number)

    def sample_senders(self, round_number: int) -> IntArray:
        """Return `sample_cohort` without the clients that drop out."""
        shares = cast(Mechanism, self.central).shares or NoiseShares()
        return self._cohort_sampler.sample_senders(round_number, shares.dropout_count)

    def create_canaries(
        self, host_client_id: int | None, round_number: int, clip: float
    ) -> Canaries | None:
        """Return the round's gradient canaries if their host is `host_client_id`, else `None`."""
        injected = self.injected_canaries
        if injected is None or injected.host_client_id != host_client_id:
            return None
        sign = get_round_sign(round_number, injected.sign_duration)
        return Canaries(injected.coordinates, sign * CANARY_CLIP_MULTIPLE * clip)

    def describe_client(self, client_id: int, round_number: int | None) -> str:
        """Return a label for error messages, such as "client 0 in round 1 of trial 4"."""
        round_label = f" in round {round_number}" if round_number else ""
        return f"client {client_id}{round_label} of trial {self.trial}"

    @cached_property
    def member_counts(self) -> IntArray:
        """The (clients,) member counts, or `public_counts` if there are any."""
        if self.public_counts is not None:
            return self.public_counts
        return np.fromiter(map(len, self.members), np.int64, len(self.members))

    @cached_property
    def _cohort_sampler(self) -> CohortSampler:
        limits = cast(ParticipationLimits, cast(Mechanism, self.central).participation)
        return CohortSampler(limits, len(self.members), self.seed, self.trial)

    @cached_property
    def _eligible_client_ids(self) -> IntArray:
        return np.flatnonzero(self.member_counts)
