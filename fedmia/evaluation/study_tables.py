"""Builds a study's result tables from the rows of its finished cells."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from fedmia.evaluation.arms import Row, create_arm_sets
from fedmia.evaluation.audit_table import tabulate_audits
from fedmia.evaluation.cell_evaluator import CellTables
from fedmia.evaluation.comparisons import COMPARISON_COLUMNS, create_comparison_rows
from fedmia.evaluation.recommendation import (
    RECOMMENDATION_COLUMNS,
    TRADEOFF_COLUMNS,
    Recommendation,
)
from fedmia.evaluation.summary import (
    build_frame,
    summarize_cells,
    tabulate_rows,
    tabulate_sources,
    tabulate_trials,
)
from fedmia.planning.plan import CellPlan
from fedmia.storage.results import Results

_DETAIL_TABLES = ("risk", "roc", "learning", "draw", "rounds", "utility", "cost", "inversion")


def compute_results(
    plan: Sequence[CellPlan],
    tables_by_cell: Mapping[int, CellTables],
    tuning_rows: Mapping[int, list[Row]],
    run_metadata: dict[str, Any],
    output_path: Path | None,
) -> Results:
    """Return the tables of the cells in `tables_by_cell`. `run_metadata` becomes `run.json`."""
    cells = dict(sorted(tables_by_cell.items()))
    trial_rows = {number: tables.trial_rows for number, tables in cells.items()}
    detail_rows = {
        name: {number: tables.detail_rows[name] for number, tables in cells.items()}
        for name in _DETAIL_TABLES
    }
    first_cells = {plan[number].game: number for number in reversed(cells)}
    detail_rows["draw"] = {
        number: detail_rows["draw"][number] for number in sorted(first_cells.values())
    }
    utility_columns = {number: tables.utility_columns for number, tables in cells.items()}
    summary = summarize_cells(plan, trial_rows, utility_columns)
    audit = tabulate_audits(plan, {number: cells[number].audit_runs for number in cells})
    alarm_cells = {
        number
        for table in (summary, audit)
        for number in table["cell"][table["alarm"].astype(bool)]
    }
    return Results(
        summary=summary,
        trials=tabulate_trials(plan, trial_rows),
        source=tabulate_sources(plan, trial_rows),
        audit=audit,
        tuning=tabulate_rows(plan, tuning_rows),
        run=run_metadata,
        folder=output_path,
        **{name: tabulate_rows(plan, rows) for name, rows in detail_rows.items()},
        **_tabulate_decisions(plan, cells, alarm_cells),
    )


def _tabulate_decisions(
    plan: Sequence[CellPlan], cells: Mapping[int, CellTables], alarm_cells: Collection[int]
) -> dict[str, pd.DataFrame]:
    """Build the `recommendation`, `tradeoff` and `comparisons` tables."""
    arm_sets = create_arm_sets(plan, cells, alarm_cells)
    # Next to another game, the IID game is a control and not a deployment to decide on.
    has_other_game = any(arm_set.columns["game"] != "iid" for arm_set in arm_sets)
    recommendation_rows: list[Row] = []
    tradeoff_rows: list[Row] = []
    comparison_rows: list[Row] = []
    for arm_set in arm_sets:
        recommendations = [Recommendation(arm_set, threat) for threat in arm_set.threats]
        rows = [recommendation.create_row() for recommendation in recommendations]
        if not (has_other_game and arm_set.columns["game"] == "iid"):
            recommendation_rows += rows
        tradeoff_rows += [row for item in recommendations for row in item.create_tradeoff_rows()]
        baseline_cells = {row.get(key) for row in rows for key in ("cell", "baseline_cell")}
        comparison_rows += create_comparison_rows(arm_set, baseline_cells)
    return {
        "recommendation": build_frame(recommendation_rows, plan, RECOMMENDATION_COLUMNS),
        "tradeoff": build_frame(tradeoff_rows, plan, TRADEOFF_COLUMNS),
        "comparisons": build_frame(comparison_rows, plan, COMPARISON_COLUMNS),
    }
