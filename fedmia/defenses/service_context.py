"""The data from which a defense fits its prediction service."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from fedmia.core.arrays import IntArray
from fedmia.core.errors import TrainingError

if TYPE_CHECKING:
    from torch import Tensor

type Predictor = Callable[[Tensor], Tensor]
"""Maps (rows, features) features to (rows, classes) logits."""


@dataclass(frozen=True)
class ServiceContext:
    """The argument of `Defense.fit_service`: one trial's data and final model.

    The tensors cover the whole table and are on the training device. Do not modify them.
    """

    rng: np.random.Generator
    """The generator for all randomness in `fit_service`."""
    features: Tensor
    """The (rows, features) encoded features."""
    feature_spans: Tensor
    """The (features,) range of each feature; 1 under min-max scaling."""
    labels: Tensor
    """The (rows,) class indices."""
    logits: Tensor
    """The final model's (rows, classes) logits, before any output defense."""
    members: Sequence[IntArray]
    """The table row indices of each client's members."""
    reserves: Sequence[IntArray]
    """The table row indices of each client's reserve; empty unless the defense sets
    `uses_reserve`."""
    train_models: Callable[[Sequence[Sequence[IntArray]]], list[Predictor]]
    """Trains one model per entry, which holds each client's row indices, and returns functions from
    (rows, features) features to (rows, classes) logits. Each model is a federation with the cell's
    settings and hooks, new initial weights, and no DP mechanism or input transform."""

    def split_members(self, shard_count: int) -> list[list[IntArray]]:
        """Split each client's members at random into disjoint shards of nearly equal size.

        Args:
            shard_count: The number of shards.

        Returns:
            For each shard, each client's row indices, as `train_models` takes them.

        Raises:
            TrainingError: If there are fewer members than shards.
        """
        shards: list[list[IntArray]] = [[] for _ in range(shard_count)]
        member_count = 0
        for row_indices in map(self.rng.permutation, self.members):
            # The offset spreads the remainders, so that small clients fill every shard.
            for shard_index, shard in enumerate(shards):
                shard.append(row_indices[(shard_index - member_count) % shard_count :: shard_count])
            member_count += len(row_indices)
        if member_count < shard_count:
            raise TrainingError(
                f"the defense requires at least {shard_count} members, one per shard, got "
                f"{member_count}. Increase game.members."
            )
        return shards
