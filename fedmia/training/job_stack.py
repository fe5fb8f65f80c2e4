"""The jobs of many clients as arrays, so that a round creates no object per client."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedmia.core.arrays import FloatArray, IntArray
from fedmia.privacy.mechanism import Mechanism
from fedmia.training.job import LocalTrainingJob


@dataclass(frozen=True)
class RaggedRows:
    """Row indices per client: client i has `pool[offsets[i] : offsets[i] + counts[i]]`."""

    pool: Tensor
    """On the training device, and shared by all selections."""
    offsets: IntArray
    counts: IntArray

    @classmethod
    def from_arrays(cls, arrays: Sequence[IntArray | tuple[()]], device: torch.device) -> Self:
        """Concatenate one array of row indices per client."""
        counts = np.fromiter(map(len, arrays), np.int64, len(arrays))
        pool = np.concatenate(arrays).astype(np.int64) if counts.any() else np.arange(0)
        return cls(torch.from_numpy(pool).to(device), counts.cumsum() - counts, counts)

    def __getitem__(self, indices: IntArray | slice) -> Self:
        return type(self)(self.pool, self.offsets[indices], self.counts[indices])

    def to_arrays(self) -> list[IntArray]:
        """Return each client's row indices on the host."""
        pool = self.pool.cpu().numpy()
        return [
            pool[offset : offset + count]
            for offset, count in zip(self.offsets, self.counts, strict=True)
        ]


@dataclass(frozen=True, kw_only=True)
class JobStack:
    """The fields of `LocalTrainingJob` and of its mechanism, with one array entry per job."""

    rows: RaggedRows
    reserves: RaggedRows
    member_counts: IntArray
    """The row counts without an audit's canary rows."""
    sampling_rates: FloatArray
    step_counts: IntArray
    clips: FloatArray
    noise_multipliers: FloatArray
    noise_deviations: FloatArray
    batch_seeds: IntArray
    noise_seeds: IntArray
    proximal_mus: FloatArray
    learning_rates: FloatArray | None = None
    """Overrides the trainer's learning rate, for jobs of cells that differ in it."""
    canaries: NDArray[Any] | None = None
    """Each job's `Canaries` or `None`."""

    @classmethod
    def from_jobs(cls, jobs: "Jobs", device: torch.device) -> "JobStack":
        """Convert `jobs`, or return them if they are a stack already."""
        if isinstance(jobs, JobStack):
            return jobs
        return cls(
            rows=RaggedRows.from_arrays([job.rows for job in jobs], device),
            reserves=RaggedRows.from_arrays([job.reserve for job in jobs], device),
            member_counts=np.array([len(job.rows) - job.canary_rows for job in jobs]),
            batch_seeds=np.array([job.batch_seed for job in jobs]),
            noise_seeds=np.array([job.noise_seed for job in jobs]),
            proximal_mus=np.array([job.proximal_mu for job in jobs]),
            canaries=np.array([job.canaries for job in jobs]),
            **tabulate_mechanisms([job.mechanism for job in jobs]),
        )

    def to_jobs(self) -> list[LocalTrainingJob]:
        """Invert `from_jobs`. Each job's mechanism describes this round only."""
        reserves = self.reserves.to_arrays()
        return [
            LocalTrainingJob(
                rows=row_indices,
                mechanism=Mechanism(
                    clip=float(self.clips[index]),
                    noise_multiplier=float(self.noise_multipliers[index]),
                    sampling_rate=float(self.sampling_rates[index]),
                    steps_per_round=int(self.step_counts[index]),
                ),
                batch_seed=int(self.batch_seeds[index]),
                noise_seed=int(self.noise_seeds[index]),
                proximal_mu=float(self.proximal_mus[index]),
                canaries=None if self.canaries is None else self.canaries[index],
                canary_rows=len(row_indices) - int(self.member_counts[index]),
                reserve=reserves[index],
            )
            for index, row_indices in enumerate(self.rows.to_arrays())
        ]

    def __len__(self) -> int:
        return len(self.step_counts)

    def __getitem__(self, indices: IntArray | slice) -> Self:
        fields = {name: array[indices] for name, array in vars(self).items() if array is not None}
        return type(self)(**fields)

    def with_rows(self, rows: RaggedRows, batch_size: int) -> Self:
        """Return jobs that sample `rows` instead, at the same batch size and step counts."""
        rates = np.minimum(1.0, batch_size / rows.counts)
        return replace(self, rows=rows, member_counts=rows.counts, sampling_rates=rates)

    @property
    def expected_batch_sizes(self) -> FloatArray:
        """The divisors of the gradient sums. Canary rows must not change them."""
        return np.asarray(self.sampling_rates * self.member_counts)

    @property
    def is_clipped(self) -> bool:
        """Whether any job clips its records' gradients."""
        return bool((self.clips < np.inf).any())


type Jobs = JobStack | Sequence[LocalTrainingJob]


def tabulate_mechanisms(mechanisms: Sequence[Mechanism]) -> dict[str, Any]:
    """Return the fields of `JobStack` that `mechanisms` determine, by name."""
    return {
        "sampling_rates": np.array([mechanism.sampling_rate for mechanism in mechanisms], float),
        "step_counts": np.array([mechanism.steps_per_round for mechanism in mechanisms]),
        "clips": np.array([mechanism.clip for mechanism in mechanisms], float),
        "noise_deviations": np.array([mechanism.noise_deviation for mechanism in mechanisms]),
        "noise_multipliers": np.array([mechanism.noise_multiplier for mechanism in mechanisms]),
    }


def create_column(values: FloatArray | IntArray, device: torch.device) -> Tensor:
    """Return (models,) `values` as a (models, 1) float32 tensor on `device`."""
    return torch.from_numpy(values.astype(np.float32)[:, None]).to(device)
