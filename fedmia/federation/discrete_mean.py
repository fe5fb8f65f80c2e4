"""The discrete form of distributed DP: rotation, rounding, Skellam noise and a modular sum.

It runs the clients' encoding at the aggregator. A sum of Skellam shares is Skellam, so one draw
replaces all shares that the same observers know, with the same distribution.
"""

import math
from collections.abc import Callable
from functools import cache, lru_cache
from typing import cast

import numpy as np
import torch
from scipy.linalg import dft, hadamard
from torch import Tensor

from fedmia.core.arrays import FloatArray, IntArray
from fedmia.core.errors import TrainingError
from fedmia.core.randomness import StreamId, create_rng
from fedmia.federation.noisy_mean import DistributedMean
from fedmia.federation.shared_layout import SharedLayout
from fedmia.federation.stack import FederationStack
from fedmia.game.evaluation_set import PARTICIPANT
from fedmia.privacy.components import Discretization
from fedmia.privacy.observers import Observer
from fedmia.training.streams import RandomStreams

# Up to here, float32 holds every sum exactly, and resolves the slack of the norm limit.
_MAX_FLOAT32_BITS = 18
_MAX_FACTOR_BITS = 5
# Each attempt fails with probability at most e^(−1/2).
_MAX_ROUNDING_ATTEMPTS = 200
_MAX_TABULATED_VARIANCE = 1e9


class DiscreteMean(DistributedMean):
    """The Skellam mechanism (Agarwal et al. 2021). Integers are held in floating-point tensors."""

    def __init__(self, stack: FederationStack, layout: SharedLayout) -> None:
        super().__init__(stack, layout)
        mechanisms = self._central.mechanisms
        discretization = cast(Discretization, mechanisms[0].discretization)
        self._modulus = 2**discretization.bits
        self._dimension = discretization.dimension
        self._dtype = torch.float32 if discretization.bits <= _MAX_FLOAT32_BITS else torch.float64
        scales = np.array([mechanism.scale for mechanism in mechanisms])
        self._scaled_clips = scales * self.clips
        self._share_variances = np.square(self._central.share_deviations * scales)
        self._max_norms = np.array([mechanism.max_rounded_norm for mechanism in mechanisms])
        signs = [rng.choice([-1, 1], layout.shared_size) for rng in self._create_rngs(0)]
        self._signed_scales = stack.to_device(np.stack(signs) * scales[:, None]).float()

    def begin_round(self, sent_weights: Tensor, round_number: int) -> None:
        super().begin_round(sent_weights, round_number)
        self._sums = sent_weights.new_zeros(len(self._stack), self._dimension, dtype=self._dtype)
        self._rngs = self._create_rngs(round_number)

    def enforce_clip(self, client_indices: IntArray, weights: Tensor) -> None:
        self._clip_replies(client_indices, weights)

    def receive_replies(self, client_indices: IntArray, weights: Tensor) -> None:
        stack = self._stack
        federation_indices = client_indices // stack.client_count
        device_indices = stack.to_device(federation_indices)
        values = self._encode(weights - self._sent_weights[device_indices], device_indices)
        # Errors of float32 may have moved the update slightly beyond the clip.
        clips = stack.to_device(self._scaled_clips[federation_indices, None]).to(values)
        norms = torch.linalg.vector_norm(values, dim=1, keepdim=True)
        values.mul_((clips / norms).clamp_(max=1))
        integers = round_within_norms(
            values,
            self._max_norms[federation_indices],
            stack.get_share_seeds(client_indices, self._round_number),
        )
        stack.add_by_federation(self._sums, client_indices, integers, np.ones(len(integers)))

    def add_canaries(self, means: Tensor, canary_sums: Tensor) -> None:
        values = self._encode(canary_sums, slice(None))
        seeds = np.array([rng.integers(2**32) for rng in self._rngs])
        self._sums += round_within_norms(values, np.full(len(seeds), np.inf), seeds)

    def release(self, means: Tensor) -> Tensor:
        is_colluder = self._find_colluders()
        is_participant = (self._sender_ids == PARTICIPANT) & ~is_colluder
        colluder_noise = self._sample_shares(is_colluder.sum(axis=1))
        self._known_noise = {
            "server": colluder_noise,
            "participant": colluder_noise + self._sample_shares(is_participant.sum(axis=1)),
        }
        sums = self._sample_shares((~is_colluder & ~is_participant).sum(axis=1))
        sums.add_(self._known_noise["participant"]).add_(self._sums)
        half_modulus = self._modulus // 2
        sums.add_(half_modulus).remainder_(self._modulus).sub_(half_modulus)
        return self._decode_means(sums).add_(self._sent_weights)

    def compute_known_noise(self, observer: Observer) -> Tensor:
        return self._decode_means(self._known_noise[observer])

    def _encode(self, updates: Tensor, federation_indices: Tensor | slice) -> Tensor:
        """Scale, pad and rotate (rows, size) `updates`."""
        values = updates.new_zeros(len(updates), self._dimension)
        torch.mul(
            self._layout.select_shared(updates),
            self._signed_scales[federation_indices],
            out=values[:, : self._layout.shared_size],
        )
        return rotate_rows(values).to(self._dtype)

    def _decode_means(self, sums: Tensor) -> Tensor:
        """Invert `_encode` for one sum per federation, and divide by the cohort size."""
        layout = self._layout
        values = rotate_rows(sums.float())[:, : layout.shared_size]
        shared_means = values / (self._signed_scales * self.divisor)
        if not layout.has_local_layers:
            return shared_means
        means = torch.zeros_like(self._sent_weights)
        means[:, layout.shared_indices] = shared_means
        return means

    def _sample_shares(self, share_counts: IntArray) -> Tensor:
        """Return each federation's sum of `share_counts` shares."""
        variances = (share_counts * self._share_variances).tolist()
        if not any(variances):
            return torch.zeros_like(self._sums)
        samples = [
            sample_skellam(variance, self._dimension, rng)
            for variance, rng in zip(variances, self._rngs, strict=True)
        ]
        return self._stack.to_device(np.stack(samples)).to(self._dtype)

    def _create_rngs(self, stream_index: int) -> list[np.random.Generator]:
        return [
            create_rng(spec.seed, StreamId.DISCRETIZATION, spec.trial, stream_index)
            for spec in self._stack.federations
        ]


def rotate_rows(values: Tensor) -> Tensor:
    """Apply a flat orthogonal matrix, which is its own inverse, to (rows, dimension) `values`.

    For a dimension m·2^k with a small odd m, it is the Kronecker product of the Hartley matrix of
    size m and the Hadamard matrix of size 2^k. Padding to a power of two could double the cost.
    """
    row_count, dimension = values.shape
    bit_count = (dimension & -dimension).bit_length() - 1
    # A few dense factors are faster than one butterfly per bit.
    factor_count = math.ceil(bit_count / _MAX_FACTOR_BITS)
    sizes = [2 ** ((bit_count + index) // factor_count) for index in range(factor_count)]
    stride = 1
    for size in (*sizes[::-1], dimension >> bit_count):
        factor = _create_factor(size, values.dtype, values.device)
        if stride == 1:
            values = values.reshape(-1, size) @ factor
        elif size > 1:
            values = factor @ values.reshape(-1, size, stride)
        stride *= size
    return values.reshape(row_count, dimension)


def round_within_norms(values: Tensor, max_norms: FloatArray, seeds: IntArray) -> Tensor:
    """Round (rows, dimension) `values` stochastically, repeating it for a row above its limit.

    Args:
        values: The vectors, which are not modified.
        max_norms: The (rows,) limits on the L2 norms of the results.
        seeds: One seed per row, which alone determines that row's draws.

    Raises:
        TrainingError: If a row is so long that no attempt succeeds.
    """
    pending_indices: IntArray = np.arange(len(values))
    for _ in range(_MAX_ROUNDING_ATTEMPTS):
        has_all_rows = len(pending_indices) == len(values)
        pending_values = values if has_all_rows else values[pending_indices]
        uniform = torch.empty_like(pending_values, dtype=torch.float32)
        RandomStreams(seeds, values.device).fill_uniform(uniform, [values.shape[1]] * len(seeds))
        rounded = uniform.to(values.dtype).add_(pending_values).floor_()
        if has_all_rows:
            integers = rounded
        else:
            integers[pending_indices] = rounded
        norms = torch.linalg.vector_norm(rounded, dim=1, dtype=torch.float64).cpu().numpy()
        is_rejected = norms > max_norms[pending_indices]
        if not is_rejected.any():
            return integers
        pending_indices = pending_indices[is_rejected]
        seeds = np.array(
            [np.random.default_rng(seed).integers(2**32) for seed in seeds[is_rejected]]
        )
    raise TrainingError(
        f"stochastic rounding exceeded the norm {max_norms[pending_indices[0]]:g} in "
        f"{_MAX_ROUNDING_ATTEMPTS} attempts"
    )


def sample_skellam(variance: float, count: int, rng: np.random.Generator) -> IntArray:
    """Return `count` differences of two Poisson variables with mean `variance` / 2.

    Above `_MAX_TABULATED_VARIANCE` they are rounded Gaussians. That is post-processing of the
    Gaussian mechanism, whose Rényi divergence is below the Skellam bound.
    """
    if not variance:
        return np.zeros(count, dtype=np.int64)
    if variance > _MAX_TABULATED_VARIANCE:
        return rng.normal(0, math.sqrt(variance), count).round().astype(np.int64)
    return _create_skellam_sampler(variance)(count, rng)


@lru_cache(maxsize=64)
def _create_skellam_sampler(variance: float) -> Callable[[int, np.random.Generator], IntArray]:
    """Tabulate the distribution for the alias method, which is faster than two Poisson draws."""
    from scipy.stats.sampling import DiscreteAliasUrn  # Slow to import.

    limit = math.ceil(9 * math.sqrt(variance)) + 20  # The remaining mass is below 1e-18.
    length = 2 ** (2 * limit).bit_length()
    half_angles = np.pi * np.fft.rfftfreq(length)
    characteristic_function = np.exp(-2 * variance * np.sin(half_angles) ** 2)
    probabilities = np.fft.irfft(characteristic_function)[np.arange(-limit, limit + 1)]
    urn = DiscreteAliasUrn(probabilities.clip(0))
    return lambda count, rng: urn.rvs(count, random_state=rng).astype(np.int64) - limit


@cache
def _create_factor(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return the orthonormal Hartley matrix for an odd `size`, and else the Hadamard matrix."""
    matrix = (dft(size) * (1 + 1j)).real if size % 2 else hadamard(size)
    return torch.from_numpy(matrix / math.sqrt(size)).to(device, dtype)
