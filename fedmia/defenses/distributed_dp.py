"""Distributed DP under secure aggregation."""

from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

from pydantic import Field

from fedmia.defenses.gaussian import GaussianDefense, MechanismSetup
from fedmia.federation.settings import FederationSettings
from fedmia.privacy.components import Discretization, NoiseShares, ParticipationLimits
from fedmia.privacy.mechanism import Mechanism, Stage
from fedmia.tasks.base import ALL_TASKS, TaskName


class DistributedDp(GaussianDefense):
    """Each client clips its update and adds a share of the noise, and the server sees only the sum
    (Kairouz, Liu and Steinke 2021). `noise_multiplier` is that of a full cohort's sum. `epsilon`
    holds against the observer that knows the most shares."""

    kind: str = "distributed_dp"
    tasks: ClassVar[tuple[TaskName, ...]] = ALL_TASKS
    dropouts: int = Field(0, ge=0)
    """The number of each round's clients that send neither their update nor their noise share."""
    colluders: int = Field(0, ge=0)
    """The number of each round's clients that reveal their noise shares to the server and to the
    participant."""
    bits: int | None = Field(None, ge=8, le=32)
    """Sums integers modulo 2^`bits`, with Skellam noise (Agarwal et al. 2021). By default the
    noise is Gaussian and the sum is exact."""

    @property
    def stage(self) -> Stage:
        return "aggregate"

    def adapt_federation(self, federation: FederationSettings) -> FederationSettings:
        return federation.model_copy(update={"secure_aggregation": True})

    def find_conflicts(self, federation: FederationSettings) -> Iterator[str]:
        cohort_size = federation.round_size
        if self.dropouts + self.colluders >= cohort_size:
            yield (
                f"defenses: {self.kind} requires dropouts + colluders below the {cohort_size} "
                f"clients per round, got {self.dropouts} + {self.colluders}"
            )
        if federation.mods:
            yield (
                f"federation.mods: a mod could remove a client's noise share, which would void the "
                f"guarantee of {self.kind}"
            )
        discretization = self.bits and Discretization(bits=self.bits, dimension=1)
        if discretization and not discretization.compute_scaled_clip(cohort_size, 0):
            yield (
                f"defenses: the rounding errors of {cohort_size} clients exceed the modulus of "
                f"{self.kind} with bits={self.bits}. Increase bits."
            )

    def create_base_mechanism(self, default: Mechanism, setup: MechanismSetup) -> Mechanism:
        federation = setup.federation
        # The rotation is fast for a size with at most 5 significant bits, which adds up to 6%.
        block_size = 2 ** max(0, setup.weight_count.bit_length() - 5)
        padded_size = setup.weight_count + -setup.weight_count % block_size
        return replace(
            default,
            sampling_rate=1.0,
            participation=ParticipationLimits.from_cohorts(
                federation.clients or 1, federation.round_size, federation.rounds
            ),
            shares=NoiseShares(dropout_count=self.dropouts, colluder_count=self.colluders),
            discretization=(
                Discretization(bits=self.bits, dimension=padded_size) if self.bits else None
            ),
        )
