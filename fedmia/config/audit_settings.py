"""The `[audit]` section."""

from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from fedmia.core.settings import Settings


class AuditSettings(Settings):
    """A canary audit, which gives empirical lower bounds on ε."""

    kinds: tuple[Literal["gradient", "mislabelled", "outlying"], ...] = Field(
        ("gradient",), min_length=1
    )
    """Gradient canaries are synthetic gradients, or synthetic updates under client-level DP."""
    canaries: int = Field(1000, ge=2, le=1_000_000)
    """The number of canaries. Each is included with probability 1/2."""
    guesses: int = Field(
        default_factory=lambda values: max(2, values.get("canaries", 0) // 10), ge=2
    )
    """The number of guesses, half "in" and half "out". By default a tenth of the canaries."""
    runs: int = Field(5, ge=1, le=10_000)
    """The number of training runs per kind and cell."""

    @field_validator("kinds", mode="before")
    @classmethod
    def _wrap_single_kind(cls, raw_value: Any) -> Any:
        return [raw_value] if isinstance(raw_value, str) else raw_value

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if self.guesses > self.canaries:
            raise ValueError(
                f"guesses must be at most canaries={self.canaries}, got {self.guesses}. "
                f"Decrease audit.guesses."
            )
        if len(set(self.kinds)) < len(self.kinds):
            raise ValueError(f"kinds must be distinct, got {list(self.kinds)}")
        return self
