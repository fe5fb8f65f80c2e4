"""The batch gradient of auxiliary dense networks, with DP-SGD if their jobs' mechanisms clip."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from fedmia.training.backends.batched.dense import DenseStack
from fedmia.training.backends.clipping import compute_clip_factors
from fedmia.training.backends.network import Network
from fedmia.training.job_stack import Jobs, JobStack, create_column
from fedmia.training.step import Step
from fedmia.training.streams import NoiseStreams

# The fraction of the clip that a record's one-hot label takes. The gradient keeps 95%.
_LABEL_NORM = 0.3
_GRADIENT_NORM = math.sqrt(1 - _LABEL_NORM**2)


class BackwardPass(NamedTuple):
    """A dense network after `backward`, and its (models, network size) view of the gradient."""

    network: Network
    state: Any
    gradient: Tensor


class GradientEstimator:
    """Averages per-record gradients, and under DP executes one step of the jobs' mechanisms.

    Under DP a record contributes one vector of norm at most the clip: its gradient over all
    networks, followed by its one-hot label. The noisy sums of the labels give the class shares.

    Attributes:
        is_private: Whether the mechanisms clip.
    """

    def __init__(self, jobs: Jobs, class_count: int, device: torch.device) -> None:
        jobs = JobStack.from_jobs(jobs, device)
        self.is_private = jobs.is_clipped
        batch_sizes = jobs.expected_batch_sizes
        self._divisors = create_column(batch_sizes, device)
        self._clips = create_column(jobs.clips, device)
        self._noise = NoiseStreams(jobs.noise_seeds, jobs.noise_deviations / batch_sizes, device)
        self._label_sums = self._clips.new_zeros(len(jobs), class_count)

    def add_batch_gradient(
        self, gradient: Tensor, passes: Sequence[BackwardPass], step: Step
    ) -> None:
        """Add the mean gradient of the members in `step`, with any noise. Call it once per step.

        Args:
            gradient: The (models, size) accumulator, of which `passes` hold views.
            passes: The backward passes of the batch.
            step: The batch.
        """
        mask = step.record_mask
        if not self.is_private:
            self.add_gradient(passes, mask / mask.sum(dim=1, keepdim=True).clamp(min=1))
            return
        scale = mask / self._divisors  # The actual batch size is private.
        self.add_gradient(passes, scale)
        size = gradient.shape[1]
        noise = gradient.new_empty(len(gradient), size + self._label_sums.shape[1])
        self._noise.fill(noise)
        gradient += noise[:, :size]
        label_means = (step.targets * scale[:, None]).sum(dim=2)
        self._label_sums += _LABEL_NORM * self._clips * label_means + noise[:, size:]

    def add_gradient(self, passes: Sequence[BackwardPass], scale: Tensor) -> None:
        """Add per-record gradients times (models, records) `scale`, with any clip and no noise."""
        if self.is_private:
            norms = [
                cast(DenseStack, network).compute_gradient_norms(state)
                for network, state, _ in passes
            ]
            joint_norms = torch.linalg.vector_norm(torch.stack(norms), dim=0)
            scale = scale * compute_clip_factors(joint_norms, _GRADIENT_NORM * self._clips)
        for network, state, gradient in passes:
            network.add_gradient_sum(network.split_parameters(gradient), state, scale=scale)

    def estimate_class_shares(self) -> Tensor:
        """Return the (models, classes) noisy class shares under DP; uniform before any step."""
        sums = self._label_sums.clamp(min=1e-20)
        return sums / sums.sum(dim=1, keepdim=True)
