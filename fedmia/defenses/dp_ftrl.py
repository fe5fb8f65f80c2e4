"""DP-FTRL: central DP with noise that is correlated over rounds."""

from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from fedmia.defenses.gaussian import GaussianDefense, MechanismSetup
from fedmia.federation.settings import FederationSettings
from fedmia.privacy.components import BandedCorrelation, Correlation, ParticipationLimits
from fedmia.privacy.mechanism import Mechanism, Stage
from fedmia.tasks.base import ALL_TASKS, TaskName


class DpFtrl(GaussianDefense):
    """The server adds noise that later rounds partly cancel (Kairouz et al. 2021). It needs no
    secret sampling; instead the sampler limits how often a client trains. With every client in
    every round, the defaults give independent noise, as `central_dp` does."""

    kind: str = "dp_ftrl"
    tasks: ClassVar[tuple[TaskName, ...]] = ALL_TASKS
    correlation: Literal["banded", "blt"] = "banded"
    """`banded` stores one noise vector per band (Kalinin and Lampert 2024). `blt` stores one per
    buffer (McMahan et al. 2024), and its parameters are optimized for the federation."""
    bands: int | None = Field(None, ge=1, le=20_000)
    """The number of bands of `banded`. By default `min_separation`."""
    buffers: int = Field(3, ge=1, le=8)
    """The number of buffers of `blt`."""
    min_separation: int | None = Field(None, ge=1)
    """The minimum difference between two rounds of one client. By default, and at most,
    ⌊clients / clients_per_round⌋."""

    @model_validator(mode="after")
    def _validate_correlation_settings(self) -> Self:
        if self.correlation == "banded":
            self._require_defaults('correlation = "blt"', "buffers")
        else:
            self._require_defaults('correlation = "banded"', "bands")
        return self

    @property
    def stage(self) -> Stage:
        return "aggregate"

    def find_conflicts(self, federation: FederationSettings) -> Iterator[str]:
        required_count = (self.min_separation or 0) * federation.round_size
        if required_count > (federation.clients or 0):
            yield (
                f"defenses: {self.kind} with min_separation={self.min_separation} and "
                f"{federation.round_size} clients per round requires {required_count} clients, got "
                f"federation.clients={federation.clients}. Decrease min_separation or "
                f"federation.clients_per_round."
            )

    def create_base_mechanism(self, default: Mechanism, setup: MechanismSetup) -> Mechanism:
        federation = setup.federation
        limits = ParticipationLimits.from_cohorts(
            federation.clients or 1, federation.round_size, federation.rounds, self.min_separation
        )
        correlation: Correlation
        if self.correlation == "banded":
            bands = min(self.bands or limits.min_separation, federation.rounds)
            correlation = BandedCorrelation(bands)
        else:
            from fedmia.privacy.blt_optimization import optimize_blt  # Slow to import.

            correlation = optimize_blt(self.buffers, federation.rounds, limits)
        return replace(default, sampling_rate=1.0, participation=limits, correlation=correlation)
