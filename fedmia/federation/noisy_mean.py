"""Executes the mechanisms that add noise to the sum of the updates, for a stack of federations."""

from typing import ClassVar, cast

import numpy as np
import torch
from torch import Tensor

from fedmia.core.arrays import BoolArray, FloatArray, IntArray
from fedmia.core.randomness import StreamId, create_rng
from fedmia.federation import client_dp
from fedmia.federation.correlated_noise import NoiseFilter, create_noise_filter
from fedmia.federation.shared_layout import SharedLayout
from fedmia.federation.stack import FederationStack, ReleaseParameters
from fedmia.game.evaluation_set import PARTICIPANT
from fedmia.privacy.components import AdaptiveClip, NoiseShares
from fedmia.privacy.observers import Observer

# An adaptive clip stays where its square is a normal float32 number.
_CLIP_RANGE = (1e-12, 1e12)
_MAX_SHARE_VALUES_PER_CHUNK = 2**22


class NoisyMean:
    """The server adds independent or correlated Gaussian noise to the sum of the clipped updates.

    A round calls `begin_round`, `receive_replies` for each stack of clients, and `release`.

    Attributes:
        hides_updates: Whether the server sees only the noisy sum.
        clips: The (federations,) clips of the current round.
        divisor: The number of clients per round, or its expected value.
    """

    hides_updates: ClassVar[bool] = False

    def __init__(self, stack: FederationStack, layout: SharedLayout) -> None:
        self._stack = stack
        self._layout = layout
        self._central = cast(ReleaseParameters, stack.central)
        self._noise_filter: NoiseFilter | None = None
        self.clips: FloatArray = self._central.clips
        limits = self._central.first.participation
        self.divisor = limits.cohort_size if limits else stack.settings.round_size

    def begin_round(self, sent_weights: Tensor, round_number: int) -> None:
        """Start a round in which the clients train from the (federations, size) `sent_weights`."""
        self._sent_weights = sent_weights
        self._round_number = round_number

    def enforce_clip(self, client_indices: IntArray, weights: Tensor) -> None:
        """Clip replies from messages, because the guarantee must hold even if a client did not."""
        self._clip_replies(client_indices, weights)

    def receive_replies(self, client_indices: IntArray, weights: Tensor) -> None:
        """Process the (clients, size) replies in place, before they enter the mean."""

    def add_canaries(self, means: Tensor, canary_sums: Tensor) -> None:
        """Add the (federations, size) sums of an audit's clipped canaries to `means` in place."""
        means.add_(self._layout.clear_local(canary_sums), alpha=1 / self.divisor)

    def release(self, means: Tensor) -> Tensor:
        """Return the (federations, size) noisy means, given the `means` of the replies."""
        central = self._central
        noise = torch.zeros_like(means)
        client_dp.add_noise(
            noise,
            self._stack.get_release_seeds(None, self._round_number),
            central.noise_deviations * (self.clips / central.clips) / self.divisor,
        )
        if correlation := central.first.correlation:
            self._noise_filter = self._noise_filter or create_noise_filter(
                correlation, self._stack.settings.rounds, noise
            )
            self._noise_filter.correlate(noise)
        return self._layout.clear_local(noise).add_(means)

    def compute_known_noise(self, observer: Observer) -> Tensor:
        """Return the noise in the released means that `observer` knows, if `hides_updates`.

        It excludes any noise in the observer's own reply.
        """
        raise NotImplementedError

    def _clip_replies(self, client_indices: IntArray, weights: Tensor) -> Tensor:
        federation_indices = client_indices // self._stack.client_count
        sent_weights = self._sent_weights[self._stack.to_device(federation_indices)]
        return client_dp.clip_updates(weights, sent_weights, self.clips[federation_indices])


class AdaptiveMean(NoisyMean):
    """Moves the clip towards a quantile of the update norms after each round."""

    def __init__(self, stack: FederationStack, layout: SharedLayout) -> None:
        super().__init__(stack, layout)
        self._next_clips = self.clips

    def begin_round(self, sent_weights: Tensor, round_number: int) -> None:
        super().begin_round(sent_weights, round_number)
        self.clips = self._next_clips
        self._client_indices: list[IntArray] = [np.arange(0)]
        self._norms = [sent_weights.new_zeros(0)]

    def enforce_clip(self, client_indices: IntArray, weights: Tensor) -> None:
        """Do nothing, because `receive_replies` clips."""

    def receive_replies(self, client_indices: IntArray, weights: Tensor) -> None:
        self._client_indices.append(client_indices)
        self._norms.append(self._clip_replies(client_indices, weights))

    def release(self, means: Tensor) -> Tensor:
        noisy_sums = self.query_quantile(
            np.concatenate(self._client_indices) // self._stack.client_count,
            torch.cat(self._norms).cpu().numpy(),
            self._round_number,
        )
        adaptive_clip = cast(AdaptiveClip, self._central.first.adaptive_clip)
        next_clips = adaptive_clip.compute_next_clips(self.clips, noisy_sums, self.divisor)
        self._next_clips = next_clips.clip(*_CLIP_RANGE)
        return super().release(means)

    def query_quantile(
        self, federation_indices: IntArray, norms: FloatArray, round_number: int
    ) -> FloatArray:
        """Return the (federations,) noisy sums of +1/2 per norm within the clip, and else −1/2.

        Args:
            federation_indices: The federation of each of a round's updates.
            norms: Their L2 norms before clipping.
            round_number: Selects the noise.
        """
        votes = (norms <= self.clips[federation_indices]) - 0.5
        noise = [
            create_rng(spec.seed, StreamId.CLIP_QUANTILE, spec.trial, round_number).normal(
                scale=mechanism.count_deviation
            )
            for spec, mechanism in zip(
                self._stack.federations, self._central.mechanisms, strict=True
            )
        ]
        return np.bincount(federation_indices, votes, len(self._stack)) + np.array(noise)


class DistributedMean(NoisyMean):
    """Each reply contains a share of the noise, and the server sees only their sum."""

    hides_updates: ClassVar[bool] = True

    def begin_round(self, sent_weights: Tensor, round_number: int) -> None:
        super().begin_round(sent_weights, round_number)
        federations = self._stack.federations
        self._sender_ids = np.stack([spec.sample_senders(round_number) for spec in federations])
        self._has_members = np.stack(
            [
                spec.member_counts[sender_ids] > 0
                for spec, sender_ids in zip(federations, self._sender_ids, strict=True)
            ]
        )

    def enforce_clip(self, client_indices: IntArray, weights: Tensor) -> None:
        """Do nothing, because clipping a reply would shrink its share of the noise."""

    def release(self, means: Tensor) -> Tensor:
        # A client without members is not sent a request, but its share must not be missing.
        return self._average_shares(~self._has_members).add_(means)

    def compute_known_noise(self, observer: Observer) -> Tensor:
        is_known = self._find_colluders()
        if observer == "participant":
            is_known = np.where(self._sender_ids == PARTICIPANT, ~self._has_members, is_known)
        return self._average_shares(is_known)

    def _find_colluders(self) -> BoolArray:
        """Return the (federations, senders) mask of the shares that the server knows."""
        sender_count = self._sender_ids.shape[1]
        shares = cast(NoiseShares, self._central.first.shares)
        known_count = sender_count - shares.count_unknown_shares(self.divisor, "server")
        return np.broadcast_to(np.arange(sender_count) < known_count, self._sender_ids.shape)

    def _average_shares(self, sender_mask: BoolArray) -> Tensor:
        """Repeat the draws of the selected senders, and return their contribution to the means."""
        stack = self._stack
        means = torch.zeros_like(self._sent_weights)
        offsets = stack.client_count * np.arange(len(stack))[:, None]
        client_indices = (offsets + self._sender_ids)[sender_mask]
        chunk_size = max(1, _MAX_SHARE_VALUES_PER_CHUNK // self._layout.size)
        for start in range(0, len(client_indices), chunk_size):
            chunk = client_indices[start : start + chunk_size]
            shares = means.new_zeros(len(chunk), self._layout.size)
            client_dp.add_noise_shares(shares, stack, chunk, self._round_number)
            stack.add_by_federation(means, chunk, shares, np.full(len(chunk), 1 / self.divisor))
        return self._layout.clear_local(means)
