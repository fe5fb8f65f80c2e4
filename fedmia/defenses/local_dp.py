"""Local DP: each client adds noise before it sends its update."""

from dataclasses import replace
from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from fedmia.defenses.gaussian import GaussianDefense, MechanismSetup
from fedmia.privacy.mechanism import Mechanism, Stage
from fedmia.tasks.base import ALL_TASKS, TaskName


class LocalDp(GaussianDefense):
    """Gaussian noise that each client adds before it sends its update."""

    kind: str = "local_dp"
    tasks: ClassVar[tuple[TaskName, ...]] = ALL_TASKS
    unit: Literal["record", "subject", "client"] = "record"
    """`record` is DP-SGD (Abadi et al. 2016), the LDP of Naseri et al. (2022). `subject` is DP-SGD
    accounted for all rows of one `data.subject` (Charles et al. 2024). With `client`, the client
    clips its whole update and adds noise to it."""
    max_rows_per_subject: int | None = Field(None, ge=1)
    """With `unit = "subject"`, training uses only this many rows of each subject, the first in the
    table. The noise grows with the limit. By default the row count of the largest subject."""

    @model_validator(mode="after")
    def _validate_row_limit(self) -> Self:
        if self.unit != "subject":
            self._require_defaults('unit = "subject"', "max_rows_per_subject")
        return self

    @property
    def stage(self) -> Stage:
        return "update" if self.unit == "client" else "step"

    def create_base_mechanism(self, default: Mechanism, setup: MechanismSetup) -> Mechanism:
        if self.unit != "subject":
            return default
        return replace(default, rows_per_subject=setup.rows_per_subject)
