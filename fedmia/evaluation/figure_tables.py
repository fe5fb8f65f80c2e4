"""Creates the rows of the `roc` and `draw` tables, which the report plots."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from fedmia.core.arrays import FloatArray
from fedmia.evaluation.scoring import Row
from fedmia.game.split import Role
from fedmia.metrics.roc import FPR_GRID
from fedmia.planning.applicability import select_guarantee
from fedmia.planning.attack_instances import AttackInstance
from fedmia.planning.plan import CellPlan


def create_roc_rows(
    cell_plan: CellPlan, attack_instance: AttackInstance, comparison: str, tprs: FloatArray
) -> Iterator[Row]:
    """Yield one row per point of `FPR_GRID` at which `tprs` is not NaN.

    `tpr_limit` is the mechanism's limit at the least protected client, whether or not it applies.
    """
    defense = select_guarantee(cell_plan, attack_instance, comparison).defense
    weakest_guarantee = max(
        cell_plan.get_guarantees(defense, attack_instance.attack.observer).values(),
        key=lambda guarantee: guarantee.advantage,
    )
    limits: FloatArray = np.ones(len(FPR_GRID))
    if weakest_guarantee.advantage < 1:
        from fedmia.privacy.accounting import (
            compute_tpr_limits,  # Slow to import, and needed only with DP.
        )

        limits = compute_tpr_limits(weakest_guarantee.mechanism, tuple(FPR_GRID))
    for fpr, tpr, limit in zip(FPR_GRID, tprs, limits, strict=True):
        if not np.isnan(tpr):
            yield {
                **attack_instance.key_columns,
                "against": comparison,
                "fpr": fpr,
                "tpr": tpr,
                "tpr_limit": limit,
            }


def create_split_rows(cell_plan: CellPlan) -> list[Row]:
    """Return the member counts of trial 0, by client, group and class."""
    split = cell_plan.game.sample_split(0)
    population = cell_plan.game.population
    columns = {"client": split.clients, "group": split.groups, "class": population.table.labels}
    counts = pd.DataFrame(columns)[split.roles == Role.MEMBER].value_counts(sort=False).sort_index()
    return [
        {
            "client": client,
            "group": population.group_names[group],
            "class": population.table.classes[label],
            "members": count,
        }
        for client, group, label, count in counts.reset_index().to_numpy().tolist()
    ]
