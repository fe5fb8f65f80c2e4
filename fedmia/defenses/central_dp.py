"""Central DP: DP-FedAvg (McMahan et al. 2018), the CDP of Naseri et al. (2022)."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, ValidatorFunctionWrapHandler, field_validator, model_validator

from fedmia.defenses.gaussian import GaussianDefense, MechanismSetup
from fedmia.privacy.components import AdaptiveClip
from fedmia.privacy.mechanism import Mechanism, Stage
from fedmia.tasks.base import ALL_TASKS, TaskName

# The default of Andrew et al.: the quantile's noise has a standard deviation of 0.05.
_COUNT_DEVIATION_PER_CLIENT = 0.05


class CentralDp(GaussianDefense):
    """Gaussian noise that the server adds to the sum of the clipped updates."""

    kind: str = "central_dp"
    tasks: ClassVar[tuple[TaskName, ...]] = ALL_TASKS
    clip: Annotated[float, Field(gt=0, le=1e12)] | Literal["adaptive"] = 1.0  # type: ignore[assignment]
    """The maximum L2 norm of a client's update. `"adaptive"` tracks a quantile of the updates'
    norms (Andrew et al. 2021), and ε includes the quantile query."""
    initial_clip: float = Field(0.1, gt=0, le=1e12)
    """The adaptive clip of round 1."""
    clip_quantile: float = Field(0.5, gt=0, lt=1)
    """The fraction of the updates that the adaptive clip aims to leave unchanged."""
    clip_learning_rate: float = Field(0.2, gt=0, le=10)
    """The step size of the adaptive clip's logarithm."""

    @field_validator("clip", mode="wrap")
    @classmethod
    def _validate_clip(cls, raw_value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        """Report one error instead of one per member of the union."""
        try:
            return validate(raw_value)
        except ValueError:
            raise ValueError(
                f'should be greater than 0 and at most 1e12, or "adaptive", not {raw_value!r}'
            ) from None

    @model_validator(mode="after")
    def _validate_adaptive_settings(self) -> Self:
        if self.clip != "adaptive":
            names = ("initial_clip", "clip_quantile", "clip_learning_rate")
            self._require_defaults('clip = "adaptive"', *names)
        return self

    @property
    def stage(self) -> Stage:
        return "aggregate"

    @property
    def clip_norm(self) -> float:
        return self.initial_clip if self.clip == "adaptive" else self.clip

    def create_base_mechanism(self, default: Mechanism, setup: MechanismSetup) -> Mechanism:
        if self.clip != "adaptive":
            return default
        adaptive_clip = AdaptiveClip(
            quantile=self.clip_quantile,
            learning_rate=self.clip_learning_rate,
            min_count_deviation=_COUNT_DEVIATION_PER_CLIENT * setup.federation.round_size,
        )
        return replace(default, adaptive_clip=adaptive_clip)
