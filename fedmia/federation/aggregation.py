"""Accumulates a round's replies on the training device and builds the observers' views."""

from itertools import pairwise
from typing import cast

import numpy as np
import torch
from torch import Tensor

from fedmia.core.arrays import IntArray
from fedmia.core.randomness import StreamId, create_rng
from fedmia.federation import client_dp
from fedmia.federation.noisy_mean import NoisyMean
from fedmia.federation.scaffold import ServerVariates
from fedmia.federation.stack import FederationStack
from fedmia.federation.views import ParticipantView, RoundViews, ServerView, SumView
from fedmia.game.evaluation_set import PARTICIPANT
from fedmia.privacy.mechanism import Mechanism
from fedmia.training.job_stack import create_column


class UpdateAccumulator:
    """The weighted mean of one round's client models, for a stack of federations.

    Args:
        stack: The federations.
        sent_weights: (federations, size) global models at the start of the round.
        client_indices: The round's clients, in ascending order.
        noisy_mean: Executes the stack's central mechanism, if it has one.
        variates: The server's side of SCAFFOLD, under that strategy.
        has_listener: Whether `create_views` will be called.
        store_updates: Whether to store the individual updates, which a `ServerView` requires.
    """

    def __init__(
        self,
        stack: FederationStack,
        sent_weights: Tensor,
        client_indices: IntArray,
        *,
        noisy_mean: NoisyMean | None,
        variates: ServerVariates | None,
        has_listener: bool,
        store_updates: bool,
    ) -> None:
        self._stack = stack
        self._sent_weights = sent_weights
        self._client_indices = client_indices
        self._noisy_mean = noisy_mean
        self._variates = variates
        total_counts = np.bincount(
            client_indices // stack.client_count, stack.reported_counts[client_indices], len(stack)
        )
        # Under central DP the divisor is the expected client count, because the actual count is
        # private. A missing client contributes a zero update.
        self._divisors = np.maximum(total_counts, 1)
        if noisy_mean:
            self._divisors = np.full(len(stack), noisy_mean.divisor)
        missing_fractions = create_column(1 - total_counts / self._divisors, stack.device)
        self._mean_weights = sent_weights * missing_fractions
        self._released_weights = self._mean_weights
        self._participant_contributions = torch.zeros_like(sent_weights) if has_listener else None
        self._updates = None
        if store_updates:
            self._updates = sent_weights.new_empty(len(client_indices), sent_weights.shape[1])

    def add_replies(self, client_indices: IntArray, weights: Tensor) -> None:
        """Add the clients' (clients, size) `weights` to the means. Overwrites `weights`."""
        stack = self._stack
        federation_indices, client_ids = np.divmod(client_indices, stack.client_count)
        fractions = stack.reported_counts[client_indices] / self._divisors[federation_indices]
        if self._noisy_mean:
            self._noisy_mean.receive_replies(client_indices, weights)
        if self._updates is not None or self._variates:
            updates = self._sent_weights[stack.to_device(federation_indices)].sub_(weights)
            if self._variates:
                self._variates.receive_updates(client_indices, updates)
            if self._updates is not None:
                update_indices = np.searchsorted(self._client_indices, client_indices)
                self._updates.index_copy_(0, stack.to_device(update_indices), updates)
        row_indices = np.flatnonzero(client_ids == PARTICIPANT)
        if self._participant_contributions is not None and len(row_indices):
            owner_indices = stack.to_device(federation_indices[row_indices])
            updates = self._sent_weights[owner_indices].sub_(weights[stack.to_device(row_indices)])
            updates.mul_(create_column(fractions[row_indices], weights.device))
            self._participant_contributions.index_copy_(0, owner_indices, updates)
        stack.add_by_federation(self._mean_weights, client_indices, weights, fractions)

    def compute_noisy_mean(self, round_number: int) -> Tensor:
        """Return the (federations, size) mean models.

        Under central DP they include the noise, even for a round without clients.
        """
        if noisy_mean := self._noisy_mean:
            if self._stack.federations[0].injected_canaries:
                canary_sums = self._sum_canaries(noisy_mean, round_number)
                noisy_mean.add_canaries(self._mean_weights, canary_sums)
            self._released_weights = noisy_mean.release(self._mean_weights)
        return self._released_weights

    def create_views(self, sent_weights: Tensor, next_weights: Tensor) -> list[RoundViews]:
        """Return the views per federation.

        Args:
            sent_weights: The (federations, size) global models that the observers get as `sent`.
            next_weights: The same after the round.
        """
        stack = self._stack
        contributions = cast(Tensor, self._participant_contributions)
        if not stack.settings.strategy.is_weighted_mean:
            contributions.zero_()
        elif self._noisy_mean and self._noisy_mean.hides_updates:
            contributions.sub_(self._noisy_mean.compute_known_noise("participant"))
        participant_views = map(ParticipantView, sent_weights, next_weights, contributions)
        boundaries = np.searchsorted(
            self._client_indices, stack.client_count * np.arange(len(stack) + 1)
        )
        chunks = [slice(*bounds) for bounds in pairwise(boundaries.tolist())]
        client_ids = self._client_indices % stack.client_count
        counts = stack.reported_counts[self._client_indices]
        sends_counts = stack.federations[0].sends_counts
        server_views: list[ServerView | SumView]
        if self._updates is None:
            mean_updates = self._sent_weights - self._get_observed_means()
            server_views = [
                SumView(sent, client_ids[chunk].tolist(), mean_update)
                for sent, chunk, mean_update in zip(sent_weights, chunks, mean_updates, strict=True)
            ]
        else:
            server_views = [
                ServerView(
                    sent,
                    client_ids[chunk].tolist(),
                    self._updates[chunk],
                    counts[chunk].tolist() if sends_counts else None,
                )
                for sent, chunk in zip(sent_weights, chunks, strict=True)
            ]
        return list(map(RoundViews, participant_views, server_views))

    def _get_observed_means(self) -> Tensor:
        """Return the mean models without the noise that the server adds or knows."""
        if self._noisy_mean and self._noisy_mean.hides_updates:
            return self._released_weights - self._noisy_mean.compute_known_noise("server")
        return self._mean_weights

    def _sum_canaries(self, noisy_mean: NoisyMean, round_number: int) -> Tensor:
        """Sum one client per sampled canary, whose update is 0 except at its coordinate."""
        sums = torch.zeros_like(self._mean_weights)
        for index, federation in enumerate(self._stack.federations):
            clips = noisy_mean.clips[[index]]
            canaries = federation.create_canaries(None, round_number, clips[0])
            if canaries is None:
                continue
            central = cast(Mechanism, federation.central)
            if central.participation:
                client_ids = canaries.coordinates % self._stack.client_count
                is_sampled = np.isin(client_ids, federation.sample_cohort(round_number))
                coordinates = canaries.coordinates[is_sampled]
            else:
                rng = create_rng(federation.seed, StreamId.AUDIT, federation.trial, round_number)
                coordinates = canaries.sample_coordinates(central.sampling_rate, rng)
            # An update with one non-zero entry is clipped like a model with one weight.
            deltas = sums.new_full((len(coordinates), 1), -canaries.value)
            client_dp.clip_updates(deltas, torch.zeros_like(deltas), clips)
            sums[index].index_add_(0, self._stack.to_device(coordinates), deltas[:, 0])
        return sums
