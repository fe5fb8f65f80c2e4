"""The recurrences that turn each round's independent noise g into DP-FTRL's noise w = C⁻¹g."""

from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from fedmia.privacy.components import BandedCorrelation, BltCorrelation, Correlation


class NoiseFilter(Protocol):
    """A linear filter over the rounds, applied to each entry separately."""

    def correlate(self, noise: Tensor) -> None:
        """Overwrite the next round's contiguous `noise` g with w."""


class _BandedFilter:
    """Stores the last `bands - 1` outputs in a ring buffer."""

    def __init__(self, correlation: BandedCorrelation, round_count: int, noise: Tensor) -> None:
        self._coefficients = correlation.compute_coefficients(min(correlation.bands, round_count))
        self._outputs = noise.new_zeros(len(self._coefficients) - 1, noise.numel())
        self._round_index = 0

    def correlate(self, noise: Tensor) -> None:
        length = len(self._outputs)
        if not length:
            return
        lags = (self._round_index - 1 - np.arange(length)) % length + 1
        coefficients = torch.from_numpy(self._coefficients[lags]).to(noise)
        flat_noise = noise.view(-1).addmv_(self._outputs.T, coefficients, alpha=-1)
        self._outputs[self._round_index % length] = flat_noise
        self._round_index += 1


class _BltFilter:
    def __init__(self, correlation: BltCorrelation, noise: Tensor) -> None:
        self._decays = noise.new_tensor(correlation.decays)[:, None]
        self._scales = noise.new_tensor(correlation.scales)
        self._buffers = noise.new_zeros(len(correlation.decays), noise.numel())

    def correlate(self, noise: Tensor) -> None:
        flat_noise = noise.view(-1).addmv_(self._buffers.T, self._scales, alpha=-1)
        self._buffers.mul_(self._decays).add_(flat_noise)


def create_noise_filter(correlation: Correlation, round_count: int, noise: Tensor) -> NoiseFilter:
    """Return a filter with zero state, for tensors with the shape and device of `noise`."""
    if isinstance(correlation, BandedCorrelation):
        return _BandedFilter(correlation, round_count, noise)
    return _BltFilter(correlation, noise)
