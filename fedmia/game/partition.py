"""Partitions rows into one pool per client, and allocates member counts to the pools."""

import numpy as np

from fedmia.core.arrays import IntArray
from fedmia.game.arrays import narrow_integers


def partition_iid(row_count: int, client_count: int, rng: np.random.Generator) -> IntArray:
    """Return (rows,) client IDs for equal pools. The first clients get the remainder."""
    client_ids = np.tile(np.arange(client_count), -(-row_count // client_count))[:row_count]
    rng.shuffle(client_ids)
    return client_ids


def partition_by_group(
    groups: IntArray, member_groups: IntArray, rng: np.random.Generator, *, shuffle: bool
) -> IntArray:
    """Return (rows,) client IDs, with one client per member group.

    Args:
        groups: The (rows,) group indices, all of which are in `member_groups`.
        member_groups: The (clients,) group indices.
        rng: The generator of the shuffle.
        shuffle: Whether the clients are in random order, rather than that of `member_groups`.
    """
    # Sampled in either case, so that `shuffle` does not change which rows become members.
    permutation = rng.permutation(len(member_groups))
    client_id_by_group = np.zeros(member_groups.max() + 1, dtype=np.int64)
    client_id_by_group[member_groups] = permutation if shuffle else np.arange(len(member_groups))
    return client_id_by_group[groups]


def partition_with_label_skew(
    labels: IntArray, client_count: int, alpha: float, rng: np.random.Generator
) -> IntArray:
    """Return (rows,) client IDs, with each class in Dirichlet(α) proportions (Hsu et al. 2019)."""
    client_ids = np.empty(len(labels), dtype=np.int64)
    for label in np.unique(labels):
        row_mask = labels == label
        row_counts = rng.multinomial(row_mask.sum(), rng.dirichlet(np.full(client_count, alpha)))
        client_ids[row_mask] = rng.permutation(np.repeat(np.arange(client_count), row_counts))
    return client_ids


def allocate_evenly(total: int, client_count: int) -> IntArray:
    """Return (clients,) counts that sum to `total`. The first clients get the remainder."""
    return total // client_count + (np.arange(client_count) < total % client_count)


def allocate_proportionally(total: int, sizes: IntArray) -> IntArray:
    """Return counts that sum to `total`, in proportion to `sizes`, by largest remainder."""
    counts, remainders = np.divmod(total * sizes, sizes.sum())
    counts[np.argsort(-remainders, kind="stable")[: total - counts.sum()]] += 1
    return np.asarray(counts)


def sample_ranks(pool_ids: IntArray, rng: np.random.Generator) -> IntArray:
    """Return each row's index in a uniformly random permutation of its pool."""
    permutation = rng.permutation(len(pool_ids))
    order = permutation[np.argsort(narrow_integers(pool_ids)[permutation], kind="stable")]
    pool_sizes = np.bincount(pool_ids)
    pool_starts = np.cumsum(pool_sizes) - pool_sizes
    ranks = np.empty(len(pool_ids), dtype=np.int64)
    ranks[order] = np.arange(len(pool_ids)) - np.repeat(pool_starts, pool_sizes)
    return ranks
