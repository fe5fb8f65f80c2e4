"""The description of a DP mechanism, which training executes and the accountant evaluates."""

import math
from dataclasses import dataclass, replace
from typing import Literal, cast

from fedmia.privacy.components import (
    AdaptiveClip,
    Correlation,
    Discretization,
    NoiseShares,
    ParticipationLimits,
)
from fedmia.privacy.observers import Observer

Adjacency = Literal["replace_one", "add_remove"]
Unit = Literal["record", "client"]
Stage = Literal["step", "update", "aggregate", "dataset", "output"]
"""What is clipped and noised: each local step, a client's update, the sum of the updates, the
creation of a substitute dataset, or the service's answers."""
ROUND_STAGES: tuple[Stage, ...] = ("step", "update", "aggregate")
"""The stages that run in every round. fedmia executes these itself, so any defense may use them."""

SEES_UPDATES = "the server sees the updates before the noise"
UNPROTECTED_RESERVE = "the guarantee does not cover the reserve rows"

# The range over which the accountant is tested.
MIN_EPSILON = 1e-3
MAX_EPSILON = 1e4
MIN_NOISE = 1e-2
MAX_NOISE = 1e6
MIN_DELTA = 1e-10
MAX_STEPS = 10**6


@dataclass(frozen=True, kw_only=True)
class Mechanism:
    """A composition of Gaussian mechanisms over records, subjects or clients.

    The defaults describe training without clipping or noise, which has no guarantee.

    Attributes:
        stage: What is clipped and noised.
        clip: The maximum L2 norm of one contribution. With `adaptive_clip`, that of round 1.
        noise_multiplier: The standard deviation of the noise on the sum, divided by `clip`. With
            `adaptive_clip`, that of one Gaussian mechanism with the privacy loss of both queries.
        sampling_rate: The probability that a record or client is included in a step,
            independently of the others. It is 1, and unused, with `participation`.
        steps_per_round: The number of steps in each round.
        rounds: The number of rounds.
        rows_per_subject: At the stage "step", makes the unit a subject with at most this many rows.
        participation: At the stage "aggregate", replaces Poisson sampling.
        shares: The clients add the noise, and the server sees only the sum. Requires
            `participation`.
        discretization: Makes `shares` integers.
        correlation: Correlates the noise over rounds: round t adds `noise_deviation` times w_t to
            the sum. Requires `participation`, and excludes `shares`.
        adaptive_clip: At the stage "aggregate", changes the clip after every round. Excludes
            `participation`.
        sensitivity: Without sampling, one step's L2 sensitivity divided by `clip`, if it is equal
            under both adjacency relations. By default 2 for replace-one and 1 for add/remove.
        observer: Whom the accountant evaluates `shares` against. By default the observer that
            knows the most. Training ignores it.
    """

    stage: Stage = "step"
    clip: float = math.inf
    noise_multiplier: float = 0.0
    sampling_rate: float
    steps_per_round: int
    rounds: int = 1
    rows_per_subject: int | None = None
    participation: ParticipationLimits | None = None
    shares: NoiseShares | None = None
    discretization: Discretization | None = None
    correlation: Correlation | None = None
    adaptive_clip: AdaptiveClip | None = None
    sensitivity: float | None = None
    observer: Observer | None = None

    @property
    def unit(self) -> Unit:
        """Whether records or whole clients are hidden. A subject counts as a set of records."""
        return get_unit(self.stage)

    @property
    def clips(self) -> bool:
        """Whether `clip` is finite."""
        return self.clip < math.inf

    def protects_against(self, observer: str) -> bool:
        """Whether the noise is added before `observer` receives the data."""
        if self.stage == "output":
            return observer == "service"
        return not (self.stage == "aggregate" and observer == "server" and self.shares is None)

    def truncate_rounds(self, round_count: int) -> "Mechanism":
        """Return the mechanism that has run after the first `round_count` rounds."""
        return replace(self, rounds=round_count) if self.stage in ROUND_STAGES else self

    @property
    def has_identical_rounds(self) -> bool:
        """Whether every round has the same sampling probabilities and the same clip."""
        return self.participation is None and self.adaptive_clip is None

    @property
    def unknown_noise_fraction(self) -> float:
        """The fraction of the noise's nominal variance that is added and unknown to `observer`."""
        if self.shares is None:
            return 1.0
        unknown_count = self.shares.count_unknown_shares(
            self._cohort_size, self.observer or "participant"
        )
        return unknown_count / self._cohort_size

    @property
    def steps(self) -> int:
        """The number of steps over all rounds."""
        return self.steps_per_round * self.rounds

    @property
    def noise_deviation(self) -> float:
        """The standard deviation of the noise on the sum of the clipped contributions.

        With `shares` it is that of a full cohort. With `adaptive_clip` it is that of round 1, and
        later rounds scale it with their clip.
        """
        if not self.noise_multiplier:
            return 0.0
        if self.adaptive_clip is None:
            return self.noise_multiplier * self.clip
        return self.clip / math.sqrt(self.noise_multiplier**-2 - (2 * self.count_deviation) ** -2)

    @property
    def count_deviation(self) -> float:
        """The standard deviation of the noise on the quantile query of `adaptive_clip`."""
        if not (self.adaptive_clip and self.noise_multiplier):
            return 0.0
        # At `noise_multiplier`, the query increases the noise on the updates by 15.5%.
        return max(self.adaptive_clip.min_count_deviation, self.noise_multiplier)

    @property
    def share_deviation(self) -> float:
        """The standard deviation of one of the `shares`, before any multiplication by `scale`."""
        return self.noise_deviation / math.sqrt(self._cohort_size)

    @property
    def scale(self) -> float:
        """The number of integer units per unit of the weights, under `discretization`."""
        discretization = cast(Discretization, self.discretization)
        scaled_clip = discretization.compute_scaled_clip(self._cohort_size, self.noise_multiplier)
        return scaled_clip / self.clip

    @property
    def max_rounded_norm(self) -> float:
        """The maximum L2 norm of a client's integer vector, under `discretization`."""
        return cast(Discretization, self.discretization).compute_max_norm(self.scale * self.clip)

    @property
    def _cohort_size(self) -> int:
        return cast(ParticipationLimits, self.participation).cohort_size


@dataclass(frozen=True)
class Guarantee:
    """The (ε, δ) guarantee of a mechanism over all of its steps."""

    mechanism: Mechanism
    epsilon: float
    """Under replace-one adjacency, which the advantage bounds require."""
    epsilon_add_remove: float
    delta: float
    advantage: float
    """The maximum advantage of any attack on `mechanism`: δ at ε = 0."""
    observer_guarantees: tuple["Guarantee", ...] = ()
    """The stronger guarantees against observers that know fewer of the mechanism's `shares`."""

    def select_observer(self, observer: Observer | None) -> "Guarantee":
        """Return the guarantee against `observer`. `None` selects the weakest, which is `self`."""
        matches = (item for item in self.observer_guarantees if item.mechanism.observer == observer)
        return next(matches, self)


def get_unit(stage: Stage) -> Unit:
    """Return what a mechanism at `stage` hides: one client's data, or only a part of it."""
    return "record" if stage in ("step", "dataset") else "client"


def compute_sampling_rate(row_count: int, batch_size: int) -> float:
    """Return the Poisson sampling rate with expected batch size `batch_size`, at most 1."""
    return min(1.0, batch_size / row_count)


def count_steps_per_epoch(row_count: int, batch_size: int) -> int:
    """Return the number of full batches in `row_count` rows, at least 1."""
    return max(1, row_count // batch_size)


def check_epsilon(epsilon: float) -> float:
    """Return `epsilon`, or raise a `ValueError` if it is outside the supported range."""
    if not (MIN_EPSILON <= epsilon <= MAX_EPSILON or epsilon == math.inf):
        raise ValueError(
            f"must be from {MIN_EPSILON:g} to {MAX_EPSILON:g}, or inf, not {epsilon:g}"
        )
    return epsilon


def check_delta(delta: float) -> float:
    """Return `delta`, or raise a `ValueError` if it is outside the supported range."""
    if not MIN_DELTA <= delta < 1:
        raise ValueError(f"must be at least {MIN_DELTA:g} and below 1, not {delta:g}")
    return delta


def check_noise_multiplier(noise_multiplier: float) -> float:
    """Return `noise_multiplier`, or raise a `ValueError` if it is outside the supported range."""
    if not (MIN_NOISE <= noise_multiplier <= MAX_NOISE or noise_multiplier == 0):
        raise ValueError(
            f"must be from {MIN_NOISE:g} to {MAX_NOISE:g}, or 0, not {noise_multiplier:g}"
        )
    return noise_multiplier
