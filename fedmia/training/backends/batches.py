"""Poisson batches for a stack of clients."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedmia.core.arrays import FloatArray, IntArray
from fedmia.training.job_stack import JobStack
from fedmia.training.streams import RandomStreams


@dataclass(frozen=True)
class Batch:
    """One step's batches for the clients that are still training, padded to a common width.

    Attributes:
        rows: (clients, records) table row indices.
        record_mask: (clients, records): 1 for a sampled record, 0 for padding.
    """

    rows: Tensor
    record_mask: Tensor


def gather_rows(table: Tensor, row_indices: Tensor) -> Tensor:
    """Return `table[row_indices]` through `index_select`, which is several times faster."""
    return table.index_select(0, row_indices.flatten()).view(*row_indices.shape, *table.shape[1:])


def sample_poisson_batches(
    jobs: JobStack, steps_per_chunk: int, *, round_widths: bool = False
) -> Iterator[Batch]:
    """Yield one batch per step, which includes each row independently at its client's rate.

    A client's (step, row) pairs form one Bernoulli sequence. Sampling the geometric intervals
    between its successes makes the cost proportional to the sampled records, not to all rows.

    Args:
        jobs: The clients, whose step counts must not increase.
        steps_per_chunk: The number of steps sampled per call. It affects the samples.
        round_widths: Whether to pad large batches to a few distinct widths, because oneDNN
            compiles a kernel for each shape.
    """
    rows = jobs.rows
    device = rows.pool.device
    streams = RandomStreams(jobs.batch_seeds, device)
    columns = np.stack([rows.counts, rows.offsets, jobs.step_counts])[..., None]
    row_counts, client_offsets, step_counts = torch.from_numpy(columns).to(device)
    log_exclusion_rates = torch.from_numpy(-jobs.sampling_rates[:, None]).to(device).log1p_()
    max_step_count = int(jobs.step_counts[0])
    # The number of clients that are still training, by step.
    client_counts = np.searchsorted(-jobs.step_counts, -np.arange(max_step_count)).tolist()
    for start in range(0, max_step_count, steps_per_chunk):
        active = slice(client_counts[start])
        chunk_steps = np.minimum(jobs.step_counts[active] - start, steps_per_chunk)
        sample_counts = _bound_success_counts(
            rows.counts[active] * jobs.sampling_rates[active] * chunk_steps
        ).tolist()
        shape = (len(sample_counts), max(sample_counts))
        uniform = torch.zeros(shape, dtype=torch.float64, device=device)
        streams.fill_uniform(uniform, sample_counts)
        # Unfilled entries give intervals of 1 past the end of the sequence, and are never read.
        intervals = uniform.neg_().log1p_().div_(log_exclusion_rates[active]).long().add_(1)
        success_indices = intervals.cumsum_(1).sub_(1)
        step_indices = torch.arange(int(chunk_steps[0]) + 1, device=device)
        step_offsets = row_counts[active] * step_indices
        boundaries = torch.searchsorted(success_indices, step_offsets)
        is_active = step_indices[:-1] < step_counts[active] - start
        batch_sizes = (boundaries.diff() * is_active).T
        widths = batch_sizes.amax(dim=1).clamp_(min=1).tolist()
        if round_widths:
            widths = [width + -width % max(1, 2 ** width.bit_length() // 32) for width in widths]
        record_indices = torch.arange(max(widths), device=device)
        is_record = record_indices < batch_sizes[..., None]
        gather_indices = boundaries[:, :-1, None] + record_indices
        gather_indices.clamp_(max=success_indices.shape[1] - 1)
        successes = success_indices.gather(1, gather_indices.flatten(1)).view_as(gather_indices)
        local_rows = (successes - step_offsets[:, :-1, None]).transpose(0, 1)
        table_rows = gather_rows(rows.pool, local_rows * is_record + client_offsets[active])
        record_mask = is_record.float()
        for step, width in enumerate(widths):
            selection = (step, slice(client_counts[start + step]), slice(width))
            yield Batch(table_rows[selection], record_mask[selection])


def _bound_success_counts(expected_counts: FloatArray) -> IntArray:
    """Return counts that the numbers of successes reach with probability below 1e-20."""
    return np.ceil(expected_counts + 10 * np.sqrt(expected_counts)).astype(np.int64) + 35
