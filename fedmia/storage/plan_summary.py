"""The result of planning a study without running it."""

from dataclasses import dataclass

import pandas as pd


@dataclass(frozen=True, eq=False)
class StudyPlanSummary:
    """The cells, group sizes, estimated duration and warnings of a planned study."""

    cells: pd.DataFrame
    """One row per cell: its federations, clients, noise, and where the bounds will apply."""
    groups: list[dict[str, int]]
    """The row count of each group, per distinct population."""
    seconds: float
    """The estimated duration of the study."""
    warnings: list[str]
