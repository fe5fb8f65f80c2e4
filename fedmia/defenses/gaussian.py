"""The settings and the accounting that all built-in DP defenses share."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Self

from pydantic import AfterValidator, Field, model_validator

from fedmia.defenses.base import Defense
from fedmia.federation.settings import FederationSettings
from fedmia.privacy.mechanism import (
    ROUND_STAGES,
    Adjacency,
    Guarantee,
    Mechanism,
    check_delta,
    check_epsilon,
    check_noise_multiplier,
)


@dataclass(frozen=True, kw_only=True)
class MechanismSetup:
    """The public values on which a mechanism may depend."""

    federation: FederationSettings
    batch_size: int
    member_count: int
    """The client's size for a record-level mechanism, and otherwise 0."""
    weight_count: int
    """The number of weights that a client sends."""
    table_row_count: int
    rows_per_subject: int | None
    """The limit of subject-level DP, if the cell has it."""


class DpDefense(Defense):
    """The base of defenses that calibrate noise to a budget. A subclass sets `kind` and `stage`."""

    noise_is_optional: ClassVar[bool] = False
    """Whether the defense also runs without `epsilon` and `noise_multiplier`, and so without DP."""

    epsilon: Annotated[float, Field(allow_inf_nan=True), AfterValidator(check_epsilon)] | None = (
        None
    )
    """The privacy budget over all rounds. `inf` clips and adds no noise."""
    noise_multiplier: Annotated[float, AfterValidator(check_noise_multiplier)] | None = None
    """The noise's standard deviation divided by `clip`; an alternative to `epsilon`."""
    delta: Annotated[float, AfterValidator(check_delta)] = 1e-5
    """The δ of the guarantee, at least 1e-10 and below 1."""
    adjacency: Adjacency = "replace_one"
    """The neighboring relation that `epsilon` refers to."""

    @model_validator(mode="after")
    def _validate_noise_setting(self) -> Self:
        if self.noise_is_optional and not self.has_noise_setting:
            names = {"delta", "clip", "adjacency"} & type(self).model_fields.keys()
            self._require_defaults("epsilon or noise_multiplier", *sorted(names))
        elif (self.epsilon is None) == (self.noise_multiplier is None):
            raise ValueError("set either epsilon or noise_multiplier, not both or neither")
        return self

    def _require_defaults(self, condition: str, *names: str) -> None:
        """Reject a value that would be ignored because `condition` is not set."""
        for name in names:
            if getattr(self, name) != type(self).model_fields[name].default:
                raise ValueError(f"{name} has no effect without {condition}")

    @property
    def has_noise_setting(self) -> bool:
        """Whether `epsilon` or `noise_multiplier` is set."""
        return self.epsilon is not None or self.noise_multiplier is not None

    @property
    def clip_norm(self) -> float:
        """The `clip` of the mechanism."""
        return 1.0

    def adapt_federation(self, federation: FederationSettings) -> FederationSettings:
        """Return `federation` with the settings that the mechanism implies."""
        return federation

    def create_base_mechanism(self, default: Mechanism, setup: MechanismSetup) -> Mechanism:
        """Return the argument of `protect`: the whole mechanism except for its clip and noise.

        Args:
            default: The sampling rate and steps of the federation at `stage`. At the stages
                "dataset" and "output", one unsampled step.
            setup: The public values of the cell.
        """
        return default

    def protect(self, base_mechanism: Mechanism) -> Guarantee:
        """Set the clip, and calibrate the noise to `epsilon` unless `noise_multiplier` is given."""
        # The accountant takes a second to import, so parsing a scenario must not import it.
        from fedmia.privacy.accounting import compute_guarantee
        from fedmia.privacy.calibration import calibrate_noise_multiplier

        mechanism = replace(
            base_mechanism, clip=self.clip_norm, noise_multiplier=self.noise_multiplier or 0.0
        )
        if self.epsilon is not None:
            mechanism = calibrate_noise_multiplier(
                mechanism, epsilon=self.epsilon, delta=self.delta, adjacency=self.adjacency
            )
        return compute_guarantee(mechanism, self.delta)


class GaussianDefense(DpDefense):
    """The base of defenses that clip contributions, and add noise in proportion to the clip."""

    clip: float = Field(1.0, gt=0, le=1e12)
    """The maximum L2 norm of a record's gradient or a client's update, over all layers."""

    @property
    def clip_norm(self) -> float:
        return self.clip

    @property
    def stack_key(self) -> Hashable:
        """A key that is equal for defenses that differ at most in the clip norm and the noise."""
        if self.stage not in ROUND_STAGES:
            return self
        settings = self.model_dump_json(exclude={*GaussianDefense.model_fields})
        return self.kind, settings, isinstance(self.clip, str)
