"""Measures a model's utility on the roles of a split, overall and by stratum."""

from collections.abc import Mapping, Sequence

import numpy as np

from fedmia.core.arrays import FloatArray, IntArray
from fedmia.game.split import MembershipSplit, Role, compute_held_out_weights
from fedmia.tasks import Task
from fedmia.tasks.utility import RecordsByRole, WeightedRecords

type Utility = Mapping[str, FloatArray]
"""The result of `Task.measure_utility`: (strata,) values by column."""


def list_role_weights(split: MembershipSplit) -> list[FloatArray]:
    """Return the (rows,) weights of the members, the held-out records and the outsiders."""
    return [
        split.get_role_weights(Role.MEMBER),
        compute_held_out_weights(split),
        split.get_role_weights(Role.OUTSIDER),
    ]


def measure_split_utility(
    task: Task, outputs: FloatArray, labels: IntArray, split: MembershipSplit
) -> dict[str, Utility]:
    """Return the utility of the whole table's `outputs` under "all", "group" and "client"."""
    role_weights = list_role_weights(split)
    role_rows = [np.flatnonzero(weights > 0) for weights in role_weights]

    def measure_strata(row_lists: Sequence[IntArray], strata: IntArray, count: int) -> Utility:
        records = [
            WeightedRecords(
                outputs[rows], labels[rows], weights.take(rows), strata.take(rows), count
            )
            for rows, weights in zip(row_lists, role_weights, strict=True)
        ]
        return task.measure_utility(RecordsByRole(*records))

    member_rows, held_out_rows, outsider_rows = role_rows
    no_rows = outsider_rows[:0]
    pool_rows = held_out_rows[split.clients.take(held_out_rows) >= 0]
    group_count = int(split.groups.max()) + 1
    return {
        "all": measure_strata(role_rows, np.zeros(len(labels), dtype=np.int8), 1),
        "group": measure_strata([member_rows, held_out_rows, no_rows], split.groups, group_count),
        "client": measure_strata(
            [member_rows, pool_rows, no_rows], split.clients, split.client_count
        ),
    }
