"""Random numbers for a stack of models. A model's samples do not depend on its stack."""

import warnings
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import count

import numpy as np
import torch
from torch import Tensor

from fedmia.core.arrays import FloatArray, IntArray


class RandomStreams:
    """One stream per model: a torch generator on a CPU, and a Philox key on a GPU.

    Attributes:
        is_per_model: Whether each model is filled by a separate call, which needs `counts`.
    """

    def __init__(self, seeds: IntArray | Sequence[int], device: torch.device) -> None:
        seeds = np.asarray(seeds, dtype=np.int64)
        self.is_per_model = not has_philox_kernel(device)
        if self.is_per_model:
            self._generators = [
                torch.Generator(device).manual_seed(seed) for seed in seeds.tolist()
            ]
        else:
            self._keys = torch.from_numpy(seeds).to(device)
            self._call_indices = count()

    def fill_uniform(self, out: Tensor, counts: Sequence[int]) -> None:
        """Fill at least `out[model, : counts[model]]` with uniform samples from [0, 1)."""
        if not self.is_per_model:
            self._fill_stack(out, None)
            return
        for view, generator in self._split_by_generator(out, counts):
            view.uniform_(generator=generator)

    def fill_normal(self, out: Tensor, counts: Sequence[int]) -> None:
        """Fill at least `out[model, : counts[model]]` with standard normal samples."""
        if not self.is_per_model:
            self._fill_stack(out, out.new_ones(len(out)))
            return
        for view, generator in self._split_by_generator(out, counts):
            view.normal_(generator=generator)

    def _split_by_generator(
        self, out: Tensor, counts: Sequence[int]
    ) -> Iterator[tuple[Tensor, torch.Generator]]:
        width = out.shape[1]
        for row, sample_count, generator in zip(out, counts, self._generators, strict=False):
            yield row if sample_count == width else row[:sample_count], generator

    def _fill_stack(self, out: Tensor, scales: Tensor | None) -> None:
        if not out.is_meta:
            from fedmia.training.philox import fill_random  # Triton exists only on Linux.

            fill_random(out, self._keys, next(self._call_indices), scales)


class NoiseStreams(RandomStreams):
    """Zero-mean Gaussian noise, with one standard deviation per model."""

    def __init__(
        self,
        seeds: IntArray | Sequence[int],
        stds: FloatArray | Sequence[float],
        device: torch.device,
    ) -> None:
        super().__init__(seeds, device)
        self._stds: list[float] = np.asarray(stds).tolist()
        if not self.is_per_model:
            self._scales = torch.from_numpy(np.asarray(stds, dtype=np.float32)).to(device)

    def fill(self, out: Tensor) -> None:
        """Overwrite (models, size) `out` with the noise of the first `len(out)` models."""
        if not self.is_per_model:
            self._fill_stack(out, self._scales)
            return
        for row, std, generator in zip(out, self._stds, self._generators, strict=False):
            row.normal_(0, std, generator=generator)


@cache
def has_philox_kernel(device: torch.device) -> bool:
    """Return whether one call can fill a stack on `device`, as on the meta device of the tests."""
    if device.type != "cuda":
        return device.type == "meta"
    try:
        from fedmia.training.philox import fill_random

        keys = torch.zeros(1, dtype=torch.int64, device=device)
        fill_random(torch.empty(1, 1, dtype=torch.float64, device=device), keys, 0, None)
    except Exception as error:  # Triton's errors have no common base class.
        warnings.warn(
            f"training on this GPU is slow, because Triton cannot compile its random number "
            f"generator ({error}). Install Triton, a C compiler and Python's headers.",
            stacklevel=1,
        )
        return False
    return True
