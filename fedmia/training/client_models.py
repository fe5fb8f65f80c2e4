"""Evaluates each record with the model of its client."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from fedmia.core.arrays import IntArray
from fedmia.models.mlp import MlpSpec, ModelSpec
from fedmia.training.backends.batches import gather_rows
from fedmia.training.backends.network import create_network, predict_in_chunks
from fedmia.training.device import get_stack_capacity
from fedmia.training.tiles import map_by_owner

type WeightSelector = Callable[[Tensor], Tensor]
"""Maps (models,) client IDs to their (models, size) weights."""


def map_by_client(
    function: Callable[[Tensor, Tensor], Sequence[Tensor]],
    select_weights: WeightSelector,
    client_ids: IntArray,
    device: torch.device,
) -> list[Tensor]:
    """Call `function` once per client, and return the (records, ...) results in record order.

    Args:
        function: Maps a client's (size,) weights and the indices of its records to their results.
        select_weights: The clients' models.
        client_ids: The (records,) client of each record.
        device: The device of the arguments of `function`.
    """
    unique_ids, counts = np.unique(client_ids, return_counts=True)
    order = torch.from_numpy(np.argsort(client_ids, kind="stable")).to(device)
    results = [
        function(select_weights(client_id[None])[0], record_indices)
        for client_id, record_indices in zip(
            torch.from_numpy(unique_ids).to(device),
            torch.split(order, counts.tolist()),
            strict=True,
        )
    ]
    inverse_order = order.argsort()
    return [torch.cat(chunks)[inverse_order] for chunks in zip(*results, strict=True)]


def predict_by_client(
    model_spec: ModelSpec, select_weights: WeightSelector, client_ids: IntArray, features: Tensor
) -> Tensor:
    """Return (records, classes) logits for (records, features) `features`; see `map_by_client`."""
    device = features.device
    if not isinstance(model_spec, MlpSpec):
        return map_by_client(
            lambda weights, indices: [predict_in_chunks(model_spec, weights, features[indices]).T],
            select_weights,
            client_ids,
            device,
        )[0]

    def predict_tiles(tile_ids: Tensor, record_indices: Tensor) -> Tensor:
        network = create_network(model_spec, select_weights(tile_ids))
        return network.predict(gather_rows(features, record_indices)).mT

    return map_by_owner(
        predict_tiles,
        client_ids,
        get_tile_capacity=lambda width: get_stack_capacity(model_spec, width, device),
        device=device,
    )
