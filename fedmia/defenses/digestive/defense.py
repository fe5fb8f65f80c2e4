"""Digestive networks, reconstructed from the description of Lee et al. (2021)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from pydantic import Field

from fedmia.defenses.attack_variants import (
    OWN_VARIANT,
    RAW_VARIANT,
    AttackVariant,
    TransformEstimator,
)
from fedmia.defenses.base import Defense
from fedmia.defenses.digestive.network import DigestiveNetwork
from fedmia.federation.spec import FederationSpec
from fedmia.tasks.base import LABELED_TASKS, TaskName
from fedmia.training.input_transform import InputTransform

if TYPE_CHECKING:
    from fedmia.training.trainer import Trainer


class Digestive(Defense):
    """The shared network trains on D(x), jointly with the client's private D, on the task's loss
    minus λ times the mean squared distance between D(x) and x. D adds a bounded change to x. It is
    a reconstruction from the description by Lee et al. (2021)."""

    kind: str = "digestive"
    distance_weight: float = Field(0.1, ge=0, le=1e6)
    """The weight λ. The distance is measured in standard deviations of each feature."""
    max_change: float = Field(1.2, gt=0, le=100)
    """The largest change of a feature, in its standard deviations."""
    learning_rate: float = Field(0.003, ge=0, le=100)
    """Adam's learning rate for D's output bias, whatever the shared model's optimizer."""
    inner_learning_rate: float = Field(1e-5, ge=0, le=100)
    """Adam's learning rate for D's other weights. With a higher one, D memorizes its client's
    labels, and the held-out accuracy falls."""
    width: int = Field(64, ge=1, le=10_000)
    """The width of D's ReLU layers."""
    depth: int = Field(1, ge=0, le=16)
    """The number of D's ReLU layers."""
    surrogate_steps: int = Field(300, ge=1, le=10**6)
    """The number of steps for which the `surrogate` attacker trains its estimate of D."""

    tasks: ClassVar[tuple[TaskName, ...]] = LABELED_TASKS
    title: ClassVar[str] = "A digestive network"

    @property
    def front(self) -> InputTransform:
        return DigestiveNetwork(
            hidden_widths=(self.width,) * self.depth,
            distance_weight=self.distance_weight,
            max_change=self.max_change,
            learning_rate=self.learning_rate,
            inner_learning_rate=self.inner_learning_rate,
        )

    @property
    def attack_variants(self) -> tuple[AttackVariant, ...]:
        """Attacks on raw records can fail from distribution shift, so two stronger ones run too."""
        surrogate = _SurrogateVariant(
            "surrogate", "through a surrogate network", steps=self.surrogate_steps
        )
        return RAW_VARIANT, surrogate, OWN_VARIANT


@dataclass(frozen=True, kw_only=True)
class _SurrogateVariant(AttackVariant):
    steps: int

    def create_estimator(
        self, trainer: Trainer, federations: Sequence[FederationSpec]
    ) -> TransformEstimator:
        from fedmia.defenses.digestive.surrogate import SurrogateEstimator  # Imports torch.

        return SurrogateEstimator(trainer, federations, self.steps)
