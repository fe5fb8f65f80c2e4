"""Per-record gradient clipping, shared by all backends and by audit canaries."""

from typing import cast

import numpy as np
import torch
from torch import Tensor

from fedmia.training.canaries import Canaries
from fedmia.training.job import LocalTrainingJob

# As in Opacus, to avoid dividing by zero for a zero gradient.
_NORM_EPSILON = 1e-6


def compute_clip_factors(norms: Tensor, clip: Tensor) -> Tensor:
    """Return min(1, clip / norm) for (models, records) `norms`, which is overwritten."""
    return (clip / norms.add_(_NORM_EPSILON)).clamp_(max=1)


def add_canaries(
    gradient: Tensor, job: LocalTrainingJob, rng: np.random.Generator, clip: Tensor | None
) -> None:
    """Add `job.canaries` to a (size,) `gradient`, sampled, clipped and scaled like records."""
    canaries = cast(Canaries, job.canaries)
    coordinates = torch.from_numpy(canaries.sample_coordinates(job.mechanism.sampling_rate, rng))
    values = gradient.new_full(coordinates.shape, canaries.value)
    if clip is not None:
        values *= compute_clip_factors(values.abs(), clip)
    gradient.index_add_(
        0, coordinates.to(gradient.device), values, alpha=1 / job.expected_batch_size
    )
