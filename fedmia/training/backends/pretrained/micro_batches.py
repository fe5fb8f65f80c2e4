"""Divides a batch of sequences into micro-batches of similar length, to avoid padding."""

import numpy as np

from fedmia.core.arrays import IntArray

# Each call reads all weights, which on a CPU takes as long as this many more tokens.
_CALL_COST_IN_TOKENS = 32


def split_by_length(lengths: IntArray, max_tokens: int, max_records: int) -> list[IntArray]:
    """Partition the indices of `lengths` so that padding and calls together cost the least.

    Args:
        lengths: The (records,) positive sequence lengths.
        max_tokens: The maximum size of a padded micro-batch, unless it has one record.
        max_records: The maximum number of records in a micro-batch.

    Returns:
        The record indices of each micro-batch, whose last record is its longest.
    """
    order = np.argsort(lengths, kind="stable")
    distinct_lengths, counts = np.unique(lengths, return_counts=True)
    offsets = np.append(0, counts.cumsum())
    # Entry i is the cheapest partition of the records with the i smallest distinct lengths.
    costs = np.zeros(len(offsets))
    starts = np.zeros(len(offsets), dtype=np.int64)
    for end, length in enumerate(distinct_lengths, start=1):
        candidates = costs[:end] + length * (offsets[end] - offsets[:end]) + _CALL_COST_IN_TOKENS
        starts[end] = candidates.argmin()
        costs[end] = candidates.min()
    micro_batches: list[IntArray] = []
    end = len(distinct_lengths)
    while end:
        indices = order[offsets[starts[end]] : offsets[end]]
        capacity = max(1, min(max_records, max_tokens // int(distinct_lengths[end - 1])))
        micro_batches += np.array_split(indices, -(-len(indices) // capacity))
        end = int(starts[end])
    return micro_batches
