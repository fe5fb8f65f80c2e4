"""Evaluates each row with its client's model, in few calls for any number of clients."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fedmia.core.arrays import IntArray

_MAX_TILE_WIDTH = 256


def map_by_owner(
    function: Callable[[Tensor, Tensor], Tensor],
    owner_indices: IntArray,
    *,
    get_tile_capacity: Callable[[int], int],
    device: torch.device,
) -> Tensor:
    """Group rows into padded tiles of equal width and a single owner, and apply `function`.

    Args:
        function: Maps (tiles,) owner indices and (tiles, width) row indices to (tiles, width, ...).
        owner_indices: The (rows,) owner of each row.
        tiles_at_once: Maps the tile width to the maximum number of tiles per call.
        device: The device of the arguments of `function`.

    Returns:
        (rows, ...) results, in the order of `owner_indices`.
    """
    row_count = len(owner_indices)
    rows_per_owner = np.bincount(owner_indices)
    # At half the mean rows per owner, padding adds 25% typically and 50% at most.
    width = min(_MAX_TILE_WIDTH, math.ceil(row_count / np.count_nonzero(rows_per_owner) / 2))
    tile_counts = -(-rows_per_owner // width)
    padding = tile_counts * width - rows_per_owner
    order = np.argsort(owner_indices, kind="stable")
    padded_indices = np.empty(row_count, dtype=np.int64)
    padding_offsets = np.repeat(np.cumsum(padding) - padding, rows_per_owner)
    padded_indices[order] = np.arange(row_count) + padding_offsets
    row_indices = np.zeros(tile_counts.sum() * width, dtype=np.int64)
    row_indices[padded_indices] = np.arange(row_count)
    tile_owners = np.repeat(np.arange(len(rows_per_owner)), tile_counts)
    chunks = (
        torch.split(torch.from_numpy(array).to(device), get_tile_capacity(width))
        for array in (tile_owners, row_indices.reshape(-1, width))
    )
    results = torch.cat([function(*arguments) for arguments in zip(*chunks, strict=True)])
    return results.flatten(0, 1)[torch.from_numpy(padded_indices).to(device)]
