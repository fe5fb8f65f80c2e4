"""Clipping and noise for client-level DP. All functions modify a stack of weights in place."""

import torch
from torch import Tensor

from fedmia.core.arrays import FloatArray, IntArray
from fedmia.federation.shared_layout import SharedLayout
from fedmia.federation.stack import FederationStack
from fedmia.training.job_stack import create_column
from fedmia.training.streams import NoiseStreams


def protect_updates(
    weights: Tensor,
    sent_weights: Tensor,
    stack: FederationStack,
    client_indices: IntArray,
    round_number: int,
    layout: SharedLayout | None = None,
) -> None:
    """Apply local DP and the clip of central DP to the clients' replies.

    Args:
        weights: (clients, size) trained weights.
        sent_weights: (clients, size) weights from which the clients started.
        stack: Provides the `local` and `central` mechanisms.
        client_indices: The (clients,) indices in `stack`.
        round_number: The round, from 1.
        layout: The local layers, which are 0 in both arguments and stay 0.
    """
    federation_indices = client_indices // stack.client_count
    if local := stack.local:
        clip_updates(weights, sent_weights, local.clips[federation_indices])
        seeds = stack.get_release_seeds(client_indices, round_number)
        add_noise(weights, seeds, local.noise_deviations[federation_indices])
        if layout:
            layout.clear_local(weights)
    # The clients clip too, because under secure aggregation the server cannot. An adaptive clip
    # is applied only by `AdaptiveMean`, which needs the norms before clipping.
    if (central := stack.central) and not central.first.adaptive_clip:
        clip_updates(weights, sent_weights, central.clips[federation_indices])


def add_noise_shares(
    weights: Tensor, stack: FederationStack, client_indices: IntArray, round_number: int
) -> None:
    """Add each client's share of the Gaussian noise of distributed DP, if the stack has any."""
    central = stack.central
    if central and central.first.shares and not central.first.discretization:
        seeds = stack.get_share_seeds(client_indices, round_number)
        add_noise(weights, seeds, central.share_deviations[client_indices // stack.client_count])


def clip_updates(weights: Tensor, sent_weights: Tensor, max_norms: FloatArray) -> Tensor:
    """Project row i of `weights` onto the L2 ball of radius `max_norms[i]` at `sent_weights`.

    Returns:
        The (models,) norms of the updates before clipping.
    """
    deltas = weights.sub_(sent_weights)
    norms: Tensor = torch.linalg.vector_norm(deltas, dim=1, keepdim=True)
    factors = (create_column(max_norms, weights.device) / norms).clamp_(max=1)
    torch.addcmul(sent_weights, deltas, factors, out=weights)
    return norms[:, 0]


def add_noise(weights: Tensor, seeds: IntArray, standard_deviations: FloatArray) -> None:
    """Add Gaussian noise to (models, size) `weights`, with one seed and deviation per row."""
    if standard_deviations.any():
        noise = torch.empty_like(weights)
        NoiseStreams(seeds, standard_deviations, weights.device).fill(noise)
        weights.add_(noise)
