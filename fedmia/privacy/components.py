"""The optional components of a client-level `Mechanism`. All are immutable data."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from fedmia.core.arrays import FloatArray

# The modulus spans this many standard deviations of the sum on each side of 0.
_MODULUS_DEVIATIONS = 5


@dataclass(frozen=True, kw_only=True)
class ParticipationLimits:
    """The limits that the client sampler enforces in place of Poisson sampling.

    Each round's cohort is `cohort_size` clients, drawn uniformly from those that the limits allow.
    The draw includes clients without members, whose update is 0, so it depends on no data. The
    accountant treats the cohorts as public.

    Attributes:
        cohort_size: The number of clients per round, and the divisor of the sum.
        min_separation: After round t, a client's next round is at least t + `min_separation`.
        max_rounds: The maximum number of rounds of one client.
    """

    cohort_size: int
    min_separation: int
    max_rounds: int

    @classmethod
    def from_cohorts(
        cls,
        client_count: int,
        cohort_size: int,
        round_count: int,
        min_separation: int | None = None,
    ) -> Self:
        """Return limits with `min_separation`, by default the largest that fills each cohort."""
        separation = min_separation or client_count // cohort_size
        max_rounds = math.ceil(round_count / separation)
        return cls(cohort_size=cohort_size, min_separation=separation, max_rounds=max_rounds)


@dataclass(frozen=True, kw_only=True)
class NoiseShares:
    """Noise that the clients add in equal shares, under secure aggregation.

    Each share has 1 / `cohort_size` of the variance of the sum's nominal noise.

    Attributes:
        dropout_count: The number of clients per cohort, drawn uniformly, that send neither an
            update nor a share. Each other client sends a share, even if it has no members.
        colluder_count: The number of shares per round that the server and the participant know.
            They are those of the remaining clients with the lowest IDs.
    """

    dropout_count: int = 0
    colluder_count: int = 0

    def count_unknown_shares(self, cohort_size: int, observer: str) -> int:
        """Return the number of shares in a round's sum that `observer` does not know."""
        known_counts = {"server": self.colluder_count, "participant": max(1, self.colluder_count)}
        # The attacked client's own share is never known.
        return max(1, cohort_size - self.dropout_count - known_counts.get(observer, 0))


@dataclass(frozen=True, kw_only=True)
class Discretization:
    """The integer encoding of the Skellam mechanism (Agarwal et al. 2021).

    A client multiplies its clipped update by `Mechanism.scale`, applies a public random orthogonal
    transform, and repeats stochastic rounding until the L2 norm is at most
    `Mechanism.max_rounded_norm`. It adds a Skellam share. The server sums modulo 2^`bits`.

    Attributes:
        bits: The number of bits per coordinate.
        dimension: An upper bound on the number of rounded coordinates, padding included.
    """

    bits: int
    dimension: int

    def compute_scaled_clip(self, cohort_size: int, noise_multiplier: float) -> float:
        """Return the largest clip, in integer units, at which the sum rarely wraps around.

        It is 0 if the rounding errors alone exceed the modulus.
        """
        available_variance = (2 ** (self.bits - 1) / _MODULUS_DEVIATIONS) ** 2 - cohort_size / 4
        relative_variance = cohort_size**2 / self.dimension + noise_multiplier**2
        return math.sqrt(max(0, available_variance) / relative_variance)

    def compute_max_norm(self, scaled_clip: float) -> float:
        """Return the L2 norm that one rounding exceeds with probability at most e^(−1/2)."""
        root_dimension = math.sqrt(self.dimension)
        squared_norm = scaled_clip**2 + self.dimension / 4 + scaled_clip + root_dimension / 2
        return min(scaled_clip + root_dimension, math.sqrt(squared_norm))


@dataclass(frozen=True, kw_only=True)
class AdaptiveClip:
    """A clip that tracks a quantile of the update norms (Andrew et al. 2021).

    Each of a round's clients sends +1/2 if its update's norm is at most the round's clip, and
    otherwise −1/2. The server adds noise with `Mechanism.count_deviation` to their sum, and passes
    the result to `compute_next_clips`.

    Attributes:
        quantile: The target fraction of updates that are not clipped.
        learning_rate: The step size of the clip's logarithm.
        min_count_deviation: The lower limit of `Mechanism.count_deviation`, if there is noise.
    """

    quantile: float = 0.5
    learning_rate: float = 0.2
    min_count_deviation: float

    def compute_next_clips(
        self, clips: FloatArray, noisy_sums: FloatArray, expected_count: float
    ) -> FloatArray:
        """Return the next round's clips, given the expected number of clients per round."""
        # Clamping is post-processing. It limits the effect of the noise in a small cohort.
        fractions = np.clip(noisy_sums / expected_count + 0.5, 0, 1)
        return np.asarray(clips * np.exp(-self.learning_rate * (fractions - self.quantile)))


@dataclass(frozen=True)
class BandedCorrelation:
    """The banded square root of the prefix-sum matrix (Kalinin and Lampert 2024).

    Round t's noise is w_t = g_t − Σ_(j≥1) c_j·w_(t−j), for IID standard Gaussian vectors g.

    Attributes:
        bands: The number of non-zero coefficients c. 1 gives independent noise.
    """

    bands: int

    def compute_coefficients(self, round_count: int) -> FloatArray:
        """Return the (round_count,) first column c of the Toeplitz matrix C, with w = C⁻¹g."""
        coefficients = np.append(1.0, np.cumprod(1 - 0.5 / np.arange(1, round_count)))
        coefficients[self.bands :] = 0
        return coefficients


@dataclass(frozen=True)
class BltCorrelation:
    """A buffered linear Toeplitz matrix (McMahan et al. 2024).

    Round t's noise is w_t = g_t − Σ_i scales[i]·S_i, for IID standard Gaussian vectors g. Each
    buffer starts at 0, and then becomes S_i ← decays[i]·S_i + w_t.

    Attributes:
        decays: One value from 0 to 1 per buffer.
        scales: One non-negative value per buffer. Their sum is at most 1.
    """

    decays: tuple[float, ...]
    scales: tuple[float, ...]

    def compute_coefficients(self, round_count: int) -> FloatArray:
        """Return the (round_count,) first column c of the Toeplitz matrix C, with w = C⁻¹g."""
        powers = np.array(self.decays) ** np.arange(round_count - 1)[:, None]
        return np.append(1.0, powers @ np.array(self.scales))


Correlation = BandedCorrelation | BltCorrelation
