"""Compares the audit's lower bounds on ε with the claimed guarantees."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd

from fedmia.evaluation.summary import Row, build_frame, get_cell_columns
from fedmia.metrics.audit import (
    compute_gaussian_bound,
    compute_refutation_p_value,
    compute_steinke_bound,
)
from fedmia.metrics.inference import compute_holm_rejections
from fedmia.planning.plan import CellPlan
from fedmia.simulation.trial_batch import AuditRun

_COLUMNS = (
    *("audited", "canary", "canaries", "guesses", "runs", "right"),
    *("epsilon_claimed", "adjacency", "delta", "epsilon_steinke", "epsilon_gaussian"),
    *("runs_above_claim", "p_value", "alarm"),
)
_DEFAULT_DELTA = 1e-5
"""Used for a cell that claims no guarantee."""


def tabulate_audits(
    plan: Sequence[CellPlan], runs_by_cell: Mapping[int, list[AuditRun]]
) -> pd.DataFrame:
    """Build the audit table, with one row per cell, canary kind and mechanism.

    `alarm` is set where a finite claimed ε is rejected at 5%, with Holm's correction over claims.
    """
    rows = [
        row
        for cell_number, runs in runs_by_cell.items()
        for row in _create_audit_rows(plan[cell_number], runs)
    ]
    has_claim = np.array([row["epsilon_claimed"] < np.inf for row in rows], dtype=bool)
    p_values = np.array([row["p_value"] for row in rows])
    alarms = np.zeros(len(rows), dtype=bool)
    alarms[has_claim] = compute_holm_rejections(p_values[has_claim])
    rows = [{**row, "alarm": alarm} for row, alarm in zip(rows, alarms.tolist(), strict=True)]
    return build_frame(rows, plan, _COLUMNS)


def _create_audit_rows(cell_plan: CellPlan, runs: list[AuditRun]) -> Iterator[Row]:
    grouped_counts = defaultdict(list)
    for run in runs:
        grouped_counts[run.canary_kind, run.stage].append(run.guess_counts)
    composite = cell_plan.cell.defense
    for (canary_kind, stage), run_counts in grouped_counts.items():
        defense = (stage and composite.get_stage_defense(stage)) or composite.local_training
        # A record that is added to a client replaces that client's data set, and adds no client.
        is_data_canary = canary_kind not in ("gradient", "quantile")
        is_replace_one = is_data_canary and stage in ("update", "aggregate")
        guarantees = cell_plan.get_guarantees(defense, "model" if is_data_canary else "server")
        claimed_epsilon = max(
            guarantee.epsilon if is_replace_one else guarantee.epsilon_add_remove
            for guarantee in guarantees.values()
        )
        delta = cell_plan.get_weakest_guarantee(defense).delta or _DEFAULT_DELTA
        lower_bounds = np.array([compute_steinke_bound(counts, delta) for counts in run_counts])
        yield {
            **get_cell_columns(cell_plan),
            "audited": defense.kind,
            "canary": "update" if canary_kind == "gradient" and stage != "step" else canary_kind,
            "canaries": run_counts[0].canary_count,
            "guesses": run_counts[0].guess_count,
            "runs": len(run_counts),
            "right": np.mean([counts.correct_count for counts in run_counts]),
            "epsilon_claimed": claimed_epsilon,
            "adjacency": "replace_one" if is_replace_one else "add_remove",
            "delta": delta,
            "epsilon_steinke": lower_bounds.mean(),
            "epsilon_gaussian": np.mean(
                [compute_gaussian_bound(counts, delta) for counts in run_counts]
            ),
            "runs_above_claim": int(np.sum(lower_bounds > claimed_epsilon)),
            "p_value": compute_refutation_p_value(run_counts, claimed_epsilon, delta),
        }
