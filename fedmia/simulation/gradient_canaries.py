"""Injects synthetic gradients, updates or norms into a mechanism, and scores their inclusion."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np
import torch

from fedmia.core.arrays import BoolArray, FloatArray, IntArray
from fedmia.federation.client_dp import protect_updates
from fedmia.federation.flower.transports import create_in_process_transport
from fedmia.federation.noisy_mean import AdaptiveMean, NoisyMean
from fedmia.federation.rounds import create_noisy_mean, run_rounds
from fedmia.federation.shared_layout import create_layout
from fedmia.federation.spec import FederationSpec, InjectedCanaries
from fedmia.federation.stack import FederationStack
from fedmia.federation.views import RoundViews, ServerView, SumView
from fedmia.models.mlp import ModelSpec
from fedmia.planning.plan import CellPlan
from fedmia.privacy.mechanism import Mechanism, Stage
from fedmia.training.canaries import CANARY_CLIP_MULTIPLE, get_round_sign

_MIN_CANARIES_PER_COVARIANCE_ROW = 10
_CPU = torch.device("cpu")


def score_gradient_canaries(
    cell_plan: CellPlan,
    federation: FederationSpec,
    stage: Stage,
    in_mask: BoolArray,
    rng: np.random.Generator,
    device: torch.device,
) -> FloatArray:
    """Inject one-hot gradients at `stage`, and score each by its coordinate in the updates."""
    if stage == "update":
        return _score_canary_clients(federation, in_mask)
    model_spec = cell_plan.model_spec
    indices = create_layout(model_spec, federation.settings.local_layers).shared_indices
    coordinates = rng.choice(
        indices[indices < model_spec.trained_size], len(in_mask), replace=False
    )
    canaries = InjectedCanaries(coordinates[in_mask], None)
    if federation.central and federation.central.correlation:
        # Under correlated noise, contributions with equal signs have the highest sensitivity.
        canaries = canaries._replace(sign_duration=math.ceil(len(federation.rounds) / 2))
    if stage == "step":
        # A canary subject has the maximum number of rows, each sampled independently.
        limits = cell_plan.subject_limits
        canaries = InjectedCanaries(
            canaries.coordinates.repeat(limits.rows_per_subject if limits else 1),
            int(np.argmax(federation.member_counts > 0)),
        )
    federation = replace(federation, injected_canaries=canaries)
    trainer = cell_plan.create_trainer(device)
    transport = create_in_process_transport(trainer, [federation])
    noisy_mean = create_noisy_mean(transport.stack, model_spec)
    listener: _HostUpdateListener | _AggregateListener
    if canaries.host_client_id is None:
        listener = _AggregateListener(coordinates, federation, cast(NoisyMean, noisy_mean))
    else:
        listener = _HostUpdateListener(coordinates, canaries.host_client_id)
    run_rounds(trainer, transport, listener, noisy_mean=noisy_mean)
    return listener.compute_scores()


def score_quantile_canaries(
    federation: FederationSpec, model_spec: ModelSpec, in_mask: BoolArray, rng: np.random.Generator
) -> FloatArray:
    """Audit the query of an adaptive clip. Each canary is the only client of its own federation."""
    sampling_rate = cast(Mechanism, federation.central).sampling_rate
    empty_federation = _replace_clients(federation, 1)
    seeds = rng.integers(2**63, size=len(in_mask)).tolist()
    stack = FederationStack([replace(empty_federation, seed=seed) for seed in seeds], _CPU)
    noisy_mean = cast(AdaptiveMean, create_noisy_mean(stack, model_spec))
    scores = np.zeros(len(in_mask))
    for round_number in federation.rounds:
        sign = get_round_sign(round_number)
        indices = np.flatnonzero(in_mask & (rng.random(len(in_mask)) < sampling_rate))
        norms = noisy_mean.clips[indices] / CANARY_CLIP_MULTIPLE**sign
        scores += sign * noisy_mean.query_quantile(indices, norms, round_number)
    return scores


def _score_canary_clients(federation: FederationSpec, in_mask: BoolArray) -> FloatArray:
    """Audit client-level local DP. Each canary is a client with a scalar update, 0 if excluded."""
    clip = cast(Mechanism, federation.local).clip
    canary_count = len(in_mask)
    scores = torch.zeros(canary_count)
    federation = replace(_replace_clients(federation, canary_count), central=None)
    stack = FederationStack([federation], _CPU)
    for round_number in federation.rounds:
        sign = get_round_sign(round_number)
        weights = -sign * CANARY_CLIP_MULTIPLE * clip * torch.from_numpy(in_mask)[:, None].float()
        client_indices = np.arange(canary_count)
        protect_updates(weights, torch.zeros_like(weights), stack, client_indices, round_number)
        scores -= sign * weights[:, 0]
    return scores.numpy()


def _replace_clients(federation: FederationSpec, client_count: int) -> FederationSpec:
    """Return `federation` with `client_count` clients that have no rows."""
    members: list[IntArray] = [np.arange(0)] * client_count
    return replace(federation, members=members, reserves={}, public_counts=None)


class _HostUpdateListener:
    """Sums the signed canary coordinates of one client's updates."""

    needs_each_update = True

    def __init__(self, coordinates: IntArray, host_client_id: int) -> None:
        self._coordinates = coordinates
        self._host_client_id = host_client_id
        self._scores = np.zeros(len(coordinates))

    def on_round_end(self, round_number: int, views: Sequence[RoundViews]) -> None:
        view = cast(ServerView, views[0].server)
        if self._host_client_id in view.clients:
            update = view.updates[view.clients.index(self._host_client_id)]
            self._scores += get_round_sign(round_number) * update.cpu().numpy()[self._coordinates]

    def compute_scores(self) -> FloatArray:
        return self._scores


class _AggregateListener:
    """Scores the canary coordinates of the global updates, or of the server's noisy sums."""

    needs_each_update = False

    def __init__(
        self, coordinates: IntArray, federation: FederationSpec, noisy_mean: NoisyMean
    ) -> None:
        self._coordinates = coordinates
        self._federation = federation
        self._mechanism = cast(Mechanism, federation.central)
        self._noisy_mean = noisy_mean
        self._scores = np.zeros(len(coordinates))
        self._observations: list[FloatArray] = []
        self._signals: list[FloatArray] = []

    def on_round_end(self, round_number: int, views: Sequence[RoundViews]) -> None:
        [round_views] = views
        if self._noisy_mean.hides_updates:
            update = cast(SumView, round_views.server).mean_update
        else:
            update = round_views.participant.sent - round_views.participant.next_model
        observations = update.cpu().numpy()[self._coordinates] / self._noisy_mean.clips[0]
        canaries = cast(InjectedCanaries, self._federation.injected_canaries)
        signals = np.full(len(observations), get_round_sign(round_number, canaries.sign_duration))
        if self._mechanism.participation:
            # A canary follows the public schedule of one client, so the sampler is audited too.
            client_ids = self._coordinates % len(self._federation.members)
            signals *= np.isin(client_ids, self._federation.sample_cohort(round_number))
        if self._mechanism.has_identical_rounds:
            self._scores += signals * observations
        else:
            self._observations.append(observations)
            self._signals.append(signals.astype(float))

    def compute_scores(self) -> FloatArray:
        if self._mechanism.has_identical_rounds:
            return self._scores
        return _apply_matched_filter(
            np.stack(self._observations), np.stack(self._signals), self._mechanism
        )


def _apply_matched_filter(
    observations: FloatArray, signals: FloatArray, mechanism: Mechanism
) -> FloatArray:
    """Return the (canaries,) z-scores of the (rounds, canaries) `signals` in `observations`."""
    round_count, canary_count = observations.shape
    if mechanism.correlation:
        from scipy.signal import fftconvolve  # Slow to import.

        coefficients = mechanism.correlation.compute_coefficients(round_count)[:, None]
        observations, signals = (
            fftconvolve(coefficients, values, axes=0)[:round_count]
            for values in (observations, signals)
        )
    weights = signals
    if canary_count >= _MIN_CANARIES_PER_COVARIANCE_ROW * round_count:
        # The measured covariance exposes noise that is reused, or correlated in another way.
        moments = observations @ observations.T / canary_count
        ridge = 1e-9 * np.trace(moments) + 1e-30
        weights = np.linalg.solve(moments + ridge * np.eye(round_count), signals)
    norms = np.sqrt((weights * signals).sum(axis=0).clip(min=1e-30))
    return np.asarray((weights * observations).sum(axis=0) / norms)
