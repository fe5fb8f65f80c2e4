"""DP-logits: a Gaussian mechanism on each of the service's answers."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar, cast

from pydantic import Field

from fedmia.defenses.base import PredictionContext
from fedmia.defenses.gaussian import GaussianDefense, MechanismSetup
from fedmia.privacy.mechanism import Mechanism, Stage

if TYPE_CHECKING:
    from torch import Tensor


class DpLogits(GaussianDefense):
    """A reconstruction of DP-logits (Rahimian, Orekondy and Fritz 2021). The service centers and
    clips each answer's logits, and adds Gaussian noise. The guarantee covers only the `service`
    observer, for `queries` answers in total."""

    kind: str = "dp_logits"
    keeps_label: ClassVar[bool] = False
    clip: float = Field(1.0, gt=0, le=1e12)
    """The maximum L2 norm of one answer's centered logits."""
    queries: int | None = Field(None, ge=1, le=10**12)
    """The number of answers that `epsilon` covers. By default one per table row, which is what an
    attack on the outputs receives. With fewer, no bound applies to any attack."""

    @property
    def stage(self) -> Stage:
        return "output"

    def create_base_mechanism(self, default: Mechanism, setup: MechanismSetup) -> Mechanism:
        # Removing a record can change the model as much as replacing one.
        query_count = self.queries or setup.table_row_count
        return replace(default, steps_per_round=query_count, sensitivity=2.0)

    def serve(self, logits: Tensor, context: PredictionContext) -> Tensor:
        mechanism = cast(Mechanism, context.mechanism)
        centered = logits - logits.mean(dim=1, keepdim=True)
        norms = centered.norm(dim=1, keepdim=True)
        noise = logits.new_tensor(context.rng.normal(0, mechanism.noise_deviation, logits.shape))
        return noise.addcmul_(centered, mechanism.clip / norms.clamp(min=mechanism.clip))
